import tempfile

import small_llama
import torch
import transformers
from peaks import for_each, measured
from small_llama import SIZES, tokens


@for_each(
    "load",
    as_saved={},
    widened={"dtype": torch.float32},
    auto={"device_map": "auto"},
    partly_on_host={"device_map": "auto", "max_memory": {0: "70MiB", "cpu": "1GiB"}},
    partly_on_disk={
        "device_map": {"model": "disk", "lm_head": 0},
        "offload_folder": tempfile.mkdtemp(),
    },
)
@torch.no_grad()
def _(**options):
    small_llama.load(**options)(tokens(1, 64))


def generate(model, length=64, **options):
    prompts = tokens(16, length)
    model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=300, min_new_tokens=300, **options)


def build(kind, config):
    return kind.from_config(config, dtype=torch.bfloat16).cuda().eval()


@for_each(
    "generate",
    greedy={},
    sampling={"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1},
    beams={"num_beams": 4},
    static={"cache_implementation": "static", "disable_compile": True},
    static_compiled={"cache_implementation": "static"},
    offloaded={"cache_implementation": "offloaded"},
    without_cache={"use_cache": False},
    keeping_scores={"output_scores": True, "return_dict_in_generate": True},
)
def _(**options):
    generate(small_llama.load(), **options)


@measured
def generate_sliding_window():
    generate(build(transformers.AutoModelForCausalLM, transformers.MistralConfig(**SIZES, sliding_window=128)))


@measured
def generate_encoder_decoder():
    config = transformers.T5Config(num_layers=2, decoder_start_token_id=0)
    generate(build(transformers.AutoModelForSeq2SeqLM, config), length=128, num_beams=2)


@measured
def generate_from_speech():
    model = build(transformers.AutoModelForSpeechSeq2Seq, transformers.WhisperConfig(begin_suppress_tokens=None))
    model.generate(torch.ones(8, 80, 3000, device="cuda", dtype=torch.bfloat16), max_new_tokens=200, min_new_tokens=200)
