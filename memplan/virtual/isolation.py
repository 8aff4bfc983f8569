"""Keeps one workload's side effects from the next, since a worker serves many."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from memplan.patching import forget_results
from memplan.virtual.libraries import bitsandbytes
from memplan.virtual.user_code import forget_sources, is_user_file
from memplan.virtual.values.branches import forget_branches

_ATTENTION_KERNELS = ("flash", "mem_efficient", "cudnn", "math")
_REMEMBER_THE_CARD = ("bitsandbytes.", "liger_kernel.", "accelerate.utils.environment", "transformers.integrations.moe")


@contextmanager
def isolated(*, runs_users_code: bool = True) -> Iterator[None]:
    search_path = list(sys.path)
    modules = set(sys.modules)
    random.seed(0)
    torch.default_generator.manual_seed(0)
    try:
        yield
    finally:
        sys.path[:] = search_path
        # A library in a folder of its own looks like the user's code, and may not survive a second import.
        _forget_user_modules(set(sys.modules) - modules if runs_users_code else set())
        _restore_torch_defaults()
        _forget_the_card()


def _forget_user_modules(names: set[str]) -> None:
    """The user may edit their files between two questions."""
    for name in names:
        file = vars(sys.modules[name]).get("__file__") if hasattr(sys.modules[name], "__dict__") else None
        is_source = isinstance(file, str) and Path(file).is_absolute() and file.endswith(".py")
        if is_source and is_user_file(file) and not name.startswith("_remote_module"):
            del sys.modules[name]
    forget_sources()
    forget_branches()


def _forget_the_card() -> None:
    """The next job may have another card, and must make its own tables on it."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_REMEMBER_THE_CARD):
            forget_results(module)
    bitsandbytes.forget_tables()


def _restore_torch_defaults() -> None:
    torch.set_default_dtype(torch.float32)
    if torch.utils._device.CURRENT_DEVICE is not None:
        torch.set_default_device(None)
    torch.set_grad_enabled(True)
    torch._C._set_deterministic_algorithms(False)
    torch.backends.cudnn.enabled = True
    torch.backends.cudnn.benchmark = False
    torch.backends.mha.set_fastpath_enabled(True)
    for kernel in _ATTENTION_KERNELS:
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(True)
