"""Embeddings, indexing and losses that pick by label."""

import math
from typing import Any

import torch
from torch import Tensor

from memplan.virtual.operators.kernel import Kernel, empty, in_layout, rule
from memplan.virtual.state import tensors_in

aten = torch.ops.aten
_MOST_INDICES_UNSORTED = 3072
_ROWS_PER_PARTIAL_SUM = 10
_BAGS_TAKE_THE_MAXIMUM = 2


@rule(aten.embedding_dense_backward.default)
def _embedding_backward(kernel: Kernel, gradient: Tensor, indices: Tensor, rows: int, *_: Any) -> None:
    count = indices.numel()
    width = gradient.shape[-1]
    kernel.result = gradient.new_empty((rows, width))
    kernel.contiguous(indices, gradient)
    if count > _MOST_INDICES_UNSORTED:
        _sum_by_row(kernel, indices, rows, width)


@rule(aten._embedding_bag_backward.default)
def _embedding_bag_backward(kernel: Kernel, gradient: Tensor, indices: Tensor, *options: Any) -> None:
    rows, _, mode = options[4:7]
    if mode != _BAGS_TAKE_THE_MAXIMUM:
        _sum_by_row(kernel, indices, rows, gradient.shape[-1])


def _sum_by_row(kernel: Kernel, indices: Tensor, rows: int, width: int) -> None:
    kernel.scratch(indices.nbytes, indices.nbytes)
    kernel.outputs()
    partial_sums = indices.numel() // _ROWS_PER_PARTIAL_SUM + min(indices.numel(), rows)
    kernel.scratch(indices.nbytes, 4 * width * partial_sums)


@rule(aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
def _index_put(kernel: Kernel, target: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: Any) -> None:
    kernel.outputs()
    masks = [index for index in tensors_in(indices) if index.dtype == torch.bool]
    if masks and (accumulate or values.numel() > 1):  # one number is filled in with no need for positions
        has_one_for_each = values.dim() == target.dim() - masks[0].dim() + 1 and len(indices) == 1 < len(values)
        kernel.scratch(*(8 * mask.dim() * (len(values) if has_one_for_each else mask.numel()) for mask in masks))
        kernel.release(len(masks))
    if accumulate:  # positions are flattened and sorted, so that equal ones add up in order
        kernel.contiguous(target, values)
        _sort_positions(kernel, torch.broadcast_shapes(*(index.shape for index in tensors_in(indices))).numel())


@rule(aten.index_add, aten.index_add_, aten.scatter_add, aten.scatter_add_)
def _add_at(kernel: Kernel, target: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    """To be deterministic, these give up atomic additions and go the way of `index_put`."""
    kernel.outputs()
    if torch.are_deterministic_algorithms_enabled():
        kernel.scratch(source.nbytes if index.dim() == 1 else 0)
        _sort_positions(kernel, math.prod(size for size, step in zip(index.shape, index.stride(), strict=True) if step))


@rule(aten.scatter_reduce, aten.scatter_reduce_, aten.index_reduce, aten.index_reduce_)
def _reduce_at(kernel: Kernel, target: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str) -> None:
    kernel.outputs()
    if reduction == "mean":  # it adds up ones to count how many values each place got, and masks the empty places
        kernel.scratch(target.nbytes, source.nbytes, target.numel())


def _sort_positions(kernel: Kernel, count: int) -> None:
    kernel.scratch(*[8 * count] * 4, 16 * count)


@rule(aten.masked_scatter.default, aten.masked_scatter_.default)
def _masked_scatter(kernel: Kernel, target: Tensor, mask: Tensor, source: Tensor) -> None:
    kernel.outputs()
    kernel.scratch(8 * target.numel(), target.numel())  # a running count of the mask, and the mask at full size


@rule(aten.masked_scatter_backward.default)
def _masked_scatter_backward(kernel: Kernel, gradient: Tensor, mask: Tensor, source_shape: list[int]) -> None:
    kernel.scratch(8 * gradient.dim() * min(gradient.numel(), math.prod(source_shape)))


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _label_loss(kernel: Kernel, input: Tensor, target: Tensor, *_: Any) -> None:
    kernel.outputs()
    kernel.contiguous(input, target)


@rule(aten._ctc_loss.default)
def _ctc_loss(kernel: Kernel, log_chances: Tensor, targets: Tensor, lengths: Any, target_lengths: Any, *_: Any) -> None:
    steps, batch = log_chances.shape[:2]
    kernel.result = empty(batch), empty(batch, steps, 2 * max(target_lengths) + 1)


@rule(aten._ctc_loss_backward.default)
def _ctc_loss_backward(kernel: Kernel, gradient: Tensor, log_chances: Tensor, *options: Any) -> None:
    kernel.result = in_layout(log_chances, torch.contiguous_format)
    kernel.scratch(options[4].nbytes)
    kernel.outputs()
    kernel.scratch(max(log_chances.nbytes, options[4].nbytes))


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _label_loss_backward(kernel: Kernel, gradient: Tensor, input: Tensor, target: Tensor, *_: Any) -> None:
    kernel.result = in_layout(input, torch.contiguous_format)
    if input.dim() == 4:
        kernel.limit_elements(input)
    kernel.outputs()
    kernel.contiguous(target)
