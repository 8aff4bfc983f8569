"""The state of the virtual GPU during one run of a job."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from gpu_catalog import Architecture, Card
from memplan.kernels import BlasWorkspace
from memplan.kernels.attention import EVERY_SET_OF_KERNELS, AttentionKernels
from memplan.records.attempt import Values
from memplan.records.trace import Portability, Role, SizeLimit, Usage
from memplan.records.work import Calls, Issuer
from memplan.virtual.log.partitions import Partitions
from memplan.virtual.log.recorder import Recorder
from memplan.virtual.log.sweeps import Sweeps
from memplan.virtual.log.varying import VaryingSelections
from memplan.virtual.log.work_log import WorkLog
from memplan.virtual.state import Sense, thread

Choice = TypeVar("Choice")
# In 10**9 bytes a second. The bandwidth of any card, or slice of one, lies between these.
_LEAST_BANDWIDTH = 10.0
_MOST_BANDWIDTH = 30_000.0


class VirtualGpu:
    """The process sees `device_count` of this card, and `recorder` logs their memory."""

    def __init__(self, card: Card, device_count: int = 1) -> None:
        self._card = card
        self._kept: set[object] = set()
        self.recorder = Recorder()
        self.work = WorkLog()
        self.device_count = device_count
        self.stream_numbers = count()
        self.usage = Usage()
        self.size_limits: list[SizeLimit] = []
        self.portability = Portability.ANY_CARD
        self._named_at = math.inf
        self._tried_bandwidth: float | None = None
        self.alike_attention = EVERY_SET_OF_KERNELS
        self.selects_least = False
        """This run is the job at its lightest: it takes none of the cautious bounds."""
        self.partitions = Partitions(self.recorder)
        self.sweeps = Sweeps(self.recorder)
        self.varying_selections = VaryingSelections()
        self.values = Values.PLAIN
        self.noise_seed = 0
        """Each run that is to have other plausible values than the first has another."""
        self.may_share_rows: Callable[[], bool] = lambda: False
        self.unchecked_operators: set[str] = set()
        self.sensed: list[Sense] | None = None
        """While it is a list, it gathers what calls meet with besides their arguments."""
        self.depends_on: Callable[[list[Any]], None] = lambda values: None
        """Is told of the program's values that a stand-in goes by, in the place of code that would have read them."""
        self.untraced: Callable[[], AbstractContextManager[None]] = nullcontext
        """For a stand-in's own work, which is no part of the program."""
        self.on_compiled_call: Callable[[], None] = lambda: None
        self.memory_queries = 0
        """How often the program has asked how much is allocated, for more than a message."""
        self.on_exact_statistic: Callable[[], None] = lambda: None
        """Is called when it learns a true peak, or the true size of the cache."""
        self.invents_statistics = False
        """Those figures count as invented even where they are known, so that turns which ask can be left out."""
        self.host_elements = 0
        """That operators on the host have gone through, since someone last asked."""
        self.is_reading_data = False
        self.current_device = 0
        self.downloads: WeakSet[Any] = WeakSet()
        """The host's copies of invented results, for as long as the job keeps them."""
        self.draws_are_data = False
        """In a script, random numbers are what it really runs on. In a factory's batch they only stand for data."""
        self.is_building: Callable[[], bool] = lambda: False
        """While it holds, large host tensors are taken for weights, and are never filled."""

    @contextmanager
    def weightless(self) -> Iterator[None]:
        before = self.is_building
        self.is_building = lambda: True
        try:
            yield
        finally:
            self.is_building = before

    @contextmanager
    def reading_data(self) -> Iterator[None]:
        before = self.is_reading_data, self.sensed
        self.is_reading_data = True
        self.sensed = None
        try:
            yield
        finally:
            self.is_reading_data, self.sensed = before

    def sense(self, sense: Sense) -> None:
        if self.sensed is not None:
            self.sensed.append(sense)

    def log_work(self, calls: Calls) -> None:
        if self.is_reading_data:
            return
        placement = self.recorder.placement
        self.work.add(calls, Issuer.GRAPH if placement and placement.graph else None)

    def take_host_elements(self) -> int:
        elements = self.host_elements
        self.host_elements = 0
        return elements

    def card(self, *, matters: bool = True) -> Card:
        """The card, for a program that asks about it. What it does next may hold for this card alone."""
        if matters:
            self._narrow(Portability.SAME_CARD)
        return self._card

    def tell_name(self, *, may_choose: bool) -> None:
        """Note that the program has asked for the card's name.

        One that names no card itself, and allocates nothing afterwards, only puts the name in its report.
        """
        self._named_at = min(self._named_at, len(self.recorder.sizes))
        self.card(matters=may_choose)

    def final_portability(self) -> Portability:
        self.card(matters=self._named_at < len(self.recorder.sizes))
        return self.portability

    def architecture(self) -> Architecture:
        self._narrow(Portability.SAME_ARCHITECTURE)
        return self._card.architecture

    def supports(self, precision: str) -> bool:
        self._narrow(Portability.SAME_ARCHITECTURE)
        return precision in self._card.precisions

    def attention_choice(self, choose: Callable[[AttentionKernels], Choice]) -> Choice:
        """Choose for this card. The trace stays true for every card whose kernels lead to the same choice."""
        self._narrow(Portability.SAME_ATTENTION)
        choice = choose(AttentionKernels.of(self._card.architecture))
        self.alike_attention = frozenset(kernels for kernels in self.alike_attention if choose(kernels) == choice)
        return choice

    def bandwidth_gb_s(self) -> float:
        """A card of unknown speed is taken to be fast, since libraries then spend more memory to save launches."""
        if self._tried_bandwidth is not None:
            return self._tried_bandwidth
        speed = self.card().speed
        return speed.bandwidth_gb_s if speed else _MOST_BANDWIDTH

    def bandwidth_choice(self, choose: Callable[[], Choice]) -> Choice:
        """Make a choice that changes at one bandwidth. If no card would choose otherwise, the trace holds for all."""
        choices = []
        try:
            for bandwidth in (_LEAST_BANDWIDTH, _MOST_BANDWIDTH):
                self._tried_bandwidth = bandwidth
                choices.append(choose())
        finally:
            self._tried_bandwidth = None
        return choices[0] if choices[0] == choices[1] else choose()

    def load_library(self, workspace: BlasWorkspace, *, in_backward: bool) -> None:
        """Allocate cuBLAS's workspace once for each stream and thread. On a GPU, backward has a thread to itself."""
        size = workspace.configured(os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
        stream = self.recorder.placement.stream if self.recorder.placement else 0
        self.keep_once(workspace.library, size, user=(in_backward, stream))

    def keep_once(self, name: str, size: int | BlasWorkspace, user: object = None) -> None:
        """What a library allocates at its first use on a device, and never frees."""
        if (key := (name, user, self.recorder.device)) not in self._kept:
            self._kept.add(key)
            self.recorder.allocate(size, Role.WORKSPACE, name)

    @property
    def is_capturing(self) -> bool:
        """The compiler breaks its graph where the program waits for the GPU, so that is allowed there."""
        return bool(self.recorder.placement and self.recorder.placement.graph) and not thread.in_compiled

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
