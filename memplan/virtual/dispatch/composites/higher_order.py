"""`cond`, `while_loop`, `scan` and their kin run as the plain Python that they stand for."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch._ops import HigherOrderOperator

from memplan.findings import Obstacle
from memplan.patching import wrap
from memplan.virtual.state import give_up, thread

_PLAIN_KERNELS = torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CompositeExplicitAutograd
_UNDER_A_TRANSFORM = torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode
"""Such as vmap, which takes itself off and calls the operator again."""


def install() -> None:
    wrap(HigherOrderOperator, "dispatch", _run_plainly)


def _run_plainly(original: Callable[..., Any], operator: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
    if thread.is_compiling or key == _UNDER_A_TRANSFORM:
        return original(operator, key, *args, **kwargs)
    kernel = next(filter(None, map(operator.py_kernels.get, _PLAIN_KERNELS)), None)
    if kernel is None:
        give_up(Obstacle.NO_META_KERNEL(operator=operator.name()))
    # It would refuse to run under a dispatch mode.
    with patch.dict(kernel.__globals__, _get_current_dispatch_mode=lambda: None):
        return kernel(*args, **kwargs)
