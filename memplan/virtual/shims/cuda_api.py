"""`torch.cuda` and `torch.accelerator` for a machine whose GPUs are virtual."""

import linecache
import re
import sys
import traceback
from collections import defaultdict
from functools import cache
from typing import Any

import torch

from memplan.patching import replace, replace_if_there, supply, wrap
from memplan.records.work import WAIT
from memplan.virtual.gpu import index_of, process
from memplan.virtual.shims import memory_statistics, streams
from memplan.virtual.state import CUDA
from memplan.virtual.user_code import is_user_file

_HostGenerator = torch.Generator
# As in T4G, H100, V100S and 4090, but not in a version such as v2, or in A2C.
_CARD_NUMBER = r"\b([abhlpt]\dg?|([abhlpt]|g[bh]|mi)\d{2,4}[a-z]?|v\d{3}[a-z]?|[1-5]0[5-9]0)\b"
_CARD_IN_QUOTES = re.compile(rf"""(?i)['"][^'"\n]{{0,80}}({_CARD_NUMBER}|[rg]tx|tesla|geforce|radeon|nvidia|amd)""")
_ADDRESS = re.compile(r"""https?://[^\s'"]+""")
_LEGACY_TYPES = ("Float", "Double", "Half", "BFloat16", "Byte", "Char", "Short", "Int", "Long", "Bool")


class _DeviceContext:
    def __init__(self, device: Any) -> None:
        self._device = device.get_device() if isinstance(device, torch.Tensor) else device

    def __enter__(self) -> None:
        self._before = process.gpu.current_device
        _set_device(self._device)

    def __exit__(self, *exception: object) -> None:
        _set_device(self._before)


def _set_device(device: Any) -> None:
    process.gpu.current_device = index_of(device)


def _current_device() -> int:
    return process.gpu.current_device


class _Properties:
    """Looked up one by one, because a trace holds for more cards the less the program has asked."""

    # These do not bear on memory, and are an H100's.
    multi_processor_count = 132
    warp_size = 32
    max_threads_per_multi_processor = 2048
    max_threads_per_block = 1024
    regs_per_multiprocessor = 65536
    shared_memory_per_block = 48 * 2**10
    shared_memory_per_block_optin = 227 * 2**10
    shared_memory_per_multiprocessor = 228 * 2**10
    clock_rate = 1_980_000
    memory_bus_width = 5120
    pci_bus_id = pci_device_id = pci_domain_id = 0
    L2_cache_size = 50 * 2**20
    is_integrated = is_multi_gpu_board = 0
    uuid = "00000000-0000-0000-0000-000000000000"

    name = property(lambda self: _name())
    major = property(lambda self: _capability()[0])
    minor = property(lambda self: _capability()[1])
    gcnArchName = property(lambda self: process.gpu.architecture().name)
    total_memory = property(lambda self: process.gpu.card().capacity_bytes)

    @property
    def memory_clock_rate(self) -> int:
        """In kHz. With the width of the bus and two transfers a cycle, it gives the card's own bandwidth."""
        bytes_per_cycle = 2 * self.memory_bus_width / 8
        return round(process.gpu.bandwidth_gb_s() * 1e6 / bytes_per_cycle)

    def __repr__(self) -> str:
        return f"_CudaDeviceProperties(name={self.name!r}, major={self.major}, minor={self.minor})"


class _AnyGenerator(type(_HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _HostGenerator)

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return _GpuGenerator() if torch.device(device).type == "cuda" else _HostGenerator(device)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`, which would ask the driver for a CUDA one."""


class _GpuGenerator(_HostGenerator):
    device = CUDA


class _LegacyType(type):
    """`torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.Tensor:
        return getattr(torch, cls.__name__)(*args).cuda()

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.is_cuda and instance.dtype == cls.dtype


def _name(device: Any = None) -> str:
    """Libraries only print it, but a script may choose its batch by it."""
    caller = sys._getframe(1)
    while caller.f_back and caller.f_code.co_filename == __file__:
        caller = caller.f_back
    if is_user_file(caller.f_code.co_filename):
        files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(caller)}
        process.gpu.tell_name(may_choose=any(map(_names_a_card, filter(is_user_file, files))))
    return process.gpu.card(matters=False).name


@cache
def _names_a_card(file: str) -> bool:
    source = "".join(linecache.getlines(file))
    return not source or bool(_CARD_IN_QUOTES.search(_ADDRESS.sub("", source)))  # unread, it may


