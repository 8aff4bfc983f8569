"""PyTorch's CUDA caching allocator, over integers."""

from memplan.allocator.addresses import AddressSpace, DriverAddresses, OldestFirst, Shuffled
from memplan.allocator.caching import CachingAllocator, block_size
from memplan.allocator.expandable import ExpandableAllocator
from memplan.allocator.settings import UNLIMITED, AllocatorSettings

__all__ = [
    "UNLIMITED",
    "AddressSpace",
    "AllocatorSettings",
    "CachingAllocator",
    "DriverAddresses",
    "OldestFirst",
    "Shuffled",
    "block_size",
    "make_allocator",
]


def make_allocator(
    settings: AllocatorSettings, addresses: AddressSpace, cap_bytes: int = UNLIMITED
) -> CachingAllocator:
    kind = ExpandableAllocator if settings.expandable_segments else CachingAllocator
    return kind(settings, addresses, cap_bytes)
