"""The allocator of one GPU as it stands at this moment of the run, for a program that asks about it."""

from memplan.allocator import AllocatorSettings, DriverAddresses, block_size, make_allocator
from memplan.allocator.pool import Block
from memplan.virtual.gpu import process


class LiveAllocator:
    """It catches up only when it is asked, so a program that never asks pays nothing.

    What is allocated now is always known. Turns left out hide the peak until a reset, and the cache until a flush.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        self._recorder = process.gpu.recorder
        self.model = make_allocator(AllocatorSettings.parse(process.gpu.usage.alloc_conf), DriverAddresses())
        self._held: dict[int, Block | None] = {}
        self._position = 0
        self._reset_in_stretch_from = 0
        self._flushed_at = 0

    @property
    def knows_peak(self) -> bool:
        return self._reset_in_stretch_from == self._recorder.unbroken_from

    @property
    def knows_cache(self) -> bool:
        return self._flushed_at >= self._recorder.unbroken_from

    @property
    def knows_peak_of_cache(self) -> bool:
        """A reset does not help here, since it starts from what was cached then."""
        return self._recorder.unbroken_from == 0

    def reset_peaks(self) -> None:
        self.model.peak_allocated_bytes = self.model.allocated_bytes
        self.model.peak_reserved_bytes = self.model.reserved_bytes
        self._reset_in_stretch_from = self._recorder.unbroken_from

    def catch_up(self) -> None:
        for event in self._recorder.log.history[self._position :]:
            self._position += 1
            self._replay(event)

    def _replay(self, event: int) -> None:
        recorder = self._recorder
        if event < 0:
            if block := self._held.pop(~event, None):
                self.model.free(block, recorder.placements.get(~event))
        elif event in recorder.cache_flushes:
            self.model.empty_cache()
            self._flushed_at = event
        elif recorder.devices.get(event, 0) == self._device and (size_bytes := process.gpu.bytes_of(event)):
            self._held[event] = self.model.allocate(block_size(size_bytes), recorder.placements.get(event))
