"""Embeddings, indexing and losses that pick by label."""

from typing import Any

import torch
from torch import Tensor

from memplan.virtual.kernel import Kernel, empty, in_layout, rule
from memplan.virtual.state import tensors_in

aten = torch.ops.aten
_MOST_INDICES_UNSORTED = 3072
_ROWS_PER_PARTIAL_SUM = 10


@rule(aten.embedding_dense_backward.default)
def _embedding_backward(kernel: Kernel, gradient: Tensor, indices: Tensor, rows: int, *_: Any) -> None:
    count, width = indices.numel(), gradient.shape[-1]
    kernel.result = gradient.new_empty((rows, width))
    kernel.contiguous(indices, gradient)
    if count > _MOST_INDICES_UNSORTED:
        kernel.scratch(indices.nbytes, indices.nbytes)
        kernel.outputs()
        partial_sums = count // _ROWS_PER_PARTIAL_SUM + min(count, rows)
        kernel.scratch(indices.nbytes, 4 * width * partial_sums)


@rule(aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
def _index_put(kernel: Kernel, target: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: Any) -> None:
    kernel.outputs()
    if accumulate:  # positions are flattened and sorted, so that equal ones add up in order
        kernel.contiguous(target, values)
        positions = torch.broadcast_shapes(*(index.shape for index in tensors_in(indices))).numel()
        kernel.scratch(*[8 * positions] * 4, 16 * positions)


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
    kernel.scratch(log_chances.nbytes)


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _label_loss_backward(kernel: Kernel, gradient: Tensor, input: Tensor, target: Tensor, *_: Any) -> None:
    kernel.result = in_layout(input, torch.contiguous_format)
    if input.dim() == 4:
        kernel.limit_elements(input)
    kernel.outputs()
    kernel.contiguous(target)
