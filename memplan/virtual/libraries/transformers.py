"""transformers writes text beside its weights, which alone would spoil a checkpoint or pass for a newer one."""

from memplan.virtual.skipping import skip_saves
from memplan.virtual.user_code import running

_LAST_STEPS = 3


def install() -> None:
    skip_saves("transformers.trainer:Trainer", "_save_checkpoint save_model save_state push_to_hub init_hf_repo")
    skip_saves("transformers.modeling_utils:PreTrainedModel", "save_pretrained push_to_hub")


def finish_soon() -> bool:
    """Moves a Trainer on to its last steps, in which its callbacks see the end of the run, and has it evaluate."""
    trainer = running("train", "control")
    if trainer is not None and trainer.state.global_step < trainer.state.max_steps - _LAST_STEPS:
        trainer.state.global_step = trainer.state.max_steps - _LAST_STEPS
        trainer.control.should_evaluate = trainer.eval_dataset is not None and trainer.args.eval_strategy != "no"
    return trainer is not None
