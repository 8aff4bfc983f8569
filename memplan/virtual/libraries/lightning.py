"""Lightning's loops are its own, so a run that is too long is asked to stop."""

import re
import sys

from memplan.findings import Doubt
from memplan.virtual.state import found
from memplan.virtual.user_code import is_user_file, running

# The callbacks that come with it and leave the model and its batches alone.
_ONLY_WATCH = re.compile(r"Progress|Checkpoint|Summary|Monitor|EarlyStopping|Timer|Writer")


def finish_soon() -> bool:
    trainer = running("fit", "fit_loop")
    if trainer is None:
        return False
    for callback in trainer.callbacks:
        bases = (base for base in type(callback).__mro__[:-1] if base.__name__ != "Callback")
        foreign = [
            base.__name__ for base in bases if not is_user_file(getattr(sys.modules[base.__module__], "__file__", "<"))
        ]
        if foreign and not _ONLY_WATCH.search(" ".join(foreign)):
            found(Doubt.CALLBACK_UNFINISHED(name=type(callback).__name__))
    trainer.should_stop, trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = True, 0, None
    return True
