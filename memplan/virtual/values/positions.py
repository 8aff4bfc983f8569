"""The range of the whole numbers that an operator gives, such as the classes of an `argmax`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memplan.virtual.log.recorder import allocation_of
from memplan.virtual.state import tensors_in

aten = torch.ops.aten


def positions_in(tensor: Tensor) -> range | None:
    allocation = allocation_of(tensor)
    return allocation.positions if allocation else None


def follow(operator: Any, args: Any, kwargs: Any, result: Any, written: list[Tensor]) -> None:
    for overwritten in filter(None, map(allocation_of, written)):
        overwritten.positions = None
    if rule := _RULES.get(operator):
        numbers = tensors_in([result])[-1]
        if not numbers.is_floating_point() and (allocation := allocation_of(numbers)):
            allocation.positions = rule(*args, **kwargs)


def range_drawn_from(*args: Any, **_: Any) -> range:
    """Of `randint`, whose bounds come before its size."""
    return range(*args[:-1])


def _along(source: Tensor, dim: int | None = None, *_: Any, **__: Any) -> range:
    return range(source.numel() if dim is None or not source.dim() else source.shape[dim])


def _as_before(source: Tensor, *_: Any, **__: Any) -> range | None:
    return positions_in(source)


def _joined(parts: list[Tensor], *_: Any, **__: Any) -> range | None:
    ranges = {positions_in(part) for part in parts if part.numel()}
    return ranges.pop() if len(ranges) == 1 else None


_RULES: dict[Any, Callable[..., range | None]] = {
    **dict.fromkeys((aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim), _along),
    aten.topk.default: lambda source, k, dim=-1, *_: _along(source, dim),
    aten.sort.default: lambda source, dim=-1, *_: _along(source, dim),
    aten.multinomial.default: lambda source, *_, **__: _along(source, -1),
    **dict.fromkeys((aten.randint.default, aten.randint.low), range_drawn_from),
    **dict.fromkeys((aten._to_copy.default, aten.clone.default, aten.gather.default), _as_before),
    **dict.fromkeys((aten.index.Tensor, aten.index_select.default), _as_before),
    **dict.fromkeys((aten.cat.default, aten.stack.default), _joined),
}
