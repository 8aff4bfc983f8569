"""Element-wise kernels, copies and optimizer updates."""

from typing import Any

import torch
from torch import Tensor

from memplan.virtual.operators.kernel import Kernel, empty, rule

aten = torch.ops.aten


@rule(aten.native_dropout.default)
def _dropout(kernel: Kernel, input: Tensor, *_: Any) -> None:
    output, mask = kernel.result = torch.empty_like(input), torch.empty_like(input, dtype=torch.bool)
    kernel.outputs(mask, output)


@rule(aten.masked_fill.Tensor, aten.index_fill.int_Tensor, aten.index_fill_.int_Tensor, aten.copysign.Tensor)
def _with_a_number_from_the_host(kernel: Kernel, *arguments: Any) -> None:
    """On CUDA the last operand may be a single number on the host, which these meta kernels refuse."""
    *others, last = arguments
    if isinstance(last, Tensor) and last.dim() == 0:
        kernel.result = kernel.operator(*others, empty(dtype=last.dtype))


@rule(aten.roll.default)
def _roll(kernel: Kernel, input: Tensor, shifts: list[int], *_: Any) -> None:
    """One dimension at a time, each through a new tensor."""
    kernel.result = input.new_empty(input.shape)
    if len(shifts) > 1:
        kernel.scratch(input.nbytes)
        kernel.release(kernel.contiguous(input))
    else:
        kernel.contiguous(input)


@rule(aten._to_copy.default)
def _upload(kernel: Kernel, source: Tensor) -> None:
    kernel.outputs()
    _copy(kernel, kernel.result, source, kernel.kwargs.get("non_blocking", False))


@rule(aten.copy_.default)
def _copy(kernel: Kernel, target: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    """From the host, only bytes that lie alike on both sides can go straight to their place.

    The host changes the type first, unless it must not wait.
    """
    changes_type = non_blocking and source.dtype != target.dtype
    changes_layout = target.stride() != source.stride() and not target.is_contiguous()
    if not source.is_meta and (changes_type or changes_layout):
        kernel.scratch(target.numel() * (source if non_blocking else target).element_size())


@rule(aten.mse_loss.default, aten.smooth_l1_loss.default, aten.huber_loss.default, aten.binary_cross_entropy.default)
def _pointwise_loss(kernel: Kernel, input: Tensor, *_: Any) -> None:
    """Even when reduced to one number, the result keeps the storage of the unreduced loss."""
    is_reduced = not kernel.result.dim()
    kernel.outputs(storage_bytes=input.nbytes)
    kernel.scratch(input.nbytes if is_reduced else 0)


@rule(aten.soft_margin_loss.default)
def _soft_margin_loss(kernel: Kernel, input: Tensor, *_: Any) -> None:
    kernel.outputs(storage_bytes=input.nbytes)  # it is reduced in place


@rule(aten.log_sigmoid_forward.default)
def _log_sigmoid(kernel: Kernel, input: Tensor) -> None:
    """Only the CPU's kernel keeps a buffer for backward."""
    kernel.result = torch.empty_like(input), input.new_empty(0)


@rule(aten.log_sigmoid_backward.default)
def _log_sigmoid_backward(kernel: Kernel, gradient: Tensor, input: Tensor, *_: Any) -> None:
    kernel.result = torch.empty_like(input)


@rule(aten.isinf.default)
def _is_infinite(kernel: Kernel, input: Tensor) -> None:
    kernel.scratch(input.nbytes if input.is_floating_point() else 0)  # its absolute value


@rule(aten.ldexp.Tensor)
def _scale_by_powers_of_two(kernel: Kernel, input: Tensor, exponents: Tensor) -> None:
    kernel.scratch(exponents.numel() * kernel.result.element_size())


@rule(aten.dist.default)
def _distance(kernel: Kernel, first: Tensor, second: Tensor, *_: Any) -> None:
    kernel.scratch((first - second).nbytes)


@rule(aten.soft_margin_loss_backward.default)
def _soft_margin_backward(kernel: Kernel, gradient: Tensor, input: Tensor, *_: Any) -> None:
    kernel.scratch(*[input.nbytes] * 3)


@rule(aten.binary_cross_entropy_with_logits.default)
def _logit_loss(kernel: Kernel, input: Tensor, *_: Any) -> None:
    kernel.scratch(input.nbytes, input.nbytes)


@rule(
    aten._amp_foreach_non_finite_check_and_unscale_.default,
    aten._fused_adagrad_,
    aten._fused_adam_,
    aten._fused_adamw_,
    aten._fused_sgd_,
    *(getattr(aten, name) for name in dir(torch) if name.startswith("_foreach_") and name.endswith("_")),
)
def _update_in_place(kernel: Kernel, *_: Any) -> None:
    """Nothing is allocated, so skip the meta kernel, which is slow for long lists."""
    kernel.result = None


@rule(aten._amp_update_scale_.default)
def _update_scale(kernel: Kernel, scale: Tensor, *_: Any) -> None:
    kernel.result = scale
