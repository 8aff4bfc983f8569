"""torch's switches that change what a piece of code allocates."""

from collections.abc import Hashable

import torch

from memplan.virtual.gpu import process
from memplan.virtual.operators.schema import settings
from memplan.virtual.shims import autocast


def modes() -> Hashable:
    casts = torch.is_autocast_enabled("cuda") and (torch.get_autocast_dtype("cuda"), len(autocast.cached_casts()))
    switches = torch.backends.cuda
    attention = switches.flash_sdp_enabled(), switches.mem_efficient_sdp_enabled(), switches.cudnn_sdp_enabled()
    gradients = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    gpu = process.gpu
    return gradients, casts, attention, settings(), gpu.recorder.placement, gpu.current_device
