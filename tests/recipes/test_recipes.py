"""Jobs on their real trainers, with small models."""

import json
from dataclasses import replace
from importlib.util import find_spec

import pytest

from gpu_catalog import MIB, load_catalog
from memplan import Workload, estimate
from memplan.jobs import recipe
from memplan.jobs.kinds import job_for
from memplan.records.recipe import Attention, FakeQuantization, Loss, Options, Recipe
from memplan.records.trace import Detail
from memplan.timing.timing import time_of
from memplan.tracing.tracer import trace_job

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 32000, **SIZES}
COMPRESSED_TENSORS = {
    "quant_method": "compressed-tensors",
    "config_groups": {"a": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 16}}},
}
QWEN_VL = {
    **LLAMA,
    "model_type": "qwen2_vl",
    "image_token_id": 9,
    "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
    "vision_config": {"depth": 1, "embed_dim": 256, "num_heads": 4, "hidden_size": 256},
}


@pytest.fixture
def model(tmp_path):
    def saved(config=LLAMA, **changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return f"hf:{tmp_path}"

    return saved


def sized(workload, batch_size=2):
    found = estimate(workload, batch_size=batch_size, gpu="a100-80gb")
    assert found.fits, found.reason
    return found


@pytest.mark.slow
def test_trl_never_holds_the_logits_that_the_plain_trainer_does(model):
    plain = Workload(model(), seq_len=4096, precision="bf16", trainer="plain")
    logits_bytes = 2 * 4096 * 32000 * 4
    assert sized(replace(plain, trainer="sft")).peak_allocated_bytes < logits_bytes < sized(plain).peak_allocated_bytes


@pytest.mark.slow
def test_a_kind_of_module_stands_for_all_of_that_kind(model):
    options = {"target_modules": ["all-linear", "lm_head"], "modules_to_save": ["all-embedding"]}
    workload = Workload(model(), seq_len=8, trainer="plain", lora_rank=4, recipe=Recipe(adapter=Options.of(options)))
    weights = 2 * 32000 * 256 + 590_000
    adapters = 4 * (32000 + 256 + 4096)
    assert sized(workload).breakdown.parameters_bytes == pytest.approx(4 * (weights + adapters + 32000 * 256), rel=1e-3)


@pytest.mark.slow
def test_frozen_weights_in_the_other_half_precision_are_cast_for_each_product(model):
    alike = Workload(model(), seq_len=8, precision="fp16-true", autocast=True, lora_rank=1, trainer="plain")
    found = estimate(replace(alike, recipe=Recipe(loads_other_half=True)), batch_size=2, gpu="t4")
    head_bytes = 32000 * 256 * 2
    assert found.fits, found.reason
    assert found.breakdown.activations_bytes > head_bytes > sized(alike).breakdown.activations_bytes


@pytest.mark.slow
def test_dpo_holds_a_reference_model(model):
    found = sized(Workload(model(), seq_len=32, trainer="dpo"))
    assert found.breakdown.parameters_bytes == pytest.approx(2 * 4 * (2 * 32000 * 256 + 590_000), rel=0.01)


@pytest.mark.slow
def test_identical_layers_give_the_trace_of_the_whole_model_to_the_byte(model, monkeypatch):
    job = job_for(Workload(model(num_hidden_layers=12), seq_len=32, checkpointing=True, trainer="plain"), 2)
    card = load_catalog().find("a100-80gb")
    deepened = trace_job(job, card, Detail.NONE)
    monkeypatch.setenv("MEMPLAN_EVERY_LAYER", "1")
    whole = trace_job(job, card, Detail.NONE)
    # Work is kept as repeats of a layer's and not call by call, so it is compared by its time.
    assert replace(deepened, work=whole.work) == whole
    extended, traced = (time_of(trace, card, job.workload).step_seconds for trace in (deepened, whole))
    assert extended == pytest.approx(traced, rel=0.01)


def test_a_check_writes_nothing_and_a_file_can_stand_for_a_model(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = f"model_name_or_path: {model()}\nblock_size: 2048\ndtype: float32\nsave_steps: 1\noutput_dir: out\n"
    (tmp_path / "job.yaml").write_text(settings)
    assert cli("check job.yaml --gpu t4 --jobs 1").returncode == 0
    assert cli("estimate job.yaml --gpu t4 -b 64").returncode == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "job.yaml"]


def test_a_missing_library_is_no_verdict_and_says_how_to_install_it(cli, model, monkeypatch):
    monkeypatch.setattr(recipe, "find_spec", lambda name: None if name == "deepspeed" else name)
    done = cli(f"estimate {model()} -b 1 --gpu l4 --trainer sft --strategy deepspeed --gpus 2")
    assert done.returncode == 3 and "pip install deepspeed" in " ".join(done.stdout.split())


def test_a_setting_that_the_library_refuses_is_named(cli, model, tmp_path):
    (tmp_path / "job.yaml").write_text(f"model_name_or_path: {model()}\nblock_size: 8\nmax_grad_norm: much\n")
    done = cli("check --gpu t4 --jobs 1", tmp_path / "job.yaml")
    assert done.returncode == 3 and "max_grad_norm" in done.stdout


def test_images_take_memory(model):
    text = Workload(model(QWEN_VL), seq_len=600, mode="infer")
    with_images = sized(replace(text, images=2, image_size=448))
    assert "2 images of 3x448x448" in with_images.sample
    assert with_images.peak_allocated_bytes > sized(text).peak_allocated_bytes + 2 * 2 * 1024 * 1176 * 4 - MIB


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32}, 8 + 24 / 32),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8),
        ({"quant_method": "fp8", "weight_block_size": [128, 128], "dequantize": True}, 16),
        (COMPRESSED_TENSORS, 16 + 1),  # which transformers unpacks for good, keeping the scales
    ],
)
def test_a_quantised_checkpoint_takes_what_its_config_says(model, settings, bits):
    workload = Workload(
        model(vocab_size=8, quantization_config=settings), seq_len=8, precision="fp16-true", mode="infer"
    )
    found = estimate(workload, batch_size=1, gpu="h100-80gb")
    assert found.breakdown.parameters_bytes == pytest.approx(589_824 * bits / 8 + 10_000, rel=0.02)


