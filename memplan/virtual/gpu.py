"""One run of a program on the virtual GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

from gpu_catalog import Architecture, Card
from memplan.kernels import BlasWorkspace
from memplan.kernels.attention import AttentionKernels
from memplan.records.trace import Portability, Role, SizeLimit, Trace, Usage
from memplan.virtual import rules  # noqa: F401 (rules register on import)
from memplan.virtual.compile import graphs
from memplan.virtual.composites import registry
from memplan.virtual.contents.readback import Inventor
from memplan.virtual.dispatch import VirtualDispatch
from memplan.virtual.recorder import Recorder
from memplan.virtual.shims import autocast, cuda_api, disguise, serialization
from memplan.virtual.state import process


class VirtualGpu:
    """Within `with gpu.running():`, the process sees this card as `cuda:0`, and `recorder` logs its memory."""

    def __init__(self, card: Card, inventor: Inventor | None = None, device_count: int = 1) -> None:
        self._card = card
        self._libraries: set[tuple[BlasWorkspace, bool, int]] = set()
        self.recorder = Recorder()
        self.inventor = inventor or Inventor(high=False)
        self.device_count = device_count
        self.stream_numbers = count()
        self.usage = Usage()
        self.size_limits: list[SizeLimit] = []
        self.portability = Portability.ANY_CARD
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self.draws_are_data = False
        """In a script, random numbers are what it really runs on. In a factory's batch they only stand for data."""
        self.is_building: Callable[[], bool] = lambda: False
        """While it holds, large host tensors are taken for weights, and are never filled."""

    @contextmanager
    def running(self) -> Iterator["VirtualGpu"]:
        process.gpu = self
        _patch_torch()
        with autocast.dispatch_key_included(), VirtualDispatch():
            yield self

    @contextmanager
    def weightless(self) -> Iterator[None]:
        self.is_building = lambda: True
        try:
            yield
        finally:
            self.is_building = lambda: False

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
        user = workspace, in_backward, self.recorder.placement.stream if self.recorder.placement else 0
        if user not in self._libraries:
            self._libraries.add(user)
            self.recorder.allocate(workspace, Role.WORKSPACE, workspace.library)

    def trace(self, batch_size: int, **parts: Any) -> Trace:
        """The log so far. The caller says how its events divide into steps."""
        return Trace(
            batch_size=batch_size,
            sizes=list(self.recorder.sizes),
            roles=list(self.recorder.roles),
            size_limits=self.size_limits,
            portability=self.portability,
            placements=dict(self.recorder.placements),
            cache_flushes=frozenset(self.recorder.cache_flushes),
            usage=self.usage,
            **parts,
        )

    def bytes_of(self, number: int) -> int:
        size = self.recorder.sizes[number]
        return size if isinstance(size, int) else size.size_bytes(self._card.architecture)

    def uses(self, **facts: Any) -> None:
        self.usage = self.usage._replace(**facts)

    def _narrow(self, portability: Portability) -> None:
        self.portability = max(self.portability, portability, key=list(Portability).index)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@cache
def _patch_torch() -> None:
    # Optimizers import this on first use, and it would probe the driver if it found a GPU.
    import torch._dynamo  # noqa: F401

    disguise.install()
    cuda_api.install()
    autocast.install()
    registry.install()
    serialization.install()
    graphs.install()
