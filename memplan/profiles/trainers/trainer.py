"""The arguments of transformers' Trainer, with those that its example scripts and TRL add."""

import re

from memplan.findings import Caution, Doubt
from memplan.profiles.flags.parsed import text_of
from memplan.profiles.trainers.job import Job

TRL_KEYS = ("use_peft", "packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss")
_DTYPE_KEYS = ("torch_dtype", "dtype", "model_init_kwargs.torch_dtype", "model_init_kwargs.dtype")
_DEFAULT_BATCH, _USUAL_BLOCK = 8, 1024
_HARMLESS = (
    r"trust_remote_code|token|use_auth_token|(use_(fast|slow)_)?tokenizer(_name(_or_path)?)?"
    r"|(eos|pad)_token|chat_template(_path)?|task_name|streaming|keep_linebreaks|low_cpu_mem_usage|data_?sets?(\..*)?"
    r"|dataset_(\w+_split|num_proc|text_field|kwargs|mixer|mixture|splits|configs?(_name)?)(\..*)?|max_(train_|eval_|predict_)?samples"
    r"|lr_scheduler_kwargs(\..*)?|gradient_checkpointing_kwargs(\.use_reentrant)?|remove_unused_columns|group_by_length"
    r"|hub_\w+|load_best_model_at_end|greater_is_better|disable_tqdm|save_on_each_node|prediction_loss_only|label_names"
    r"|ddp_(backend|find_unused_parameters)|dataloader_(prefetch_factor|persistent_workers)|eval_accumulation_steps"
    r"|average_tokens_across_devices|include_(num_input_tokens_seen|tokens_per_second)|neftune_noise_alpha|lora_alpha"
    r"|use_rslora|pad_to_(max_length|multiple_of)|(eval_)?packing(_strategy)?|padding_free|(assistant|completion)_only_loss"
    r"|(source|target)_(prefix|lang)|(text|summary|label)_column(_name)?|mlm_probability|line_by_line|eval_on_start"
    r"|bnb_4bit_quant_type|doc_stride|do_predict|lora_task_type|(bf|fp)16_full_eval|debug"
    r"|torch_empty_cache_steps|log_(on_each_node|level_replica)|logging_nan_inf_filter|trackio_\w+|batch_eval_metrics"
    r"|restore_callback_states_from_checkpoint|dataloader_(in_order|multiprocessing_context)|train_sampling_strategy"
    r"|length_column_name|ddp_(broadcast_buffers|static_graph)|skip_memory_metrics|truncation_mode|dataset_streaming"
    r"|shuffle_dataset|ignore_(bias_buffers|pad_token_for_loss)|model_init_kwargs\.trust_remote_code"
)
WRAPPING_KEYS = (
    r"fsdp_config\.(fsdp_)?(version|state_dict_type|auto_wrap_policy|transformer_layer_cls_to_wrap|sync_module_states"
    r"|cpu_ram_efficient_loading|limit_all_gathers|use_orig_params)"
)
_OTHER_TRAINERS = re.compile(r"(?<![a-z])(dpo|grpo|ppo|kto|orpo|cpo|rloo|gkd|reward|swag|distill\w*)(?![a-z])")
_OTHER_HEADS = re.compile(r"glue|xnli|classif|(?<![a-z])(ner|qa|squad)(?![a-z])")


def read(job: Job, is_trl: bool) -> None:
    if (model := job.take("model", "model_name", "model_name_or_path")) and model.value:
        job.set_model(model.value)
    autocast = read_autocast(job, default="bf16" if is_trl else "")
    job.set_precision(autocast, job.text(*_DTYPE_KEYS) or ("float32" if is_trl else ""))
    job.settings["checkpointing"] = job.switch("gradient_checkpointing", "activation_checkpointing", default=is_trl)
    _read_length(job, is_trl)
    _read_adapters(job)
    if (beta := job.take("beta")) and not _OTHER_TRAINERS.search(job.program):  # only preference losses have one
        job.findings.append(Doubt.OTHER_TRAINING(name=f"the method that takes {beta.flag}"))
        job.drop("loss_type|max_prompt_length")
    if other := _OTHER_TRAINERS.search(job.program):
        job.findings.append(Doubt.OTHER_TRAINING(name=other[0]))
        job.drop(f"beta|loss_type|max_prompt_length|{other[0]}")
    read_shared(job, evaluates=False)


