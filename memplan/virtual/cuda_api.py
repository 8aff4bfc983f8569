"""`torch.cuda` and `torch.accelerator` for a machine whose one GPU is the virtual one."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from memplan.virtual.state import CUDA, process


class _Stream:
    """Work on the virtual GPU is done the moment it is asked for, so there is never anything to wait for."""

    device = CUDA

    def synchronize(self) -> None:
        return None

    def is_capturing(self) -> bool:
        return False


class _DeviceContext(nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _properties(device: Any = None) -> SimpleNamespace:
    card = process.gpu.card()
    major, minor = card.architecture.capability
    return SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        total_memory=card.capacity_bytes,
        gcnArchName=card.architecture.name,
    )


def install() -> None:
    stream = _Stream()
    both = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_stream": lambda device=None: stream,
        "synchronize": _nothing,
        "empty_cache": _nothing,
    }
    cuda = {
        "_lazy_init": _nothing,
        "_initialized": True,
        "init": _nothing,
        "current_device": lambda: 0,
        "set_device": _nothing,
        "device": _DeviceContext,
        "default_stream": lambda device=None: stream,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or process.gpu.supports("bf16"),
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: process.gpu.card().name,
        "get_device_capability": lambda device=None: process.gpu.card().architecture.capability,
        "manual_seed": _nothing,
        "manual_seed_all": _nothing,
        "get_rng_state": lambda device="cuda": torch.zeros(16, dtype=torch.uint8, device="cpu"),
        "set_rng_state": _nothing,
    }
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": lambda: 0,
        "set_device_index": _nothing,
        "device_index": _DeviceContext,
    }
    vars(torch.cuda).update(both | cuda)
    vars(torch.accelerator).update(both | accelerator)
    # Packing a recurrent layer's weights into one buffer needs cuDNN, and leaves their total size as it is.
    torch.nn.RNNBase.flatten_parameters = _nothing  # type: ignore[method-assign]
