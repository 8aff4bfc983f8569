"""Draws from distributions, and their gradients. Torch has no meta kernels for these."""

from typing import Any

import torch
from torch import Tensor

from memplan.virtual.operators.kernel import Kernel, empty, rule

aten = torch.ops.aten


@rule(aten.binomial.default, aten._standard_gamma_grad.default, aten._dirichlet_grad.default)
def _one_for_each_element(kernel: Kernel, first: Tensor, *_: Any) -> None:
    kernel.result = empty(*first.shape, dtype=first.dtype)


@rule(aten._sample_dirichlet.default)
def _dirichlet(kernel: Kernel, concentration: Tensor, *_: Any) -> None:
    """Draws from gamma distributions, divided in place by the sum of each row."""
    kernel.result = empty(*concentration.shape, dtype=concentration.dtype)
    kernel.outputs()
    kernel.scratch(concentration.shape[:-1].numel() * concentration.element_size())
