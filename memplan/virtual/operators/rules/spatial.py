"""Pooling, padding and resampling."""

from typing import Any

import torch
from torch import Tensor

from memplan.virtual.operators.kernel import Kernel, in_layout, layout_of, rule

aten = torch.ops.aten


@rule(aten.max_pool2d_with_indices.default, aten.avg_pool2d.default)
def _pool(kernel: Kernel, input: Tensor, *_: Any) -> None:
    kernel.outputs()
    kernel.contiguous(input, layout=layout_of(input))


@rule(aten.max_pool2d_with_indices_backward.default, aten.avg_pool2d_backward.default)
def _pool_backward(kernel: Kernel, gradient: Tensor, input: Tensor, *_: Any) -> None:
    kernel.result = in_layout(input, layout_of(input))
    kernel.outputs()
    kernel.contiguous(input, gradient, layout=layout_of(input))


@rule(aten._adaptive_avg_pool2d.default)
def _adaptive_pool(kernel: Kernel, input: Tensor, *_: Any) -> None:
    kernel.contiguous(input, layout=layout_of(input))


@rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpool(kernel: Kernel, input: Tensor, indices: Tensor, *_: Any) -> None:
    kernel.contiguous(input, indices)


@rule(aten._adaptive_avg_pool2d_backward.default)
def _adaptive_pool_backward(kernel: Kernel, gradient: Tensor, input: Tensor) -> None:
    kernel.limit_elements(input)
    kernel.result = in_layout(input, layout_of(input))
    kernel.outputs()
    if layout_of(input) == torch.contiguous_format:
        kernel.contiguous(gradient, input)


@rule(
    aten.adaptive_max_pool2d.default,
    aten.max_pool3d_with_indices_backward.default,
    aten.upsample_bicubic2d_backward.default,
    aten.upsample_nearest3d_backward.default,
    aten.upsample_trilinear3d_backward.default,
)
def _on_a_dense_copy(kernel: Kernel, input: Tensor, *_: Any) -> None:
    kernel.outputs()
    kernel.contiguous(input)


@rule(aten.adaptive_max_pool2d_backward.default)
def _adaptive_max_pool_backward(kernel: Kernel, gradient: Tensor, input: Tensor, indices: Tensor) -> None:
    kernel.outputs()
    kernel.contiguous(gradient, indices, kernel.result)


@rule(aten.reflection_pad2d.default)
def _reflection_pad(kernel: Kernel, input: Tensor, *_: Any) -> None:
    kernel.limit_elements(kernel.result)
    _on_a_dense_copy(kernel, input)


@rule(aten.upsample_bilinear2d.default)
def _bilinear(kernel: Kernel, input: Tensor, size: list[int], *_: Any) -> None:
    kernel.result = in_layout(input.new_empty((*input.shape[:2], *size)), layout_of(input))
    kernel.limit_elements(kernel.result)


@rule(aten.upsample_bilinear2d_backward.default, aten.upsample_nearest2d_backward.default)
def _upsample_backward(kernel: Kernel, gradient: Tensor, size: list[int], input_shape: list[int], *_: Any) -> None:
    kernel.result = in_layout(gradient.new_empty(input_shape), layout_of(gradient))
    kernel.outputs()
    kernel.contiguous(gradient, layout=layout_of(gradient))


@rule(aten.affine_grid_generator.default)
def _affine_grid(kernel: Kernel, theta: Tensor, *_: Any) -> None:
    """A grid of homogeneous coordinates is multiplied by the matrices."""
    kernel.scratch(kernel.result.nbytes // theta.shape[1] * theta.shape[2])
    kernel.outputs()
    kernel.library("blas")


@rule(aten.im2col.default, aten.col2im.default)
def _unfold_or_fold(kernel: Kernel, input: Tensor, *_: Any) -> None:
    """The result starts out as large as the input, and is then resized, which never shrinks it."""
    outgrows_input = kernel.result.nbytes > input.nbytes
    kernel.scratch(input.nbytes if outgrows_input else 0)
    kernel.contiguous(input)
    kernel.outputs(storage_bytes=max(input.nbytes, kernel.result.nbytes))


@rule(
    aten.fractional_max_pool3d_backward.default,
    aten.multi_margin_loss_backward.default,
    aten.multilabel_margin_loss_backward.default,
)
def _gradient_with_no_meta_kernel(kernel: Kernel, gradient: Tensor, input: Tensor, *_: Any) -> None:
    kernel.result = torch.empty_like(input)
