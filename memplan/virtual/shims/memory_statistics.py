"""`torch.cuda.memory_allocated` and its kin, answered by the allocator model from the log so far."""

from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gpu_catalog import format_bytes
from memplan.allocator import AllocatorSettings
from memplan.findings import Doubt, Note
from memplan.patching import replace, replace_if_there
from memplan.virtual.gpu import index_of, process
from memplan.virtual.shims.live_allocator import LiveAllocator
from memplan.virtual.state import found
from memplan.virtual.user_code import calling_place, here
from memplan.virtual.values.branches import only_prints_memory
from memplan.virtual.values.invention import Inventor

_live: WeakKeyDictionary[object, dict[int, LiveAllocator]] = WeakKeyDictionary()


def _allocator(device: Any) -> LiveAllocator:
    allocators = _live.setdefault(process.gpu, {})
    index = index_of(device)
    if index not in allocators:
        allocators[index] = LiveAllocator(index)
    allocators[index].catch_up()
    return allocators[index]


def _is_only_printed() -> bool:
    file, line, _ = calling_place()
    return only_prints_memory(file, line)


def _from_history(size_bytes: int, *, is_known: bool) -> int:
    """Return a figure that hangs on all that went before. If that is not known, it counts as invented, like a loss."""
    if _is_only_printed():
        return size_bytes
    if is_known and not process.gpu.invents_statistics:
        process.gpu.on_exact_statistic()
        return size_bytes
    found(Note.STATISTICS_INVENTED(here()))
    return Inventor.current.size_near(size_bytes)


def _allocated(device: Any = None) -> int:
    if not _is_only_printed():
        process.gpu.memory_queries += 1
    return _allocator(device).model.allocated_bytes


def _peak_allocated(device: Any = None) -> int:
    allocator = _allocator(device)
    return _from_history(allocator.model.peak_allocated_bytes, is_known=allocator.knows_peak)


def _reserved(device: Any = None) -> int:
    allocator = _allocator(device)
    return _from_history(allocator.model.reserved_bytes, is_known=allocator.knows_cache)


def _peak_reserved(device: Any = None) -> int:
    allocator = _allocator(device)
    return _from_history(allocator.model.peak_reserved_bytes, is_known=allocator.knows_peak_of_cache)


def _memory_stats(device: Any = None) -> dict[str, int]:
    """Every other statistic reads as zero."""
    allocated_bytes = _allocated(device)
    peak_bytes = _peak_allocated(device)
    stats = defaultdict[str, int](int)
    for name in ("allocated", "active", "requested"):
        stats[f"{name}_bytes.all.current"] = allocated_bytes
        stats[f"{name}_bytes.all.peak"] = peak_bytes
    stats["reserved_bytes.all.current"] = _reserved(device)
    stats["reserved_bytes.all.peak"] = _peak_reserved(device)
    return stats


def _reset_peaks(device: Any = None) -> None:
    _allocator(device).reset_peaks()


def _free_and_total(device: Any = None) -> tuple[int, int]:
    card = process.gpu.card()
    return max(0, card.capacity_bytes - card.overhead_bytes - _reserved(device)), card.capacity_bytes


def _summary(device: Any = None, abbreviated: bool = False) -> str:
    return "\n".join(f"{name}: {format_bytes(size_bytes)}" for name, size_bytes in _memory_stats(device).items())


def _set_settings(settings: str) -> None:
    gpu = process.gpu
    # Late options hold only for the segments that are made afterwards, which a replay cannot follow.
    if any(gpu.recorder.sizes) and AllocatorSettings.parse(settings) != AllocatorSettings.parse(gpu.usage.alloc_conf):
        found(Doubt.LATE_ALLOCATOR_OPTIONS(here()))
    gpu.uses(alloc_conf=settings)


def _set_fraction(fraction: float, device: Any = None) -> None:
    process.gpu.uses(memory_fraction=float(fraction))


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def install() -> None:
    both = {
        "memory_stats": _memory_stats,
        "memory_allocated": _allocated,
        "max_memory_allocated": _peak_allocated,
        "memory_reserved": _reserved,
        "max_memory_reserved": _peak_reserved,
        "reset_peak_memory_stats": _reset_peaks,
        "reset_accumulated_memory_stats": _nothing,
        "empty_cache": lambda: process.gpu.recorder.empty_cache(),
    }
    cuda = {
        "mem_get_info": _free_and_total,
        "memory_summary": _summary,
        "set_per_process_memory_fraction": _set_fraction,
        "get_per_process_memory_fraction": lambda device=None: process.gpu.usage.memory_fraction or 1.0,
        "get_allocator_backend": lambda: "native",
        "list_gpu_processes": lambda device=None: "",
        "_set_allocator_settings": _set_settings,
        "_record_memory_history": _nothing,
        "_dump_snapshot": _nothing,
    }
    replace(torch.cuda.memory, **both, **cuda)
    replace_if_there(torch.cuda, **both, **cuda)  # which has the public ones too
    for module in (torch.accelerator, getattr(torch.accelerator, "memory", None)):
        replace_if_there(module, **both, get_memory_info=_free_and_total)
    replace_if_there(torch._C, _accelerator_setAllocatorSettings=_set_settings)
