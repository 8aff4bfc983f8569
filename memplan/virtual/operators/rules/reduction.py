"""Reductions and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memplan.kernels import ReductionWorkspace
from memplan.virtual.operators.kernel import Kernel, in_layout, rule

aten = torch.ops.aten
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_CHUNK_ELEMENTS = 65_536


@rule(aten.sum.dim_IntList, aten.sum.default, aten.mean.dim, aten.mean.default)
def _sum(kernel: Kernel, input: Tensor, dims: Sequence[int] | None = None, *_: Any) -> None:
    kernel.outputs()
    # Half precision is widened as it is read. Any other change of type takes a copy.
    if input.dtype != kernel.result.dtype and not (
        input.dtype in _HALF_DTYPES and kernel.result.dtype == torch.float32
    ):
        kernel.scratch(input.numel() * kernel.result.element_size())
    stage_reduction(kernel, input, dims)


@rule(aten.var.correction, aten.var_mean.correction, aten.std.correction, aten.std_mean.correction)
def _variance(kernel: Kernel, input: Tensor, dims: Sequence[int] | None = None) -> None:
    stage_reduction(kernel, input, dims, accumulator_bytes=16)


@rule(aten.max.dim, aten.min.dim, aten.argmax.default, aten.argmin.default)
def _extreme_with_position(kernel: Kernel, input: Tensor, dim: int | None = None, *_: Any) -> None:
    stage_reduction(kernel, input, None if dim is None else [dim], accumulator_bytes=16)


@rule(aten.amax.default, aten.amin.default)
def _extreme(kernel: Kernel, input: Tensor, dims: Sequence[int] = (), *_: Any) -> None:
    stage_reduction(kernel, input, dims, accumulator_bytes=input.element_size())


@rule(aten.linalg_vector_norm.default)
def _norm(kernel: Kernel, input: Tensor, order: float = 2, dims: Sequence[int] | None = None, *_: Any) -> None:
    stage_reduction(kernel, input, dims)


@rule(aten._foreach_norm.Scalar)
def _norm_of_each(kernel: Kernel, tensors: Sequence[Tensor], order: float = 2, *_: Any) -> None:
    """Any other order takes the tensors one at a time."""
    if order in (1, 2, math.inf):
        kernel.scratch(_partial_results(tensors) * max(tensors[0].element_size(), 4))


@rule(aten._foreach_max.default)
def _largest_of_each(kernel: Kernel, tensors: Sequence[Tensor]) -> None:
    kernel.scratch(_partial_results(tensors) * tensors[0].element_size())


def _partial_results(tensors: Sequence[Tensor]) -> int:
    """Return how many numbers a reduction of a list keeps: for every tensor, one for each chunk of the largest."""
    return len(tensors) * math.ceil(max(tensor.numel() for tensor in tensors) / _CHUNK_ELEMENTS)


def stage_reduction(kernel: Kernel, input: Tensor, dims: Sequence[int] | None, accumulator_bytes: int = 4) -> None:
    """The outputs come first, and then the staging buffer."""
    kernel.outputs()
    moving = [dim for dim in range(input.dim()) if input.shape[dim] > 1]
    if not dims or not moving or not input.numel():
        return
    reduced = {dim % input.dim() for dim in dims}
    innermost = min(moving, key=input.stride)
    if innermost not in reduced:
        inputs_per_output = math.prod(input.shape[dim] for dim in reduced)
        vectorizable = input.shape[innermost] if input.stride(innermost) == 1 else 1
        outputs = input.numel() // inputs_per_output
        kernel.scratch(ReductionWorkspace(outputs, inputs_per_output, accumulator_bytes, vectorizable))


@rule(aten._softmax.default, aten._log_softmax.default)
def _softmax(kernel: Kernel, input: Tensor, dim: int, half_to_float: bool) -> None:
    kernel.result = in_layout(kernel.result, torch.contiguous_format)
    kernel.outputs()
    kernel.contiguous(input)


@rule(aten._softmax_backward_data.default)
def _softmax_backward(kernel: Kernel, gradient: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> None:
    kernel.result = output.new_empty(output.shape, dtype=input_dtype)
    kernel.outputs()
    kernel.scratch(gradient.nbytes)  # gradient * output
    kernel.contiguous(gradient * output, output)


@rule(aten._log_softmax_backward_data.default)
def _log_softmax_backward(kernel: Kernel, gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> None:
    kernel.result = output.new_empty(output.shape, dtype=dtype)
    kernel.outputs()
    kernel.contiguous(gradient, output)


@rule(aten._safe_softmax.default)
def _safe_softmax(kernel: Kernel, input: Tensor, dim: int, *_: Any) -> None:
    _softmax(kernel, input, dim, False)
    kernel.scratch(input.numel(), input.numel() // max(input.shape[dim], 1))  # which entries, and rows, are masked


@rule(aten.logsumexp.default)
def _logsumexp(kernel: Kernel, input: Tensor, *_: Any) -> None:
    kernel.outputs()
    kernel.scratch(kernel.result.nbytes, input.nbytes)


@rule(aten.cumsum.default, aten.cumprod.default)
def _scan(kernel: Kernel, input: Tensor, *_: Any) -> None:
    kernel.result = in_layout(kernel.result, torch.contiguous_format)
    kernel.outputs()
    if input.dtype != kernel.result.dtype or not input.is_contiguous():
        kernel.scratch(kernel.result.nbytes)


@rule(aten.count_nonzero.dim_IntList, aten.count_nonzero.default)
def _count(kernel: Kernel, input: Tensor, *_: Any) -> None:
    kernel.scratch(input.numel(), 8 * input.numel())  # as flags, and then as whole numbers