def test_training_on_gptq_keeps_the_unpacked_weights_and_on_awq_does_not(model):
    def activations_bytes(method):
        name = model(vocab_size=8, num_hidden_layers=4, quantization_config={"quant_method": method, "bits": 4})
        workload = Workload(name, seq_len=8, precision="fp16-true", lora_rank=1)
        return sized(workload).breakdown.activations_bytes

    assert activations_bytes("gptq") - activations_bytes("awq") == pytest.approx(4 * 589_824 * 2, rel=0.15)


def test_mxfp4_packs_a_mixtures_experts(model):
    mixture = {"model_type": "gpt_oss", "head_dim": 64, "num_local_experts": 16, "layer_types": ["full_attention"]}
    name = model(**mixture, vocab_size=8, pad_token_id=0, quantization_config={"quant_method": "mxfp4"})
    found = estimate(Workload(name, seq_len=8, precision="bf16-true", mode="infer"), batch_size=1, gpu="h100-80gb")
    assert found.breakdown.parameters_bytes == pytest.approx(16 * 3 * 256 * 512 * 4.25 / 8 + 460_000, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"trainer": "kto"},
        {"trainer": "orpo"},
        {"trainer": "reward"},
        {"trainer": "grpo", "new_tokens": 16},
        {"trainer": "sft", "lora_rank": 4, "recipe": Recipe(adapter=Options.of({"use_dora": True}), evaluates=True)},
        {"trainer": "plain", "recipe": Recipe(loss=Loss.PAIRS, attention=Attention.FUSED)},
        {"trainer": "plain", "recipe": Recipe(loss=Loss.IN_CHUNKS, loss_chunks=8, steps_in_backward=True)},
    ],
)
def test_each_trainer_needs_more_for_a_larger_batch(model, fields):
    workload = Workload(model(vocab_size=512), seq_len=512, precision="bf16", **fields)
    assert sized(workload, 8).peak_allocated_bytes > sized(workload, 2).peak_allocated_bytes + 6 * 512 * 256 * 4


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_accelerate_keeps_trained_shards_in_fp32(model, version):
    fsdp = Recipe(arguments=Options.of({"fsdp": "full_shard", "fsdp_config": {"version": version}}))
    fields = {"precision": "bf16-true", "autocast": True, "strategy": "fsdp", "gpus": 2, "recipe": fsdp}
    found = sized(Workload(model(), seq_len=8, trainer="plain", **fields))
    assert found.peak_allocated_bytes > (2 * 32000 * 256) * 16 / 2


@pytest.mark.slow
def test_the_first_fsdp_gathers_the_optimizers_state_for_a_checkpoint(model):
    config = {"version": 1, "use_orig_params": False}
    saving = Recipe(arguments=Options.of({"fsdp": "full_shard auto_wrap", "fsdp_config": config}))
    fields = {"precision": "bf16-true", "autocast": True, "strategy": "fsdp", "gpus": 8}
    workload = Workload(model(), seq_len=8, trainer="plain", recipe=saving, **fields)
    not_saving = replace(workload, recipe=replace(saving, saves_checkpoints=False))
    assert sized(workload).peak_allocated_bytes > sized(not_saving).peak_allocated_bytes + 16 * MIB


@pytest.mark.slow
def test_a_teacher_is_held_beside_its_student(model):
    distilling = Recipe(loss=Loss.DISTILLED, loss_chunks=2, teacher=model())
    found = sized(Workload(model(), seq_len=32, trainer="plain", recipe=distilling))
    assert found.breakdown.parameters_bytes == pytest.approx(2 * 4 * (2 * 32000 * 256 + 590_000), rel=0.01)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torchao"), reason="needs torchao")
def test_quantisation_aware_training_keeps_rounded_copies(model):
    plain = Workload(model(vocab_size=512), seq_len=512, trainer="plain")
    rounding = replace(plain, recipe=Recipe(fake_quantization=FakeQuantization(weights="int4", group_size=32)))
    assert sized(rounding).peak_allocated_bytes > sized(plain).peak_allocated_bytes + 4 * MIB


@pytest.mark.slow
def test_a_fix_for_a_file_makes_it_fit(cli, model, tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(
        f"model_name_or_path: {model()}\nblock_size: 1024\ndtype: float32\nper_device_train_batch_size: 8\n"
    )
    advice = json.loads(cli("advise --gpu-mem 3GiB --top 1 --json", path).stdout)
    assert advice["verdict"] == "oom"
    assert cli("estimate --gpu-mem 3GiB", path, *advice["options"][0]["flags"]).returncode == 0
