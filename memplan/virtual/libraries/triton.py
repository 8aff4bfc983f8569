"""A Triton kernel reaches the GPU without passing torch's dispatcher."""

from typing import Any, NoReturn

from memplan.findings import Obstacle
from memplan.virtual.patching import patch
from memplan.virtual.state import give_up
from memplan.virtual.user_code import here


def install() -> None:
    patch("triton.runtime.jit:KernelInterface", "__getitem__", _launch)


def _launch(original: Any, kernel: Any, grid: Any) -> NoReturn:
    give_up(Obstacle.TRITON_KERNEL(here(), name=getattr(kernel, "__name__", None) or kernel.base_fn.__name__))
