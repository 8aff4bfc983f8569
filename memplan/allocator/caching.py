"""The caching allocator as PyTorch runs it by default: segments from the driver, split into blocks."""

from collections.abc import Callable

from memplan.allocator.addresses import AddressSpace
from memplan.allocator.pool import ADDRESS_BITS, ADDRESS_MASK, Block, Lane, Pool, address_of, size_of
from memplan.allocator.settings import LARGE_SEGMENT_BYTES, MIB, UNLIMITED, AllocatorSettings

BLOCK_MULTIPLE = 512
LARGEST_SMALL_BLOCK = MIB
SMALL_SEGMENT_BYTES = 2 * MIB
_SMALLEST_BLOCK_WITH_OWN_SEGMENT = 10 * MIB


def block_size(requested_bytes: int) -> int:
    return requested_bytes + -requested_bytes % BLOCK_MULTIPLE


def segment_size(size: int) -> int:
    if size <= LARGEST_SMALL_BLOCK:
        return SMALL_SEGMENT_BYTES
    if size < _SMALLEST_BLOCK_WITH_OWN_SEGMENT:
        return LARGE_SEGMENT_BYTES
    return size + -size % SMALL_SEGMENT_BYTES


class CachingAllocator:
    def __init__(self, settings: AllocatorSettings, addresses: AddressSpace, cap_bytes: int = UNLIMITED) -> None:
        self.small, self.large = self._new_pools(is_private=False)
        self._lanes: dict[Lane | None, tuple[Pool, Pool]] = {None: (self.small, self.large)}
        self.on_reserve: Callable[[int, int], None] | None = None
        """Is told the address and the size, negative for a release, of each change in reserved memory."""
        self.allocated_bytes = self.reserved_bytes = self.peak_allocated_bytes = self.peak_reserved_bytes = 0
        self.reservations = 0
        """How often memory was taken from the driver, or given back."""
        self._cap_bytes, self._addresses = cap_bytes, addresses
        self._max_split, self._max_rounding = settings.max_split_bytes, settings.max_non_split_rounding_bytes
        self._smallest_large_remainder = LARGEST_SMALL_BLOCK + 1
        self._segments: dict[int, int] = {}

    def allocate(self, size: int, lane: Lane | None = None) -> Block | None:
        """Find a block for a size that is a positive multiple of 512. None is an out-of-memory error."""
        is_small = size <= LARGEST_SMALL_BLOCK
        pool = self._pool(lane, is_small) if lane else self.small if is_small else self.large
        found = self._take_cached(pool, size) or self._grow(pool, size) or self._grow_after_release(pool, size)
        if found is None:
            return None
        address, found_size = found
        rest = found_size - size
        if rest and (is_small or (rest >= self._smallest_large_remainder and size < self._max_split)):
            pool.add(address + size, rest)
            found_size = size
        self.allocated_bytes += found_size
        if self.allocated_bytes > self.peak_allocated_bytes:
            self.peak_allocated_bytes = self.allocated_bytes
        return found_size << ADDRESS_BITS | address

    def free(self, block: Block, lane: Lane | None = None) -> None:
        size = block >> ADDRESS_BITS
        self.allocated_bytes -= size
        is_small = size <= LARGEST_SMALL_BLOCK
        pool = self._pool(lane, is_small) if lane else self.small if is_small else self.large
        pool.add(block & ADDRESS_MASK, size)

    def free_large_blocks(self) -> list[Block]:
        return [block for _, large in self._lanes.values() for block in large.blocks]

    def empty_cache(self) -> None:
        for small, large in self._lanes.values():
            for pool in () if large.is_private else (large, small):
                for block in list(pool.blocks):
                    self._release(pool, address_of(block), size_of(block))

    def _pool(self, lane: Lane, is_small: bool) -> Pool:
        if lane not in self._lanes:
            self._lanes[lane] = self._new_pools(is_private=bool(lane.graph))
        return self._lanes[lane][not is_small]

    def _new_pools(self, *, is_private: bool) -> tuple[Pool, Pool]:
        return Pool(is_private=is_private), Pool(is_private=is_private)

    def _take_cached(self, pool: Pool, size: int) -> tuple[int, int] | None:
        index = pool.best_fit(size)
        if index == len(pool.blocks):
            return None
        too_large = self._max_split if size < self._max_split else size + self._max_rounding
        return pool.take(index) if pool.blocks[index] >> ADDRESS_BITS < too_large else None

    def _grow(self, pool: Pool, size: int) -> tuple[int, int] | None:
        size = segment_size(size)
        if self.reserved_bytes + size > self._cap_bytes:
            return None
        # Doubling keeps the order and leaves a gap after each segment, so that blocks never merge across two.
        address = 2 * self._addresses.reserve(size)
        self._segments[address] = size
        self._count_reserved(address, size)
        return address, size

    def _grow_after_release(self, pool: Pool, size: int) -> tuple[int, int] | None:
        if pool.is_private:  # nothing can be given back to the driver during a capture
            return None
        if self._release_oversize(pool, size) and (found := self._grow(pool, size)):
            return found
        self.empty_cache()
        return self._grow(pool, size)

    def _release_oversize(self, pool: Pool, size: int) -> bool:
        """With max_split_size_mb, first give back just enough of the blocks that are too large to split."""
        wanted, oversize = max(size, self._max_split), pool.blocks[pool.best_fit(self._max_split) :]
        large_enough = [block for block in oversize if size_of(block) >= wanted]
        for block in large_enough[:1] or reversed(oversize):
            if wanted > 0:
                self._release(pool, address_of(block), size_of(block))
                wanted -= size_of(block)
        return wanted <= 0

    def _release(self, pool: Pool, address: int, size: int) -> None:
        """Give a free block back to the driver, if it is a whole segment."""
        if self._segments.get(address) == size:
            pool.take_at(address)
            del self._segments[address]
            self._addresses.release(address // 2, size)
            self._count_reserved(address, -size)

    def _count_reserved(self, address: int, change_bytes: int) -> None:
        if self.on_reserve:
            self.on_reserve(address, change_bytes)
        self.reservations += 1
        self.reserved_bytes += change_bytes
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
