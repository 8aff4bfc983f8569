"""DeepSpeed's native operators work in place or on the host, and what it offloads to the host is never filled."""

from collections.abc import Callable
from typing import Any

import torch

from memplan.findings import Obstacle
from memplan.patching import patch
from memplan.virtual.gpu import process
from memplan.virtual.skipping import skip_saves
from memplan.virtual.state import give_up
from memplan.virtual.user_code import here

_ALLOCATE_NOTHING = ("fused_adam", "fused_lion", "cpu_adam", "cpu_lion", "cpu_adagrad")


def install() -> None:
    patch("deepspeed.ops.op_builder.builder:OpBuilder", "load", _load)
    # While it is imported, it asks a compiler which of its operators could be built.
    patch("deepspeed.ops.op_builder.builder", "installed_cuda_version", lambda *args, **kwargs: (13, 0))
    patch("deepspeed.runtime.engine:DeepSpeedEngine", "__init__ step", _without_host_memory)
    checks = "assert_lst_len_same_as_other_ranks assert_ints_same_as_other_ranks"
    patch("deepspeed.runtime.zero.utils", checks, _agree_with_the_first_rank)
    skip_saves("deepspeed.runtime.engine:DeepSpeedEngine", "save_checkpoint save_16bit_model")


class _IdleOperators:
    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *args, **kwargs: 0


def _agree_with_the_first_rank(check: Callable[..., None], *args: Any) -> None:
    """Any other rank would wait for that one's numbers, which never come."""
    if not torch.distributed.get_rank():
        check(*args)


def _load(original: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> Any:
    if builder.name not in _ALLOCATE_NOTHING:
        give_up(Obstacle.CUDA_EXTENSION(here(), name=f"deepspeed.{builder.name}"))
    return _IdleOperators()


def _without_host_memory(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with process.gpu.weightless():
        return original(*args, **kwargs)
