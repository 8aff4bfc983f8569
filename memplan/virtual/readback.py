"""Operators whose result depends on a tensor's contents: `.item()`, copies to the host, and data-dependent shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from memplan.errors import CouldNotTellError
from memplan.virtual import values
from memplan.virtual.kernel import empty, in_layout
from memplan.virtual.state import is_really_meta, map_leaves, process, tensors_in

aten = torch.ops.aten
_MASK_DTYPES = (torch.bool, torch.uint8)


class Inventor:
    """Supplies values that depend on weights or data, which the virtual GPU does not have.

    A second run with `high` set shows whether the program's memory depends on them.
    """

    def __init__(self, high: bool) -> None:
        self._high = high
        self.invented: set[str] = set()
        """`flags`, `counts` or `numbers`, for booleans, integers and floats."""

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        known = values.contents(tensor)
        if known is not None:
            return known
        if tensor.dtype == torch.bool:
            kind, value = "flags", float(self._high)
        elif tensor.is_floating_point() or tensor.is_complex():
            kind, value = "numbers", 100.0 if self._high else 0.01
        else:
            kind, value = "counts", 2 if self._high else 0
        self.invented.add(kind)
        return torch.full((), value, dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def may_read_contents(operator: OpOverload) -> bool:
    tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    return operator in (aten._to_copy.default, aten.copy_.default) or any(tag in operator.tags for tag in tags)


def reads_contents(operator: OpOverload, args: Any, kwargs: Any) -> bool:
    if operator is aten._to_copy.default:
        return kwargs.get("device") is not None and kwargs["device"].type == "cpu"
    if operator is aten.copy_.default:
        return not is_really_meta(args[0])
    if operator is aten.index.Tensor:
        return any(index.dtype in _MASK_DTYPES for index in tensors_in(args[1]))
    return kwargs.get("output_size") is None


def read_back(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run an operator that needs its operands' values."""
    if torch.Tag.dynamic_output_shape not in operator.tags:
        cpu_args, cpu_kwargs = map_leaves(torch.Tensor, process.gpu.inventor.read, (args, kwargs))
        return operator(*cpu_args, **cpu_kwargs)
    if all(map(values.is_known, tensors_in([*args, *kwargs.values()]))):
        cpu_args, cpu_kwargs = map_leaves(torch.Tensor, values.contents, (args, kwargs))
        return map_leaves(torch.Tensor, lambda result: _upload(result, operator), operator(*cpu_args, **cpu_kwargs))
    if operator not in _SHAPE_BOUNDS:
        raise CouldNotTellError(f"The size of the result of {operator} depends on the data, which memplan lacks.")
    result = _SHAPE_BOUNDS[operator](*args)
    process.gpu.recorder.track(result, str(operator))
    return result


def _upload(result: torch.Tensor, operator: OpOverload) -> torch.Tensor:
    tensor = in_layout(result, torch.contiguous_format)
    process.gpu.recorder.track(tensor, str(operator))
    values.remember(tensor, result)
    return tensor


def _selected(mask: torch.Tensor) -> int:
    known = values.contents(mask)
    if known is not None:
        return int(known.count_nonzero())
    process.gpu.note("A mask depends on the data. It is taken to select everything, so the figures may be too high.")
    return mask.numel()


def _index(source: torch.Tensor, indices: list[torch.Tensor | None]) -> torch.Tensor:
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in _MASK_DTYPES:
            positions += [empty(_selected(index), dtype=torch.long)] * index.dim()
        else:
            positions.append(index)
    return aten.index.Tensor(source, positions)


def _masked_select(source: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return empty(_selected(mask.expand(torch.broadcast_shapes(source.shape, mask.shape))), dtype=source.dtype)


_SHAPE_BOUNDS: dict[OpOverload, Callable[..., torch.Tensor]] = {
    aten.nonzero.default: lambda mask: empty(_selected(mask), mask.dim(), dtype=torch.long),
    aten.index.Tensor: _index,
    aten.masked_select.default: _masked_select,
}
