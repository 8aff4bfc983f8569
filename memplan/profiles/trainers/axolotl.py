"""axolotl's settings."""

from memplan.findings import Doubt
from memplan.profiles.flags.parsed import text_of
from memplan.profiles.flags.spellings import TRUTHS
from memplan.profiles.invocation import Argument, Word
from memplan.profiles.trainers.job import Job
from memplan.profiles.trainers.trainer import WRAPPING_KEYS

_HARMLESS = (
    r"(model|tokenizer|processor)_type|tokenizer_\w+|(test_|pretraining_)?datasets?|dataset_\w+|special_tokens(\..*)?"
    r"|(eot_)?tokens|chat_template(_jinja)?|strict|trust_remote_code|val_set_size|train_on_inputs"
    r"|(eval_)?sample_packing|pad_to_sequence_len|group_by_length|(saves|evals)_per_epoch|save_first_step|wandb_\w+"
    r"|loss_watchdog_\w+|lora_(alpha|model_dir|fan_in_fan_out)|peft_use_rslora|hub_\w+|push_dataset_to_hub|debug"
    r"|gradient_checkpointing_kwargs\.use_reentrant|remove_unused_columns|skip_prepare_dataset|shuffle_merged_datasets"
    r"|(flash|sdp|xformers)_attention|cosine_\w+|ddp_find_unused_parameters|fsdp_version|auto_resume_from_checkpoints"
    r"|resize_token_embeddings_to_32x|neftune_noise_alpha|eval_max_new_tokens|is_\w+_derived_model|swanlab_\w+"
    r"|base_model_(config|ignore_patterns)|eval_table_\w+|lora_out_dir|lr_quadratic_warmup|train_on_eos|roles_to_train"
    r"|default_system_message|sample_packing_eff_est|hf_use_auth_token|dataloader_prefetch_factor|gc_steps"
    r"|curriculum_sampling|load_best_model_at_end"
)
_LIGER = ("liger_fused_linear_cross_entropy", "liger_rms_norm", "liger_glu_activation")


def read(job: Job) -> None:
    if (model := job.take("base_model")) and model.value:
        job.set_model(model.value)
    if method := job.text("rl"):
        job.findings.append(Doubt.OTHER_TRAINING(name=method))
    job.set_batches(
        job.setting("micro_batch_size", 1), job.setting("gradient_accumulation_steps", 1), job.take("eval_batch_size")
    )
    job.set_length(job.count("sequence_len", "eval_sequence_len") or 512)
    bf16 = job.text("bfloat16", "bf16") or "auto"
    half = "fp16" if job.switch("float16", "fp16") else ""
    if TRUTHS.get(bf16, not half):
        half = "bf16"
    _read_adapter(job)
    # Weights that are trained in fp16 stay in fp32, or their gradients could not be scaled.
    job.set_precision(half, half if half == "bf16" or (half and "lora_rank" in job.settings) else "float32")
    job.set_optimizer(job.take("optimizer"), "adamwtorchfused")
    checkpointing = job.text("gradient_checkpointing", "fsdp_config.fsdp_activation_checkpointing") or "false"
    job.settings["checkpointing"] = TRUTHS.get(checkpointing, True) | job.switch("fsdp_config.activation_checkpointing")
    job.settings["compile"] = job.text("torch_compile") in ("true", "auto")
    job.read_attention("attn_implementation")
    _read_kernels(job)
    _read_sharding(job)
    job.adds_memory(job.drop("lora_modules_to_save|peft_use_dora"))
    job.drop_if_off("gptq|(eager|flex|s2)_attention|fp8")
    job.drop(f"{_HARMLESS}|{WRAPPING_KEYS}")


def _read_adapter(job: Job) -> None:
    adapter, is_4bit, is_8bit = job.text("adapter"), job.switch("load_in_4bit"), job.switch("load_in_8bit")
    job.settings["quantize"] = "nf4" if is_4bit else "int8" if is_8bit else None
    rank, dropout, targets = job.count("lora_r"), job.share("lora_dropout", 0), job.names("lora_target_modules")
    is_on_all = job.switch("lora_target_linear")
    if adapter in ("lora", "qlora"):
        job.set_lora(rank or 8, None if is_on_all else targets, dropout)
    elif adapter:
        job.cannot_read(Argument("adapter", Word(adapter)))


def _read_kernels(job: Job) -> None:
    plugins = job.text("plugins").replace(",", " ").split()
    if all([job.switch(name) for name in _LIGER]) and any("liger" in plugin for plugin in plugins):  # noqa: C419 (each is taken)
        job.set_liger("the Liger plugin")
        job.drop(r"liger_\w+")
    for plugin in plugins:
        if "cut_cross_entropy" in plugin:
            job.saves_in_the_loss("cut_cross_entropy")
        elif "liger" in plugin and not job.settings.get("liger"):
            job.saves_in_the_loss("the Liger plugin")
        elif "liger" not in plugin and "swanlab" not in plugin:
            job.cannot_read(Argument("plugins", Word(plugin)))
    job.drop(r"liger_\w+|cut_cross_entropy")
    job.saves_activations(
        job.drop(r"lora_(mlp|qkv|o)_kernel|activation_offloading|chunked_cross_entropy|flash_attn_\w+")
    )


def _read_sharding(job: Job) -> None:
    ways = job.drop(r"fsdp|fsdp_config\.(fsdp_)?(sharding_strategy|reshard_after_forward)")
    for way in ways:
        if not {*text_of(way).split()} <= {"full_shard", "auto_wrap", "true"}:
            job.cannot_read(way)
    if ways:
        job.shard("fsdp")
    job.drop_if_off(r"fsdp_config\.(fsdp_)?offload_params")
