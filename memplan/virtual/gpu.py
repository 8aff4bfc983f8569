"""The state of the virtual GPU during one run of a job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any
from weakref import WeakSet

import torch

from gpu_catalog import Architecture, Card
from memplan.kernels import BlasWorkspace
from memplan.kernels.attention import AttentionKernels
from memplan.records.trace import Portability, Role, SizeLimit, Usage
from memplan.virtual.recorder import Recorder


class VirtualGpu:
    """The process sees `device_count` of this card, and `recorder` logs their memory."""

    def __init__(self, card: Card, device_count: int = 1) -> None:
        self._card = card
        self._libraries: set[tuple[BlasWorkspace, bool, int, int]] = set()
        self.recorder = Recorder()
        self.device_count = device_count
        self.stream_numbers = count()
        self.usage = Usage()
        self.size_limits: list[SizeLimit] = []
        self.portability = Portability.ANY_CARD
        self.selects_least = False
        self.unchecked_operators: set[str] = set()
        self.reads: list[object] | None = None
        """What the job reads back, for whoever has put a list here."""
        self.current_device = 0
        self.downloads: WeakSet[Any] = WeakSet()
        """The host's copies of invented results, for as long as the job keeps them."""
        self.draws_are_data = False
        """In a script, random numbers are what it really runs on. In a factory's batch they only stand for data."""
        self.is_building: Callable[[], bool] = lambda: False
        """While it holds, large host tensors are taken for weights, and are never filled."""

    @contextmanager
    def weightless(self) -> Iterator[None]:
        before, self.is_building = self.is_building, lambda: True
        try:
            yield
        finally:
            self.is_building = before

    def card(self, *, matters: bool = True) -> Card:
        """The card, for a program that asks about it. What it does next may hold for this card alone."""
        if matters:
            self._narrow(Portability.SAME_CARD)
        return self._card

    def architecture(self) -> Architecture:
        self._narrow(Portability.SAME_ARCHITECTURE)
        return self._card.architecture

    def supports(self, precision: str) -> bool:
        self._narrow(Portability.SAME_ARCHITECTURE)
        return precision in self._card.precisions

    def attention_kernels(self) -> AttentionKernels:
        self._narrow(Portability.SAME_ATTENTION)
        return AttentionKernels.of(self._card.architecture)

    def load_library(self, workspace: BlasWorkspace, *, in_backward: bool) -> None:
        """Each stream and thread gets its own workspace, and on a real GPU the backward pass has a thread to itself."""
        user = (
            workspace,
            in_backward,
            self.recorder.placement.stream if self.recorder.placement else 0,
            self.recorder.device,
        )
        if user not in self._libraries:
            self._libraries.add(user)
            self.recorder.allocate(workspace, Role.WORKSPACE, workspace.library)

    @property
    def is_capturing(self) -> bool:
        return bool(self.recorder.placement and self.recorder.placement.graph)

    def bytes_of(self, number: int) -> int:
        size = self.recorder.sizes[number]
        return size if isinstance(size, int) else size.size_bytes(self._card.architecture)

    def uses(self, **facts: Any) -> None:
        self.usage = self.usage._replace(**facts)

    def _narrow(self, portability: Portability) -> None:
        self.portability = max(self.portability, portability, key=list(Portability).index)


class _Process:
    gpu: VirtualGpu


process = _Process()


def index_of(device: Any) -> int:
    index = device if isinstance(device, int | None) else torch.device(device).index
    return process.gpu.current_device if index is None or index < 0 else index
