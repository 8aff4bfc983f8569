"""The guards that any job gets, on either GPU: it must save and publish no model."""

from collections.abc import Callable
from functools import cache

import torch

from memplan.virtual.libraries import accelerate, diffusers, huggingface_hub, peft, transformers
from memplan.virtual.skipping import skip_saves


@cache
def install() -> None:
    for library in (accelerate, diffusers, huggingface_hub, peft, transformers):
        library.install()
    skip_saves("torch.onnx", "export")
    skip_saves("torch.export", "save")
    skip_saves("torch.jit", "save")


def when_cuda_starts(action: Callable[[], None]) -> None:
    torch.cuda._lazy_call(action)
