"""Before Ampere, a mixture of experts loops over its experts, and reads back how many tokens each one got."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memplan.patching import aid
from memplan.virtual.operators.python_kernels import REPLACED
from memplan.virtual.values import values


def install() -> None:
    aid("transformers.integrations.moe", "_grouped_mm_fallback", _replace_operator)


def _replace_operator(module: Any) -> None:
    REPLACED[torch.ops.transformers.grouped_mm_fallback.default] = partial(_multiply, module._grouped_mm_fallback)


def _multiply(loop: Callable[..., Tensor], tokens: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """The loop works on slices alone, so it makes no difference to memory that the first expert gets every token."""
    with values.unobserved():
        values.fill(offsets, len(tokens))
    return loop(tokens, weights, offsets)
