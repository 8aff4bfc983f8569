"""accelerate saves whole folders of state."""

from memplan.virtual.skipping import skip_saves


def install() -> None:
    skip_saves("accelerate.accelerator:Accelerator", "save_state save_model")
