"""Operators whose result's size depends on the data. Where that is not known, each takes the most that it can."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from memplan.findings import Caution, Obstacle
from memplan.records.attempt import Values
from memplan.virtual.gpu import process
from memplan.virtual.log.partitions import Partition, Share
from memplan.virtual.log.recorder import ANY_NUMBER, allocation_of
from memplan.virtual.operators.kernel import empty, round_up
from memplan.virtual.operators.rules.sorting import sorting_bytes
from memplan.virtual.state import found, give_up, is_really_meta, map_leaves, tensors_in
from memplan.virtual.values import plausible, positions, values

aten = torch.ops.aten
MASK_DTYPES = (torch.bool, torch.uint8)
_SELECT_BY_A_MASK = {aten.index.Tensor: 1, aten.masked_select.default: 1, aten.nonzero.default: 0}
"""With the first argument that can be one."""


def largest_result(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    if operator.name() not in _LARGEST:
        give_up(Obstacle.SIZE_FROM_DATA(operator=str(operator)))
    result = _LARGEST[operator.name()](*args, **kwargs)
    for tensor in filter(is_really_meta, tensors_in([result])):
        process.gpu.recorder.track(tensor, str(operator))
    positions.follow(operator, args, kwargs, result, [])
    if process.gpu.values is not Values.PLAIN:
        plausible.follow_selection(operator, args, kwargs, result)
    return result


def as_on_gpu(operator: OpOverload, args: Any) -> Any:
    """Return the arguments of a call on the host. An invented mask selects the same rows there as on the GPU."""
    if not process.gpu.downloads or operator not in _SELECT_BY_A_MASK:
        return args
    masks_from = _SELECT_BY_A_MASK[operator]
    return *args[:masks_from], *map_leaves(Tensor, _marking_its_bound, args[masks_from:])


def _marking_its_bound(mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool or mask.untyped_storage() not in process.gpu.downloads:
        return mask
    return (torch.arange(mask.numel(), device="cpu") < _at_most(mask.numel())).view(mask.shape)


def scratch_bytes(operator: OpOverload, args: Any) -> int:
    """To select by a mask, a kernel first lists the coordinates of all that it marks. To find repeats, it sorts."""
    if "unique" in operator.name():
        return sorting_bytes(args[0])
    if operator is aten.masked_select.default:
        masks = [args[1].expand(torch.broadcast_shapes(args[0].shape, args[1].shape))]
    else:
        masks = [i for i in tensors_in(args[1]) if i.dtype in MASK_DTYPES] if operator is aten.index.Tensor else []
    return sum(8 * mask.dim() * _selected(mask) for mask in masks)


def has_bound(operator: OpOverload) -> bool:
    return operator.name() in _LARGEST


def follow_marks(operator: OpOverload, args: Any, result: Any, written: list[Tensor]) -> None:
    """Samplers mark a few chosen places in a tensor of zeros, and then select by it."""
    if operator is aten.eq.Scalar and process.gpu.may_share_rows():
        _note_share(args[0], args[1], result)
    elif operator in _COUNTS_OF_MARKS and (allocation := allocation_of(result)):
        allocation.most_marks = _COUNTS_OF_MARKS[operator](*args)
    else:
        forget_marks(written)


def forget_marks(written: list[Tensor]) -> None:
    for allocation in filter(None, map(allocation_of, written)):
        allocation.most_marks = ANY_NUMBER
        allocation.shares = None


def _note_share(choices: Tensor, value: object, mask: Tensor) -> None:
    source = allocation_of(choices)
    made = allocation_of(mask)
    if source and made and not choices.is_floating_point() and choices.dtype is not torch.bool:
        source.shares = source.shares or {}
        geometry = choices.storage_offset(), choices.shape, choices.stride()
        made.shares = Share(source.shares.setdefault(geometry, Partition(choices.numel())), value)


def _marks(tensor: Tensor) -> int:
    """The most elements that are not zero."""
    allocation = allocation_of(tensor)
    return min(allocation.most_marks if allocation and 0 not in tensor.stride() else ANY_NUMBER, tensor.numel())


def _marks_after_writing(target: Tensor, indices: list[Tensor | None], *_: Any) -> int:
    is_simple = target.dim() == len(indices) == 1 and indices[0] is not None and indices[0].dtype not in MASK_DTYPES
    covers_storage = target.nbytes == target.untyped_storage().nbytes()
    return _marks(target) + tensors_in(indices)[0].numel() if is_simple and covers_storage else ANY_NUMBER


def _marks_of_either(first: Tensor, second: Tensor) -> int:
    return _marks(first) + _marks(second) if first.shape == second.shape else ANY_NUMBER


_COUNTS_OF_MARKS: dict[OpOverload, Callable[..., int]] = {
    aten.zeros.default: lambda *_: 0,
    aten.zeros_like.default: lambda *_: 0,
    aten.index_put_.default: _marks_after_writing,
    aten.bitwise_or.Tensor: _marks_of_either,
    aten.cat.default: lambda *args: sum(map(_marks, args[0])),
}


def _selected(mask: Tensor) -> int:
    known = values.contents(mask)
    if known is not None and not process.gpu.varying_selections.is_bounded_here():
        return int(known.count_nonzero())
    share = getattr(allocation_of(mask), "shares", None)
    if isinstance(share, Share) and mask.numel() == share.partition.rows:
        return _at_most(min(_marks(mask), process.gpu.partitions.most_selected(share)))
    return _at_most(_marks(mask))


def distinct_columns(indices: Tensor, most: int) -> int:
    with values.unobserved():
        known = values.contents(indices)
        if known is not None:
            return len(known[0].unique() if len(known) == 1 else known.unique(dim=1)[0])
    return _at_most(min(indices.shape[1], most))


def _at_most(count: int) -> int:
    found(Caution.SELECTION())
    return min(count, 1) if process.gpu.selects_least else count


def _index(source: Tensor, indices: list[Tensor | None]) -> Tensor:
    coordinates: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in MASK_DTYPES:
            coordinates += [empty(_selected(index), dtype=torch.long)] * index.dim()
        else:
            coordinates.append(index)
    return aten.index.Tensor(source, coordinates)


def _masked_select(source: Tensor, mask: Tensor) -> Tensor:
    return empty(_selected(mask.expand(torch.broadcast_shapes(source.shape, mask.shape))), dtype=source.dtype)


def _unique(source: Tensor, dim: int | None = None, *, is_consecutive: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    count = _at_most(source.numel() if dim is None else source.shape[dim])
    if dim is None and not is_consecutive:
        count = min(count, _most_classes(source))
    kept = source.new_empty(count if dim is None else source.shape)
    return kept, empty(*(source.shape if dim is None else [count]), dtype=torch.long), empty(count, dtype=torch.long)


def _most_classes(labels: Tensor) -> int:
    """Known labels are numbered from 0, but for marks such as -100."""
    if possible := positions.positions_in(labels):
        return len(possible)
    known = None if labels.is_floating_point() or not labels.numel() else values.contents(labels)
    if known is None:
        return labels.numel()
    return process.gpu.varying_selections.most_classes(max(0, int(known.max()) + 1) + len(known[known < 0].unique()))


def _bincount(source: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if possible := positions.positions_in(source):
        minlength = max(minlength, possible.stop)
    elif values.is_known(source):
        minlength = max(minlength, _most_classes(source))
    if not minlength:
        give_up(Obstacle.BINCOUNT_WITHOUT_LENGTH())
    return empty(minlength, dtype=torch.long if weights is None else weights.dtype)


def _suppress_boxes(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The kernel compares every pair, and keeps one bit for each."""
    process.gpu.recorder.briefly(len(boxes) * (round_up(len(boxes), 64) // 8 + 32), "torchvision.nms")
    return empty(_at_most(len(boxes)), dtype=torch.long)


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """The lengths are on the host, so this one is exact."""
    if not padded.transpose(0, int(batch_first)).is_contiguous():
        process.gpu.recorder.briefly(padded.nbytes, "aten._pack_padded_sequence")
    batch_sizes = (torch.arange(int(lengths.max()), device="cpu")[:, None] < lengths).sum(1)
    return padded.new_empty((int(lengths.sum()), *padded.shape[2:])), batch_sizes


_LARGEST: dict[str, Callable[..., Any]] = {
    "aten::nonzero": lambda mask: empty(_selected(mask), mask.dim(), dtype=torch.long),
    "aten::index.Tensor": _index,
    "aten::masked_select": _masked_select,
    "aten::_unique2": lambda source, *_, **__: _unique(source),
    "aten::unique_dim": lambda source, dim, *_, **__: _unique(source, dim),
    "aten::unique_consecutive": lambda source, inverse=False, counts=False, dim=None: _unique(
        source, dim, is_consecutive=True
    ),
    "aten::_pack_padded_sequence": _pack,
    "aten::bincount": _bincount,
    "torchvision::nms": _suppress_boxes,
}
