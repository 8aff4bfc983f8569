"""Custom operators whose CUDA kernel is written in Python. It runs as it is, so its temporaries count too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

REPLACED: dict[OpOverload, Callable[..., Any]] = {}
"""For the few whose own code would have to read values."""

_KEYS = (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CompositeExplicitAutograd)


def python_kernel(overload: OpOverload) -> Callable[..., Any] | None:
    if overload in REPLACED:
        return REPLACED[overload]
    name = overload.name().replace("::", "/")
    for key in _KEYS:
        if torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key):
            return partial(overload._op_dk, key) if f"{name}/{key.name}" in torch.library._impls else None
    return None
