"""Copies from the host. Only bytes that lie alike on both sides can go straight to their place."""

import torch
from torch import Tensor

from memplan.virtual.kernel import Kernel, rule

aten = torch.ops.aten


@rule(aten._to_copy.default)
def _upload(kernel: Kernel, source: Tensor) -> None:
    kernel.outputs()
    _copy(kernel, kernel.result, source, kernel.kwargs.get("non_blocking", False))


@rule(aten.copy_.default)
def _copy(kernel: Kernel, target: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    """The host changes the type first, unless it must not wait."""
    changes_type = non_blocking and source.dtype != target.dtype
    changes_layout = target.stride() != source.stride() and not target.is_contiguous()
    if not source.is_meta and (changes_type or changes_layout):
        kernel.scratch(target.numel() * (source if non_blocking else target).element_size())
