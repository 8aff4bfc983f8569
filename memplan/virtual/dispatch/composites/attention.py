"""`scaled_dot_product_attention` with the kernel that the target card would choose."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from memplan.findings import Caution
from memplan.kernels.attention import AttentionKernels
from memplan.virtual.gpu import process
from memplan.virtual.state import flag, found

aten = torch.ops.aten
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8
_EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14"


@dataclass
class _Call:
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None
    is_grouped: bool

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.query.shape[-1], self.value.shape[-1]

    @property
    def has_groups(self) -> bool:
        return self.query.shape[1] != self.key.shape[1]

    @property
    def is_training(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.inputs)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"query, key and value must have one dtype, not {query.dtype}, {key.dtype}, {value.dtype}")
    call = _Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    run = _choose(call)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        call.mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -torch.inf))
    return run(call)


def _choose(call: _Call) -> Callable[[_Call], Tensor]:
    run = process.gpu.attention_choice(partial(_best, call)) if _suits_fused_kernels(call) else _math
    if run is _efficient and call.has_groups and call.query.dtype == torch.float32 and _may_be_cautious():
        found(Caution.GROUPED_FP32_ATTENTION())
        return _math
    if run is _math and not torch.backends.cuda.math_sdp_enabled():
        raise RuntimeError(f"None of the enabled attention kernels runs these inputs on {process.gpu.card().name}")
    return run


def _may_be_cautious() -> bool:
    """Grouped queries in fp32 were measured only under releases that gave them the math kernel."""
    return torch.backends.cuda.math_sdp_enabled() and not process.gpu.selects_least


def _best(call: _Call, kernels: AttentionKernels) -> Callable[[_Call], Tensor]:
    switches = torch.backends.cuda
    if switches.cudnn_sdp_enabled() and _suits_cudnn(call, kernels):
        return _cudnn
    if switches.flash_sdp_enabled() and _suits_flash(call, kernels):
        return _flash
    return _efficient if switches.mem_efficient_sdp_enabled() and _suits_efficient(call, kernels) else _math


def _suits_fused_kernels(call: _Call) -> bool:
    if any(tensor.dim() != 4 or not tensor.numel() or tensor.stride(-1) != 1 for tensor in call.inputs):
        return False
    if call.mask is not None and call.mask.stride(-1) != 1:
        return False
    query, key, value = (tensor.shape for tensor in call.inputs)
    heads_match = query[1] % key[1] == 0 if call.is_grouped else query[1] == key[1]
    return query[0] == key[0] == value[0] and query[3] == key[3] and key[1:3] == value[1:3] and heads_match


def _suits_cudnn(call: _Call, kernels: AttentionKernels) -> bool:
    if call.mask is not None and (call.mask.requires_grad or call.mask.dim() not in (2, 4)):
        return False
    fits_heads = all(size <= kernels.cudnn_head_size and size % _ALIGNMENT == 0 for size in call.head_sizes)
    is_allowed = call.key.shape[2] > 1 and not torch.are_deterministic_algorithms_enabled()
    return call.query.dtype in _HALF_DTYPES and fits_heads and is_allowed


def _suits_flash(call: _Call, kernels: AttentionKernels) -> bool:
    query_size, value_size = call.head_sizes
    largest = kernels.flash_head_size
    if call.is_training and (call.dropout or query_size <= 224):
        largest = kernels.flash_training_head_size
    if call.mask is not None or (call.is_causal and call.query.shape[2] != call.key.shape[2]):
        return False
    return call.query.dtype in _HALF_DTYPES and query_size == value_size <= largest


def _suits_efficient(call: _Call, kernels: AttentionKernels) -> bool:
    if call.query.dtype not in (*_HALF_DTYPES, torch.float32):
        return False
    if call.has_groups and (kernels.is_amd or not _EFFICIENT_TAKES_GROUPS):
        return False
    alignment = kernels.efficient_alignment_bytes[call.query.dtype == torch.float32] // call.query.element_size()
    return all(size <= kernels.efficient_head_size and size % alignment == 0 for size in call.head_sizes)


def _cudnn(call: _Call) -> Tensor:
    options = call.is_training, call.dropout, call.is_causal
    return aten._scaled_dot_product_cudnn_attention(*call.inputs, call.mask, *options, scale=call.scale)[0]


def _flash(call: _Call) -> Tensor:
    head_size = call.head_sizes[0]
    padding = -head_size % _ALIGNMENT
    inputs = [pad(tensor, (0, padding)) if padding else tensor for tensor in call.inputs]
    output = aten._scaled_dot_product_flash_attention(*inputs, call.dropout, call.is_causal, scale=call.scale)[0]
    return output[..., :head_size] if padding else output


def _efficient(call: _Call) -> Tensor:
    if call.mask is not None:
        if any(stride % _ALIGNMENT for stride in call.mask.stride()[:-1]):
            length = call.mask.shape[-1]
            call.mask = pad(call.mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]
        call.mask = call.mask.expand(*call.query.shape[:3], call.key.shape[2])
    options = call.is_training or (call.mask is not None and call.mask.requires_grad), call.dropout, call.is_causal
    return aten._scaled_dot_product_efficient_attention(*call.inputs, call.mask, *options, scale=call.scale)[0]


def _math(call: _Call) -> Tensor:
    options = {"scale": call.scale, "enable_gqa": call.is_grouped}
    with flag("in_composite"):
        return aten._scaled_dot_product_attention_math(
            *call.inputs, call.mask, call.dropout, call.is_causal, **options
        )[0]
