"""One run of a job on the virtual GPU, be it a named model or a whole program, and what comes of it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

# Optimizers import this on first use, and it would probe the driver if it found a GPU.
import torch._dynamo

from gpu_catalog import Card
from memplan.child.blame import describe_exception
from memplan.findings import Doubt, Note, doubts_among
from memplan.kernels.convolution import ConvolutionWorkspace
from memplan.records.attempt import Attempt
from memplan.records.trace import Trace
from memplan.virtual import guards, rules  # noqa: F401 (rules register on import)
from memplan.virtual.compile import graphs
from memplan.virtual.composites import registry
from memplan.virtual.contents import invention
from memplan.virtual.contents.invention import Inventor
from memplan.virtual.crashes import obstacle_behind, traceback_without_memplan
from memplan.virtual.dispatch import VirtualDispatch
from memplan.virtual.gpu import VirtualGpu, process
from memplan.virtual.libraries import torchvision, triton
from memplan.virtual.origins import OriginTracker
from memplan.virtual.patching import missing_targets, wrap
from memplan.virtual.shims import autocast, cuda_api, disguise, foreign_kernels, modules, serialization
from memplan.virtual.state import findings, found
from memplan.virtual.steady_state import SteadyStep


class Recording:
    def __init__(self, card: Card, *, invent_high: bool = False, device_count: int = 1) -> None:
        self.gpu, self.inventor = VirtualGpu(card, device_count), Inventor(invent_high)
        self.origins = OriginTracker(self.gpu.recorder)

    @contextmanager
    def running(self) -> Iterator[VirtualGpu]:
        process.gpu, Inventor.current = self.gpu, self.inventor
        findings.clear()
        _patch()
        with _in_this_thread():
            yield self.gpu

    def succeeded(self, batch_size: int, steady_step: SteadyStep, **parts: Any) -> Attempt:
        """`parts` are further fields of the trace."""
        gpu, recorder, (start, stop, handovers) = self.gpu, self.gpu.recorder, steady_step
        has_convolutions = ConvolutionWorkspace in set(map(type, recorder.sizes))
        gpu.uses(cudnn=gpu.usage.cudnn or has_convolutions, cudnn_benchmark=torch.backends.cudnn.benchmark)
        if self.inventor.branches:
            found(Note.BRANCHES_INVENTED(lines=tuple(self.inventor.branches)))
        trace = Trace(
            batch_size=batch_size,
            warm_up=recorder.events[:start],
            steady_step=recorder.events[start:stop],
            ending=recorder.events[stop:],
            handovers=handovers,
            sizes=list(recorder.sizes),
            roles=list(recorder.roles),
            size_limits=gpu.size_limits,
            portability=gpu.portability,
            placements=dict(recorder.placements),
            cache_flushes=frozenset(recorder.cache_flushes),
            usage=gpu.usage,
            findings=(*findings, *(Doubt.PATCH_MISSING(target=target) for target in missing_targets())),
            **parts,
        )
        return self._attempt(trace=trace)

    def failed(self, error: BaseException) -> Attempt:
        """A library may have caught an obstacle and raised an error of its own, so any doubt comes before a crash."""
        if obstacle := obstacle_behind(error) or next(iter(doubts_among(findings)), None):
            return self._attempt(obstacles=(obstacle,))
        return self._attempt(crash=describe_exception(error), traceback=traceback_without_memplan(error))

    def _attempt(self, **fields: Any) -> Attempt:
        attempt = Attempt(**fields)
        attempt.unsettled_counts = self.inventor.unsettled_counts(has_crashed=attempt.has_failed)
        branches = self.inventor.branches.items()
        attempt.unsettled_branches = [line for line, matters in branches if matters or attempt.has_failed]
        return attempt


@cache
def _patch() -> None:
    of_torch = disguise, cuda_api, autocast, registry, serialization, graphs, invention, modules, foreign_kernels
    for part in (*of_torch, torchvision, triton, guards):
        part.install()
    wrap(threading.Thread, "start", _start_on_gpu)


@contextmanager
def _in_this_thread() -> Iterator[None]:
    """Dispatch modes belong to one thread."""
    with autocast.dispatch_key_included(), VirtualDispatch():
        yield


def _start_on_gpu(start: Callable[..., None], thread: threading.Thread) -> None:
    thread.run = _in_this_thread()(thread.run)  # type: ignore[method-assign]
    start(thread)
