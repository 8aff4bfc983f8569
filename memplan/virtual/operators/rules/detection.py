"""torchvision's operators for detection."""

from typing import Any

import torch
from torch import Tensor

from memplan.patching import when_imported
from memplan.virtual.operators.kernel import Kernel, rule


def _pool_regions(kernel: Kernel, input: Tensor, regions: Tensor, *_: Any) -> None:
    kernel.outputs()
    kernel.contiguous(input, regions)


def _pool_regions_backward(kernel: Kernel, *_: Any) -> None:
    kernel.outputs()


def _install(ops: Any) -> None:
    for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"):
        rule(getattr(torch.ops.torchvision, name))(_pool_regions)
        rule(getattr(torch.ops.torchvision, f"_{name}_backward"))(_pool_regions_backward)


when_imported("torchvision.ops", _install)
