"""peft's adapters are saved as transformers' models are."""

from memplan.virtual.skipping import skip_saves


def install() -> None:
    skip_saves("peft.peft_model:PeftModel", "save_pretrained push_to_hub")
