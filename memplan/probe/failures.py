"""Tells from an error's text whether the GPU ran out of memory."""

import re
from enum import Enum, auto

from gpu_catalog import MIB


class Failure(Enum):
    OUT_OF_MEMORY = auto()
    SIZE_LIMIT = auto()
    HOST_MEMORY = auto()
    OTHER = auto()


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_HOST_MEMORY = _any_of("DefaultCPUAllocator", r"\bMemoryError\b", "std::bad_alloc", "Cannot allocate memory")
_OUT_OF_MEMORY = _any_of(
    "OutOfMemory",
    r"(CUDA|HIP)( driver)?( error:)? out of memory",
    "cudaErrorMemoryAllocation",
    r"BLAS_STATUS_ALLOC_FAILED",
    r"CUDNN_STATUS_\w*ALLOC\w*_FAILED",
    "miopenStatusAllocFailed",
    "HSA_STATUS_ERROR_OUT_OF_RESOURCES",
)
_SIZE_LIMIT = _any_of(
    "32-?bit ?index",
    "INT_MAX",
    "integer out of range",
    r"numeric_limits<int(32_t)?>::max",
    r"exceeds \(?65535",
    "invalid configuration argument",
)
# Libraries fail like this when they cannot get memory, and for many other reasons too.
_VAGUE = _any_of(
    "unable to find an engine",
    "Unable to find a valid cuDNN algorithm",
    r"(CUDNN|BLAS|CUSOLVER|CUFFT)_(STATUS_)?(NOT_INITIALIZED|INTERNAL_ERROR|EXECUTION_FAILED)",
    "miopenStatus(Unknown|Internal)Error",
)
_FULL_CARD_BYTES = 512 * MIB


def classify(message: str, *, free_bytes: int | None = None, refused_allocations: int = 0) -> Failure:
    """A vague library error counts as out of memory only if the card was full or the allocator had just refused."""
    if _OUT_OF_MEMORY.search(message):
        return Failure.OUT_OF_MEMORY
    if _HOST_MEMORY.search(message):
        return Failure.HOST_MEMORY
    if _SIZE_LIMIT.search(message):
        return Failure.SIZE_LIMIT
    was_full = refused_allocations > 0 or (free_bytes is not None and free_bytes < _FULL_CARD_BYTES)
    return Failure.OUT_OF_MEMORY if was_full and _VAGUE.search(message) else Failure.OTHER
