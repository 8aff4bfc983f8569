"""Errors that a CUDA kernel raises and its meta kernel misses. A job that would crash must not be said to fit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from memplan.virtual.values import values

aten = torch.ops.aten
_MOST_CHECKED_INDICES = 2**22


def _embedding(table: Tensor, indices: Tensor, *_: Any) -> None:
    _check_range(indices, len(table), "an embedding table")


def _gather(source: Tensor, dim: int, indices: Tensor) -> None:
    if source.dim():
        _check_range(indices, source.shape[dim], "a tensor")


def _check_range(indices: Tensor, size: int, what: str) -> None:
    known = values.contents(indices) if 0 < indices.numel() <= _MOST_CHECKED_INDICES else None
    if known is not None and (largest := int(known.max())) >= size:
        raise IndexError(f"index {largest} is out of range for {what} of {size} rows. Is the sequence too long?")


CHECKS: dict[OpOverload, Callable[..., None]] = {aten.embedding.default: _embedding, aten.gather.default: _gather}
