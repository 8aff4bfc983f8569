"""The free blocks of one pool, ordered for best fit."""

from bisect import bisect_left, insort
from typing import NamedTuple

# A block is one integer, `size << ADDRESS_BITS | address`. It sorts by size and then address, as PyTorch's blocks do,
# and a replay that handles a million of them runs several times faster than with objects.
Block = int
ADDRESS_BITS = 100
ADDRESS_MASK = (1 << ADDRESS_BITS) - 1


def size_of(block: Block) -> int:
    return block >> ADDRESS_BITS


def address_of(block: Block) -> int:
    return block & ADDRESS_MASK


class Lane(NamedTuple):
    """A block is only ever reused on the stream that it was made for, and within the same CUDA graph's pool."""

    stream: int
    graph: int = 0


class Pool:
    def __init__(self, *, is_private: bool = False) -> None:
        self.is_private = is_private
        """A CUDA graph's pool, which never gives anything back."""
        self.blocks: list[Block] = []
        self.size_at: dict[int, int] = {}
        self.start_before: dict[int, int] = {}
        """The start of the free block that ends at each address."""

    def best_fit(self, size: int) -> int:
        """The index of the smallest block of at least this size, or the length of the list."""
        return bisect_left(self.blocks, size << ADDRESS_BITS)

    def take(self, index: int) -> tuple[int, int]:
        """Remove a block, and return its address and size."""
        block = self.blocks.pop(index)
        address, size = block & ADDRESS_MASK, block >> ADDRESS_BITS
        del self.size_at[address], self.start_before[address + size]
        return address, size

    def take_at(self, address: int) -> int:
        """Remove the block at an address, and return its size."""
        size = self.size_at.pop(address)
        del self.start_before[address + size], self.blocks[bisect_left(self.blocks, size << ADDRESS_BITS | address)]
        return size

    def add(self, address: int, size: int) -> int:
        """Add a block, merged with its free neighbours. Returns where the merged block starts."""
        if address + size in self.size_at:
            size += self.take_at(address + size)
        if address in self.start_before:
            address = self.start_before[address]
            size += self.take_at(address)
        self.size_at[address] = size
        self.start_before[address + size] = address
        insort(self.blocks, size << ADDRESS_BITS | address)
        return address