def _capability(device: Any = None) -> tuple[int, int]:
    return process.gpu.architecture().capability


def _set_default_tensor_type(original: Any, kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    original(name.replace(".cuda.", "."))
    torch.set_default_device(CUDA if ".cuda." in name else None)
    _LegacyConstructor.is_on_gpu = ".cuda." in name
    replace(torch.Tensor, __new__=staticmethod(_LegacyConstructor.new))


class _LegacyConstructor:
    """`torch.Tensor(...)` goes by the default type, and not by the default device."""

    is_on_gpu = False

    @classmethod
    def new(cls, kind: type[torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        tensor: torch.Tensor = torch._C.TensorBase.__new__(kind, *args, **kwargs)
        return tensor.cuda() if cls.is_on_gpu and kind is torch.Tensor and "device" not in kwargs else tensor


def _profile_the_host(init: Any, profile: Any, *args: Any, **kwargs: Any) -> None:
    """To time the GPU it would ask the driver for an event at every operator."""
    kwargs.pop("use_cuda", None)
    init(profile, *args, **kwargs | {"use_device": None, "use_cpu": True})


def _wait(*args: Any, **kwargs: Any) -> None:
    process.gpu.log_work(WAIT)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _zero(*args: Any, **kwargs: Any) -> int:
    return 0


@cache  # transformers and dynamo unwrap the cached functions that this stands in for
def _no() -> bool:
    return False


def _random_state(device: Any = None) -> torch.Tensor:
    return torch.zeros(16, dtype=torch.uint8, device="cpu")


def install() -> None:
    random = dict.fromkeys(("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state"), _nothing) | {
        "initial_seed": _zero,
        "get_rng_state": _random_state,
        "get_rng_state_all": lambda: [_random_state()],
    }
    both = {"is_available": lambda: True, "device_count": lambda: process.gpu.device_count, "synchronize": _wait}
    cuda = {
        **dict.fromkeys(("_lazy_init", "init", "ipc_collect", "set_sync_debug_mode", "_sleep"), _nothing),
        **dict.fromkeys(("utilization", "memory_usage", "temperature", "power_draw"), _zero),
        "_initialized": True,
        "set_device": _set_device,
        "current_device": _current_device,
        "device": _DeviceContext,
        "device_of": _DeviceContext,
        "can_device_access_peer": lambda device, peer_device: True,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or process.gpu.supports("bf16"),
        "get_device_properties": lambda device=None: _Properties(),
        "get_device_name": _name,
        "get_device_capability": _capability,
        "default_generators": defaultdict(_GpuGenerator),
    }
    for name in (f"{kind}Tensor" for kind in _LEGACY_TYPES):
        cuda[name] = _LegacyType(name, (), {"__module__": "torch.cuda", "dtype": getattr(torch, name).dtype})
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": _current_device,
        "set_device_index": _set_device,
        "device_index": _DeviceContext,
    }
    replace(torch.cuda, **both, **cuda, **random)
    replace_if_there(torch.cuda, is_tf32_supported=lambda: _capability() >= (8, 0))
    replace(torch.cuda.random, **random)
    replace(torch.cuda.nvtx, **dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), _zero))
    replace(torch.cuda.profiler, start=_nothing, stop=_nothing)
    wrap(torch.autograd.profiler.profile, "__init__", _profile_the_host)
    replace_if_there(torch.accelerator, **both, **accelerator)
    replace(torch, Generator=Generator)
    wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    replace(torch._C, _get_accelerator=lambda check=False: torch.device("cuda"))
    supply(torch._C, _cuda_getCurrentRawStream=_zero, _cuda_clearCublasWorkspaces=_nothing)
    for other in (torch.mps, torch.xpu):  # a script that prefers one of these would really train there
        replace_if_there(other, is_available=_no, device_count=_zero)
    replace(torch.backends.mps, is_available=_no, is_built=_no)
    getattr(torch.get_device_module, "cache_clear", _nothing)()  # older releases have no cache
    # DTensor works out shapes on fake CUDA tensors, for which torch would first start the driver.
    replace(torch._subclasses.FakeTensorMode, avoid_device_init=True)
    replace(torch._subclasses.fake_tensor, init_gpu_context=_nothing)
    streams.install()
    memory_statistics.install()