def read_autocast(job: Job, default: str = "") -> str:
    """Return "bf16", "fp16" or "": the job's own switch, else the default, else the launcher's."""
    asks_fp16 = job.switch("fp16")
    launcher = job.text("mixed_precision")
    if not default and launcher in ("fp16", "bf16"):
        default = launcher
    if job.switch("bf16", default=default == "bf16" and not asks_fp16):
        return "bf16"
    return "fp16" if asks_fp16 or default == "fp16" else ""


def read_shared(job: Job, *, evaluates: bool) -> None:
    """What every library that is built on the Trainer spells as it does."""
    # Another revision of a repository can be another model, and only the main one is built.
    for revision in job.drop(r"(model_|model_init_kwargs\.)?revision"):
        if text_of(revision) not in ("main", "none", "null"):
            job.cannot_read(revision)
    evaluates |= job.switch("do_eval") | (job.text("evaluation_strategy", "eval_strategy") not in ("", "no", "false"))
    validation = job.setting("per_device_eval_batch_size", _DEFAULT_BATCH, "per_gpu_eval_batch_size")
    job.set_batches(
        job.setting("per_device_train_batch_size", _DEFAULT_BATCH, "batch_size", "per_gpu_train_batch_size"),
        job.setting("gradient_accumulation_steps", 1),
        validation if evaluates else None,
    )
    if not job.switch("do_train", default=True):
        job.findings.append(Doubt.UNREAD_VALUE(argument="do_train false"))
    job.set_optimizer(job.take("optim"), "adamwtorchfused")
    job.settings["compile"] = job.switch("torch_compile")
    job.read_attention("attn_implementation", "model_init_kwargs.attn_implementation")
    if job.switch("use_liger", "use_liger_kernel"):
        job.set_liger("use_liger_kernel")
    if fsdp := job.take("fsdp"):
        if re.fullmatch(r"(true|full_shard)?\W*(auto_wrap)?", text_of(fsdp)):
            job.shard(fsdp.flag)
        elif text_of(fsdp) != "false":
            job.cannot_read(fsdp)
    job.saves_activations(job.drop("activation_offloading|auto_find_batch_size"))
    # Smoothed labels take another copy of the logits.
    smoothing = [each for each in job.drop("label_smoothing_factor") if text_of(each).strip("0.")]
    job.adds_memory([*smoothing, *job.drop("predict_with_generate|use_dora|lora_modules_to_save")])
    if (loss := job.take("loss_type")) and text_of(loss) != "nll":
        if "chunked" in text_of(loss):
            job.saves_in_the_loss(loss.flag)
        else:
            job.cannot_read(loss)
    job.drop_if_off("use_cache|full_determinism|torch_compile_(backend|mode)")
    job.drop(f"{_HARMLESS}|{WRAPPING_KEYS}")


def _read_length(job: Job, is_trl: bool) -> None:
    lengths = "max_length", "max_seq_length", "max_seq_len", "seq_length", "block_size", "model_max_length"
    length = job.count(*lengths, "cutoff_len", "max_source_length", "max_target_length")
    default = _USUAL_BLOCK if is_trl else 128 if re.search("glue|xnli", job.program) else None
    if re.search("clm|pretrain", job.program):  # they cut the text into blocks of the context, or else of 1,024 tokens
        job.set_length(length or default, at_least=_USUAL_BLOCK)
    else:
        job.set_length(length or default)
    if _OTHER_HEADS.search(job.program):
        job.at_least(Caution.HEAD_AS_LANGUAGE_MODEL(), seq_len=8)


def _read_adapters(job: Job) -> None:
    is_4bit, is_8bit = job.switch("load_in_4bit"), job.switch("load_in_8bit")
    job.settings["quantize"] = "nf4" if is_4bit else "int8" if is_8bit else None
    job.settings["plain_scales"] = not job.switch("use_bnb_nested_quant") and is_4bit
    if not (asked := job.take("use_lora", "use_peft")) or text_of(asked) in ("false", "0"):
        job.drop(r"lora_\w+" if asked else "")
        return
    targets = job.names("lora_target_modules")
    job.set_lora(job.count("lora_r", "lora_rank") or 16, targets, job.share("lora_dropout", 0.05))
    if targets is None:  # peft has a choice of its own for each family, mostly of queries and values
        usual = ("c_attn",) if job.facts.model_type == "gpt2" else ("q_proj", "v_proj")
        job.at_least(Caution.LORA_ON_ALL(), lora_targets=usual)
