"""What every library that is built on transformers' Trainer spells as it does."""

from collections.abc import Collection

from memplan.findings import Doubt, Obstacle
from memplan.profiles.flags.parsed import text_of
from memplan.profiles.invocation import Argument
from memplan.profiles.trainers.job import Job
from memplan.profiles.trainers.optimizers import set_optimizer
from memplan.profiles.trainers.settings import key_of
from memplan.recipes.argument_classes import defaults_of

# The Trainer's arguments, of this release and earlier ones, that decide only how long it runs and at what rate, how
# rows are drawn, and what is logged, saved and published. They are never passed on, so a check can do none of that.
INERT = (
    r"output_dir|overwrite_output_dir|num_train_epochs|max_steps|learning_rate|lr_scheduler_(type|kwargs(\..*)?)"
    r"|warmup_(steps|ratio)|weight_decay|adam_(beta[12]|epsilon)|tf32|logging_\w+|log_(on_each_node|level\w*)"
    r"|disable_tqdm|report_to|run_name|project|trackio_\w+|eval_(steps|delay|on_start|accumulation_steps)"
    r"|prediction_loss_only|batch_eval_metrics|save_(strategy|steps|on_each_node|total_limit|safetensors)"
    r"|push_to_hub\w*|hub_\w+|load_best_model_at_end|metric_for_best_model|greater_is_better|ignore_data_skip"
    r"|restore_callback_states_from_checkpoint|resume_from_checkpoint|enable_jit_checkpoint|(data_)?seed|dataloader_\w+"
    r"|(no_)?remove_unused_columns|label_names|train_sampling_strategy|group_by_length|length_column_name|debug"
    r"|ddp_(backend|timeout)|local_rank|skip_memory_metrics|include_(num_input_tokens_seen|tokens_per_second)"
    r"|torch_empty_cache_steps|(bf|fp)16_full_eval|do_predict|trust_remote_code|average_tokens_across_devices"
)
# They make the trainer fetch or start something, or follow a path that memplan does not.
_NEVER_PASSED = ("model_init_kwargs", "parallelism_config", "generate_during_eval", "include_for_metrics")
_NEVER_PASSED_IF_THEY_START = ("use_transformers_", "transformers_continuous", "vllm_", "log_completions")
_MAPPINGS = ("accelerator_config", "gradient_checkpointing_kwargs", "liger_kernel_config", "generation_kwargs")


def read_autocast(job: Job, default: str = "") -> str:
    """Return "bf16", "fp16" or "": the job's own switch, else the default, else the launcher's."""
    if job.switch("fp16"):
        job.take("bf16")
        return "fp16"
    if job.switch("bf16", default=default == "bf16"):
        return "bf16"
    return job.launchers_precision if job.launchers_precision in ("fp16", "bf16") else ""


def read_evaluation(job: Job) -> bool:
    """Return whether the job asks the Trainer to evaluate."""
    by_strategy = job.text("evaluation_strategy", "eval_strategy") not in ("", "no", "false")
    return job.switch("do_eval") or by_strategy


def read_batches(job: Job, *, evaluates: bool, **own_defaults: object) -> None:
    defaults = defaults_of("TrainingArguments") | own_defaults
    if "output_dir" not in defaults:
        job.findings.append(Obstacle.LIBRARY_MISSING(name="transformers"))

    def setting(name: str, *other_names: str) -> Argument:
        return job.setting(name, defaults.get(name, 1), *other_names)

    validation = setting("per_device_eval_batch_size", "per_gpu_eval_batch_size")
    batch = setting("per_device_train_batch_size", "batch_size", "per_gpu_train_batch_size")
    job.set_batches(batch, setting("gradient_accumulation_steps"), validation if evaluates else None)


def read_shared(job: Job) -> None:
    # Another revision of a repository can be another model, and only the main one is built.
    for revision in job.drop(r"(model_|model_init_kwargs\.)?revision"):
        if text_of(revision) not in ("main", "master"):
            job.cannot_read(revision)
    if not job.switch("do_train", default=True):
        job.findings.append(Doubt.UNREAD_VALUE(argument="do_train false"))
    set_optimizer(job, job.take("optim"))
    if job.switch("torch_compile") or job.has("torch_compile_backend") or job.has("torch_compile_mode"):
        job.settings["compile"] = True
    job.read_attention("attn_implementation", "model_init_kwargs.attn_implementation")
    if job.switch("use_liger", "use_liger_kernel"):
        job.set_liger("use_liger_kernel")
    job.saves_activations(job.drop("activation_offloading|auto_find_batch_size"))
    job.adds_memory(job.drop("predict_with_generate"))


def pass_on(job: Job, known: Collection[str] = ()) -> None:
    """Leave the rest of the Trainer's arguments, and any of `known`, for the library's own class to parse."""
    job.recipe["saves_checkpoints"] = job.peek("save_strategy") not in ("no", "false")
    job.drop(INERT)
    names = {*defaults_of("TrainingArguments"), *known} - set(_NEVER_PASSED)
    for name in names.intersection(_MAPPINGS):
        if mapping := job.mapping(name):
            job.arguments[name] = mapping
    passed = [name for name in sorted(names) if not name.startswith(_NEVER_PASSED_IF_THEY_START)]
    for argument in job.drop("|".join(passed)):
        if "$" in text_of(argument) or "`" in text_of(argument):
            job.cannot_read(argument)
        else:
            job.arguments[key_of(argument.flag)] = argument.value.text.strip() if argument.value else "true"
