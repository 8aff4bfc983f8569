"""torchtune's configs. Its models are sized as their twins in transformers, whose checkpoints they load."""

import re

from memplan.findings import Caution, Doubt, Note
from memplan.profiles.invocation import Argument, Word
from memplan.profiles.trainers.job import Job

_HARMLESS = (
    r"(checkpointer|metric_logger|profiler|lr_scheduler|dataset(_val)?)(\..*)?|tokenizer\.(_component_|\w*path|\w+_file"
    r"|prompt_template)|optimizer\.(lr|weight_decay|betas|eps)|model\.lora_alpha|max_steps_per_epoch|log_peak_memory_stats"
    r"|save_adapter_weights_only|low_cpu_ram|custom_sharded_layers|batch_size_val|loss\.num_output_chunks"
)
# By a builder's family: the name of its checkpoints on the Hub, whose shapes it has.
_CHECKPOINTS = {
    "llama2": "meta-llama/Llama-2-{size}-hf",
    "llama3": "meta-llama/Meta-Llama-3-{SIZE}",
    "llama3_1": "meta-llama/Llama-3.1-{SIZE}",
    "llama3_2": "meta-llama/Llama-3.2-{SIZE}",
    "llama3_3": "meta-llama/Llama-3.3-{SIZE}-Instruct",
    "qwen2": "Qwen/Qwen2-{SIZE}",
    "qwen2_5": "Qwen/Qwen2.5-{SIZE}",
    "qwen3": "Qwen/Qwen3-{SIZE}",
    "gemma": "google/gemma-{size}",
    "gemma2": "google/gemma-2-{size}",
    "mistral": "mistralai/Mistral-{SIZE}-v0.1",
    "phi3": "microsoft/Phi-3-mini-4k-instruct",
    "phi4": "microsoft/phi-4",
}
_BUILDER = re.compile(r"torchtune\.models\.(\w+)\.(q?lora_)?\1_([0-9_]+b|mini)(_instruct|_base)?")


def read(job: Job) -> None:
    builder = job.text("model._component_")
    _read_model(job, builder)
    validation = job.take("batch_size_val") if job.take("run_val_every_n_steps") else None
    job.set_batches(job.setting("batch_size", 1), job.setting("gradient_accumulation_steps", 1), validation)
    job.set_length(job.count("tokenizer.max_seq_len"))
    job.set_precision("", job.text("dtype") or "fp32")
    _read_optimizer(job)
    job.settings["checkpointing"] = job.switch("enable_activation_checkpointing")
    if "lora" in builder:
        _read_adapters(job, builder)
    loss = job.text("loss._component_")
    if re.search("linearcrossentropy|chunked", loss):
        job.saves_in_the_loss("its chunked loss")
    elif loss and not loss.endswith("crossentropyloss"):
        job.findings.append(Doubt.OTHER_TRAINING(name=loss.rpartition(".")[2]))
    job.saves_activations(job.drop("enable_activation_offloading|compile"))
    if "distributed" in job.program or job.take("fsdp_cpu_offload", "custom_sharded_layers", "data_parallel_shard_dim"):
        job.shard("FSDP")
    if (device := job.take("device")) and device.value and device.value.text.lower() != "cuda":
        job.cannot_read(device)
    job.drop_if_off(r"model\.(apply_lora_to_output|use_dora)")
    job.drop(_HARMLESS)


def _read_model(job: Job, builder: str) -> None:
    given = job.take("checkpointer.checkpoint_dir")
    folder, known = given.value.text if given and given.value else "", _BUILDER.fullmatch(builder)
    if folder and job.has_config(folder):
        job.set_model(Word(folder))
    elif known and known[1] in _CHECKPOINTS:
        size = known[3].replace("_", ".")
        job.set_model(Word(_CHECKPOINTS[known[1]].format(size=size, SIZE=size.upper())))
    else:
        job.findings.append(Doubt.MODEL_UNKNOWN(name=builder, libraries=("torchtune",)))
    job.findings.append(Note.AS_IN_TRANSFORMERS())


def _read_optimizer(job: Job) -> None:
    job.set_optimizer(job.take("optimizer._component_"), "adamw")
    if job.switch("optimizer.fused") and job.settings["optimizer"] == "adamw":
        job.settings["optimizer"] = "adamw-fused"
    if job.switch("optimizer_in_bwd"):  # it keeps no gradients, and neither do frozen weights
        job.at_least(Caution.SAVINGS_IGNORED(flags=("optimizer_in_bwd",)), optimizer="sgd-plain", lora_rank=1)


def _read_adapters(job: Job, builder: str) -> None:
    targets = [name.replace("output_proj", "o_proj") for name in job.names("model.lora_attn_modules") or ()]
    targets += ["gate_proj", "up_proj", "down_proj"] * job.switch("model.apply_lora_to_mlp")
    if job.facts.model_type == "phi3":  # transformers joins these layers, so all of them stand in
        job.saves_activations([Argument("model.lora_attn_modules")])
        targets = []
    job.set_lora(job.count("model.lora_rank") or 8, targets, job.share("model.lora_dropout", 0))
    job.settings["quantize"] = "nf4" if job.switch("model.quantize_base") or "qlora" in builder else None
