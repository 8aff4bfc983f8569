"""transformers writes text beside its weights, which alone would spoil a checkpoint or pass for a newer one."""

from memplan.virtual.skipping import skip_saves


def install() -> None:
    skip_saves("transformers.trainer:Trainer", "_save_checkpoint save_model save_state push_to_hub init_hf_repo")
    skip_saves("transformers.modeling_utils:PreTrainedModel", "save_pretrained push_to_hub")
