"""The rounding of torch's own quantisation-aware training. Torch has no meta kernels for it."""

from typing import Any

import torch
from torch import Tensor

from memplan.virtual.operators.kernel import Kernel, rule

aten = torch.ops.aten


@rule(
    aten.fake_quantize_per_tensor_affine_cachemask.default,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default,
    aten.fake_quantize_per_channel_affine_cachemask.default,
)
def _round(kernel: Kernel, input: Tensor, *_: Any) -> None:
    """The mask tells the backward pass which elements were in range."""
    kernel.result = torch.empty_like(input), torch.empty_like(input, dtype=torch.bool)


@rule(
    aten._fake_quantize_learnable_per_tensor_affine.default,
    aten._fake_quantize_learnable_per_channel_affine.default,
)
def _round_by_learned_scales(kernel: Kernel, input: Tensor, *_: Any) -> None:
    kernel.result = torch.empty_like(input)
    kernel.outputs()
    kernel.scratch(input.numel())  # the mask


@rule(
    aten._fake_quantize_learnable_per_tensor_affine_backward.default,
    aten._fake_quantize_learnable_per_channel_affine_backward.default,
)
def _learn_scales(kernel: Kernel, gradient: Tensor, input: Tensor, scale: Tensor, zero_point: Tensor, *_: Any) -> None:
    input_gradient = torch.empty_like(input)
    kernel.result = input_gradient, torch.empty_like(scale), torch.empty_like(zero_point)
    kernel.outputs(input_gradient)
    # Each element's share of the other two gradients, before they are summed.
    kernel.scratch(input.nbytes, input.nbytes)
