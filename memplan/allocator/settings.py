"""The options of PYTORCH_CUDA_ALLOC_CONF."""

import re
from dataclasses import dataclass

from gpu_catalog import MIB
from memplan.errors import BadInputError, did_you_mean

LARGE_SEGMENT_BYTES = 20 * MIB
UNLIMITED = 2**84

_MODELLED = ("expandable_segments", "max_split_size_mb", "max_non_split_rounding_mb", "backend")
_HOST_ONLY = (
    "pinned_use_cuda_host_register",
    "pinned_num_register_threads",
    "pinned_use_background_threads",
    "pinned_reserve_segment_size_mb",
    "pinned_use_hip_host_register",
    "pinned_free_catch_all",
    "pinned_max_round_threshold_mb",
    "pinned_max_cached_size_mb",
)
_UNMODELLED = (
    "garbage_collection_threshold",
    "roundup_power2_divisions",
    "large_segment_size_mb",
    "per_process_memory_fraction",
    "release_lock_on_cudamalloc",
    "graph_capture_record_stream_reuse",
    "throw_on_cudamalloc_oom",
)
_OPTION = re.compile(r"(\w+):(\[[^\]]*\]|[^,:\[\]]+)(?:,|$)")


@dataclass(frozen=True)
class AllocatorSettings:
    expandable_segments: bool = False
    max_split_bytes: int = UNLIMITED
    max_non_split_rounding_bytes: int = LARGE_SEGMENT_BYTES
    unmodelled: tuple[str, ...] = ()
    """Options that PyTorch accepts and the allocator model does not follow."""

    @classmethod
    def parse(cls, text: str | None) -> "AllocatorSettings":
        options = _split(text or "")
        unmodelled = [name for name in options if name in _UNMODELLED]
        if _choice(options, "backend", "native", "cudaMallocAsync") != "native":
            unmodelled.append("backend")
        return cls(
            expandable_segments=_choice(options, "expandable_segments", "False", "True") == "True",
            max_split_bytes=_megabytes(options, "max_split_size_mb", UNLIMITED),
            max_non_split_rounding_bytes=_megabytes(options, "max_non_split_rounding_mb", LARGE_SEGMENT_BYTES),
            unmodelled=tuple(unmodelled),
        )


def _split(text: str) -> dict[str, str]:
    compact = "".join(str(text).split())
    if _OPTION.sub("", compact):
        raise BadInputError(f"--alloc-conf takes option:value pairs, such as expandable_segments:True, not {text!r}.")
    options = dict(_OPTION.findall(compact))
    known = (*_MODELLED, *_HOST_ONLY, *_UNMODELLED)
    for name in options:
        if name not in known:
            raise BadInputError(f"Unknown option {name!r} in --alloc-conf.{did_you_mean(name, known)}")
    return options


def _choice(options: dict[str, str], name: str, default: str, other: str) -> str:
    value = options.get(name, default)
    if value not in (default, other):
        raise BadInputError(f"{name} in --alloc-conf must be {other} or {default}, not {value!r}.")
    return value


def _megabytes(options: dict[str, str], name: str, default_bytes: int) -> int:
    if name not in options:
        return default_bytes
    value = options[name]
    if not re.fullmatch(r"[0-9]{1,18}", value) or int(value) * MIB < LARGE_SEGMENT_BYTES:
        raise BadInputError(f"{name} in --alloc-conf must be a whole number of at least 20, not {value!r}.")
    return int(value) * MIB
