"""LLaMA-Factory's settings. They extend the Trainer's, with LoRA and checkpointing on by default."""

from memplan.findings import Doubt
from memplan.profiles.invocation import Argument, Word
from memplan.profiles.trainers import trainer
from memplan.profiles.trainers.job import Job

OWN_KEYS = ("stage", "finetuning_type", "lora_target", "template")
_HARMLESS = (
    r"template|plot_loss|max_samples|(eval_)?dataset(_dir)?|media_dir|tokenized_path|neat_packing|train_on_prompt"
    r"|mask_history|enable_thinking|default_system|buffer_size|mix_strategy|interleave_probs|preprocessing_batch_size"
    r"|pref_\w+|use_swanlab|swanlab_\w+|loraplus_\w+|quantization_type|gradient_checkpointing|lora_\w+"
    r"|hf_hub_token|tool_format|infer_dtype|create_new_adapter|print_param_status|data_shared_file_system"
    r"|use_reentrant_gc|include_effective_tokens_per_second"
)


def read(job: Job) -> None:
    if (model := job.take("model_name_or_path")) and model.value:
        job.set_model(model.value)
    if (stage := job.text("stage") or "sft") not in ("sft", "pt"):
        job.findings.append(Doubt.OTHER_TRAINING(name=stage))
    kind, autocast = job.text("finetuning_type") or "lora", trainer.read_autocast(job)
    if job.switch("pure_bf16"):
        job.set_precision("", "bf16")
    elif kind == "lora":  # frozen weights stay in the precision that they are computed in
        job.set_precision(autocast, autocast)
    else:
        job.set_precision(autocast, "float32")
    if kind == "lora":
        job.set_lora(job.count("lora_rank") or 8, job.names("lora_target"), job.share("lora_dropout", 0))
    elif kind != "full":
        job.cannot_read(Argument("finetuning_type", Word(kind)))
    _read_quantization(job)
    job.set_length(job.count("cutoff_len") or 2048)
    job.settings["checkpointing"] = not job.switch("disable_gradient_checkpointing")
    job.read_attention("flash_attn")
    if job.switch("enable_liger_kernel"):
        job.set_liger("enable_liger_kernel")
    job.saves_activations(job.drop("use_unsloth(_gc)?"))
    job.adds_memory(job.drop("additional_target|upcast_(layernorm|lmhead_output)"))
    evaluates = job.share("val_size", 0) > 0 or bool(job.take("eval_dataset"))
    job.drop(_HARMLESS)
    trainer.read_shared(job, evaluates=evaluates)


def _read_quantization(job: Job) -> None:
    bits, method = job.text("quantization_bit"), job.text("quantization_method")
    job.settings["quantize"] = {"4": "nf4", "8": "int8"}.get(bits)
    if bits and not (job.settings["quantize"] and method in ("", "bnb", "bitsandbytes")):
        job.cannot_read(Argument("quantization_bit", Word(f"{bits} {method}")))
    job.settings["plain_scales"] = not job.switch("double_quantization", default=True) and bits == "4"
