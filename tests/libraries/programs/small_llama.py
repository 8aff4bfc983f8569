"""A saved language model. On the virtual GPU its folder holds only a config."""

import tempfile

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 16000,
}
FOLDER = tempfile.mkdtemp()
_model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES), dtype=torch.bfloat16)
_model.config.save_pretrained(FOLDER)
_model.save_pretrained(FOLDER)


def load(**options):
    return AutoModelForCausalLM.from_pretrained(FOLDER, **{"device_map": "cuda", **options})


def tokens(*shape):
    return torch.full(shape, 7, device="cuda")


def tokenizer(**options):
    core = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "<end>": 2, "yes": 3, "no": 4}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>", **options)
