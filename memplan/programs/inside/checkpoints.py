"""Guards for the ways of saving a model that the overlay on Python's own files cannot see."""

from collections.abc import Callable
from typing import Any

import torch

from memplan.programs.inside.overlay import Overlay
from memplan.virtual.libraries import safetensors
from memplan.virtual.patching import wrap


def guard_checkpoints(overlay: Overlay) -> None:
    def save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        overlay.holds_weights(f)
        original(obj, overlay.for_writing(f), *args, **kwargs)

    def load(original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        return original(overlay.for_reading(f), *args, **kwargs)

    for owner in (torch, torch.serialization):
        wrap(owner, "save", save)
        wrap(owner, "load", load)
    safetensors.redirect_files(overlay.for_reading, overlay.for_writing)
