"""Distances, and the decompositions that run in cuSOLVER."""

import math
from typing import Any

import torch
from torch import Tensor

from memplan.virtual.operators.kernel import Kernel, empty, rule
from memplan.virtual.operators.rules.reduction import stage_reduction

aten = torch.ops.aten

_EIGH_BYTES_PER_MATRIX = 384 * 2**10


@rule(aten._euclidean_dist.default)
def _euclidean_distances(kernel: Kernel, left: Tensor, right: Tensor) -> None:
    """One matrix product, of copies that have two more columns."""
    kernel.scratch(*(points.nbytes // points.shape[-1] * (points.shape[-1] + 2) for points in (left, right)))
    kernel.outputs()
    kernel.library("blas")


@rule(aten._cdist_backward.default, aten._pdist_backward.default)
def _distances_backward(kernel: Kernel, gradient: Tensor, points: Tensor, *_: Any) -> None:
    """Every coordinate of every pair is written down before they are summed."""
    sides = 2 if kernel.operator is aten._pdist_backward.default else 1
    kernel.outputs()
    kernel.scratch(sides * gradient.nbytes * points.shape[-1])
    others = gradient.shape[-1] if sides == 1 else len(points) - 1
    stage_reduction(kernel, empty(others, points.numel()), [0])


@rule(aten._linalg_svd.default, aten._linalg_eigh.default, aten.linalg_eig.default)
def _decomposition(kernel: Kernel, matrices: Tensor, *_: Any) -> None:
    """cuSOLVER's workspaces are its own choice. These are about the largest that were recorded."""
    kernel.outputs()
    kernel.scratch(4 * matrices.nbytes)
    if kernel.operator is aten._linalg_eigh.default:
        kernel.scratch(matrices.shape[:-2].numel() * _EIGH_BYTES_PER_MATRIX)


@rule(aten.linalg_pinv.atol_rtol_tensor)
def _pseudo_inverse(kernel: Kernel, matrices: Tensor, *_: Any) -> None:
    _decomposition(kernel, matrices)
    kernel.library("blas")


@rule(
    aten._linalg_det.default,
    aten._linalg_slogdet.default,
    aten._linalg_solve_ex.default,
    aten.linalg_inv_ex.default,
    aten.linalg_lu_solve.default,
    aten.linalg_qr.default,
    aten.linalg_solve_triangular.default,
)
def _solve(kernel: Kernel, matrices: Tensor, *_: Any) -> None:
    kernel.outputs()
    kernel.scratch(matrices.nbytes)
    kernel.library("blas")


@rule(aten.linalg_matrix_exp.default)
def _exponential(kernel: Kernel, matrices: Tensor) -> None:
    """A Taylor series keeps five powers, and as many sums of them."""
    kernel.outputs()
    kernel.scratch(14 * matrices.nbytes)
    kernel.library("blas")


@rule(aten.geqrf.default)
def _reflectors(kernel: Kernel, matrices: Tensor) -> None:
    kernel.result = torch.empty_like(matrices), matrices.new_empty(*matrices.shape[:-2], min(matrices.shape[-2:]))
    _solve(kernel, matrices)


@rule(aten.linalg_lstsq.default)
def _least_squares(kernel: Kernel, matrices: Tensor, targets: Tensor, *_: Any) -> None:
    """CUDA has only the driver that assumes full rank."""
    *batch, rows, columns = matrices.shape
    sides = targets.shape[-1:] if targets.dim() == matrices.dim() else ()
    real = matrices.real if matrices.is_complex() else matrices
    residuals = real.new_empty((*batch, math.prod(sides)) if rows > columns else 0)
    kernel.result = targets.new_empty(*batch, columns, *sides), residuals, empty(0, dtype=torch.long), real.new_empty(0)
    kernel.scratch(matrices.nbytes, targets.nbytes)
    _solve(kernel, matrices)
