"""Composite operators that choose their kernel by the device. On meta tensors they would choose the CPU's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from memplan.virtual.dispatch.composites import attention, encoder, recurrent
from memplan.virtual.log.recorder import is_virtual
from memplan.virtual.operators.kernel import layout_of
from memplan.virtual.operators.schema import decompose
from memplan.virtual.state import flag, thread
from memplan.virtual.values import values

aten = torch.ops.aten

CUDA_COMPOSITES: dict[OpOverload, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: attention.scaled_dot_product_attention,
    aten._native_multi_head_attention.default: encoder.multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: encoder.encoder_layer,
    **recurrent.LAYERS,
}
_libraries: list[torch.library.Library] = []


def install() -> None:
    library = torch.library.Library("aten", "IMPL")
    for overload in CUDA_COMPOSITES:
        library.impl(overload, partial(run_composite, overload), "AutogradMeta")
    _libraries.append(library)


def run_composite(overload: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if overload in CUDA_COMPOSITES and is_virtual(args[0]):
        result = CUDA_COMPOSITES[overload](*args, **kwargs)
        if result is not NotImplemented:
            return result
    return decompose(overload, *args, **kwargs)


def _composite(overload: OpOverload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register what CUDA does instead. The function returns NotImplemented where CUDA does nothing special."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        CUDA_COMPOSITES[overload] = function
        return function

    return register


@_composite(aten.dropout.default)
def _dropout(input: Tensor, probability: float, train: bool) -> Any:
    """The fused kernel keeps a mask of one byte an element, not a floating-point one."""
    if train and 0 < probability < 1 and input.numel():
        return aten.native_dropout(input, probability, train)[0]
    return NotImplemented


@_composite(aten.linear.default)
def _linear(*args: Any) -> Tensor:
    with flag("in_composite"):
        return decompose(aten.linear.default, *args)


@_composite(aten.softmax.int)
def _softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    return aten._softmax(input, dim, True) if _widens_half(input, dtype) else NotImplemented


@_composite(aten.log_softmax.int)
def _log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    return aten._log_softmax(input, dim, True) if _widens_half(input, dtype) else NotImplemented


def _widens_half(input: Tensor, dtype: torch.dtype | None) -> bool:
    """The kernel reads fp16 and writes fp32 with no copy between. It cannot do that for bf16."""
    return input.dtype == torch.float16 and dtype == torch.float32


@_composite(aten._batch_norm_impl_index.default)
def _batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
    cudnn_enabled: bool,
) -> Any:
    if weight is None or bias is None or input.dim() < 3 or weight.numel() != input.shape[1]:
        return NotImplemented
    if not cudnn_enabled or input.dtype == torch.bfloat16 or weight.dtype != torch.float32:
        return NotImplemented
    dense = input.contiguous(memory_format=layout_of(input))
    return *aten.cudnn_batch_norm(dense, weight, bias, mean, variance, training, momentum, epsilon), 1


class _FusedRmsNorm(torch.autograd.Function):
    """Keeps its input and one number a row, where the composite would keep several fp32 copies."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, rank: int, weight: Tensor | None) -> Tensor:
        ctx.rank = rank
        dense = input.contiguous()
        output = torch.empty_like(dense)
        ctx.save_for_backward(input, weight, dense.new_empty(input.shape[:-rank], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None]:
        input, weight, _ = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a gradient penalty, whose second pass goes through these gradients
            return _differentiable_rms_gradients(gradient, input, weight, ctx.rank)
        dense = gradient.contiguous(), input.contiguous()
        return torch.empty_like(dense[1]), None, torch.empty_like(weight) if ctx.needs_input_grad[2] else None


def _differentiable_rms_gradients(
    gradient: Tensor, input: Tensor, weight: Tensor | None, rank: int
) -> tuple[Tensor, None, Tensor | None]:
    """CUDA then works them out with plain operators in fp32, each of which keeps its operands."""
    normalized_dims = tuple(range(-rank, 0))
    wide = input.float()
    scale = wide.square().mean(normalized_dims, keepdim=True).rsqrt()
    normalized = wide * scale
    weighted = gradient if weight is None else gradient * weight
    along_input = (weighted * normalized).mean(normalized_dims, keepdim=True)
    input_gradient = (scale * (weighted - normalized * along_input)).to(input.dtype)
    if weight is None or not weight.requires_grad:
        return input_gradient, None, None
    return input_gradient, None, (gradient * normalized).sum_to_size(weight.shape).to(weight.dtype)


@_composite(aten.rms_norm.default)
def _rms_norm(input: Tensor, shape: list[int], weight: Tensor | None = None, epsilon: float | None = None) -> Any:
    has_kernel = list(input.shape[-len(shape) :]) == list(shape) and (weight is None or weight.dtype == input.dtype)
    if thread.is_compiling or not has_kernel:
        with flag("in_composite"):
            return decompose(aten.rms_norm.default, input, shape, weight, epsilon)
    return _FusedRmsNorm.apply(input, len(shape), weight)


@_composite(aten.lstm_cell.default)
def _lstm_cell(input: Tensor, states: list[Tensor], of_input: Tensor, of_hidden: Tensor, *biases: Tensor | None) -> Any:
    if thread.is_compiling:
        return NotImplemented
    return aten._thnn_fused_lstm_cell(input @ of_input.T, states[0] @ of_hidden.T, states[1], *biases)[:2]


@_composite(aten.gru_cell.default)
def _gru_cell(input: Tensor, hidden: Tensor, of_input: Tensor, of_hidden: Tensor, *biases: Tensor | None) -> Any:
    if thread.is_compiling:
        return NotImplemented
    return aten._thnn_fused_gru_cell(input @ of_input.T, hidden @ of_hidden.T, hidden, *biases)[0]


@_composite(aten.mish_backward.default)
def _mish_backward(gradient: Tensor, input: Tensor) -> Any:
    """CUDA has one element-wise kernel for it."""
    return NotImplemented if thread.is_compiling else gradient * input


@_composite(aten.isfinite.default)
def _is_finite(input: Tensor) -> Tensor:
    """Data is taken to be finite."""
    result = decompose(aten.isfinite.default, input)
    if not values.is_known(input):
        with flag("in_kernel"):
            values.fill(result, True)
    return result


@_composite(aten.ctc_loss.Tensor)
def _ctc_loss(log_chances: Tensor, targets: Tensor, lengths: Tensor, target_lengths: Tensor, *options: Any) -> Tensor:
    """Lengths that are not known are taken to be the longest possible."""

    def on_host(given: Tensor, longest: int) -> list[int]:
        return given.flatten().tolist() if values.is_known(given) else [longest] * given.numel()

    steps = len(log_chances)
    longest_target = min(steps, targets.shape[-1])
    return aten.ctc_loss(
        log_chances, targets, on_host(lengths, steps), on_host(target_lengths, longest_target), *options
    )


@_composite(aten.one_hot.default)
def _one_hot(indices: Tensor, classes: int = -1) -> Tensor:
    classes = int(indices.max()) + 1 if classes == -1 else classes
    return indices.new_zeros((*indices.shape, classes)).scatter_(-1, indices.unsqueeze(-1), 1)
