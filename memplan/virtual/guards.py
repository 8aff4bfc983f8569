"""The guards that any job gets, on either GPU: it must save and publish no model."""

from collections.abc import Callable
from functools import cache

import torch

from memplan.patching import wrap
from memplan.virtual.libraries import accelerate, diffusers, huggingface_hub, peft, trackio, transformers
from memplan.virtual.skipping import before_torch, skip_saves
from memplan.virtual.state import found


@cache
def install() -> None:
    for library in (accelerate, diffusers, huggingface_hub, peft, trackio, transformers):
        library.install()
    for finding in before_torch:
        found(finding)
    skip_saves("torch.onnx", "export")
    skip_saves("torch.export", "save")
    skip_saves("torch.jit", "save")


def when_cuda_starts(action: Callable[[], None]) -> None:
    torch.cuda._lazy_call(action)


def cap_memory_fraction(most: float) -> None:
    """Caps the allocator for good: the job's own memory fraction can only lower it."""
    wrap(torch._C, "_cuda_setMemoryFraction", lambda original, fraction, device: original(min(fraction, most), device))
    torch.cuda.set_per_process_memory_fraction(most)
