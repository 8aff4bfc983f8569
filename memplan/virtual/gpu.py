"""One run of a program on the virtual GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from gpu_catalog import Card
from memplan.attention_kernels import AttentionKernels
from memplan.trace import Portability, Role, SizeLimit
from memplan.virtual import autocast, composites, cuda_api, disguise, rules  # noqa: F401 (rules register on import)
from memplan.virtual.dispatch import VirtualDispatch
from memplan.virtual.readback import Inventor
from memplan.virtual.recorder import Recorder
from memplan.virtual.state import process
from memplan.workspaces import BlasWorkspace


class VirtualGpu:
    """Within `with gpu.running():`, the process sees this card as `cuda:0`, and `recorder` logs its memory."""

    def __init__(self, card: Card, *, invent_high: bool = False) -> None:
        self._card = card
        self._libraries: set[tuple[BlasWorkspace, bool]] = set()
        self.recorder = Recorder()
        self.inventor = Inventor(invent_high)
        self.size_limits: list[SizeLimit] = []
        self.portability = Portability.ANY_CARD
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self.is_weightless = False

    @contextmanager
    def running(self) -> Iterator["VirtualGpu"]:
        process.gpu = self
        _patch_torch()
        with autocast.dispatch_key_included(), VirtualDispatch():
            yield self

    @contextmanager
    def weightless(self) -> Iterator[None]:
        """Within this, large host tensors are never filled: for building models."""
        self.is_weightless = True
        try:
            yield
        finally:
            self.is_weightless = False

    def card(self) -> Card:
        """The card, for a program that asks about it. What it does next may hold for this card alone."""
        self.portability = Portability.SAME_CARD
        return self._card

    def supports(self, precision: str) -> bool:
        if precision not in self._card.precisions:
            self.portability = Portability.SAME_CARD
        return precision in self._card.precisions

    def attention_kernels(self) -> AttentionKernels:
        if self.portability is Portability.ANY_CARD:
            self.portability = Portability.SAME_ATTENTION
        return AttentionKernels.of(self._card.architecture)

    def load_library(self, workspace: BlasWorkspace, *, in_backward: bool) -> None:
        """Each thread gets its own workspace, and on a real GPU the backward pass has a thread to itself."""
        if (workspace, in_backward) not in self._libraries:
            self._libraries.add((workspace, in_backward))
            self.recorder.allocate(workspace, Role.WORKSPACE, workspace.library)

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
    composites.install()
