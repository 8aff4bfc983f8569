"""Follows each pass over a DataLoader. A data set that is too large to read is sampled over its whole length."""

import dis
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, Self
from weakref import ref

from torch.utils.data import DataLoader, IterableDataset

from memplan.patching import wrap
from memplan.programs.inside.feeds import Feed
from memplan.programs.inside.following import Follower
from memplan.programs.inside.loops import Loop
from memplan.programs.inside.pacing import Pacer
from memplan.virtual.gpu import process
from memplan.virtual.shims import data_loading
from memplan.virtual.user_code import here, is_user_file

_SLOW_FETCH_S, _FEWEST_ALIKE, _ONE_REAL_IN = 0.05, 4, 8
_FOR_ITER = dis.opmap["FOR_ITER"]


def follow_loaders(pacer: Pacer, follower: Follower | None) -> None:
    def register(original: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        # By data set, because libraries rebuild the loaders that they are given.
        pacer.unread_loaders[id(loader.dataset)] = ref(loader), here()

    def iterate(original: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
        pacer.unread_loaders.pop(id(loader.dataset), None)
        return _Pass(loader, original, pacer, follower)

    wrap(DataLoader, "__init__", register)
    wrap(DataLoader, "__iter__", iterate)


class _Pass:
    def __init__(
        self, loader: Any, usual: Callable[[Any], Iterator[Any]], pacer: Pacer, follower: Follower | None
    ) -> None:
        self._loader, self._pacer = loader, pacer
        self._batches = data_loading.batches_in_this_process(loader, usual) if follower else usual(loader)
        self._follower = follower
        self._turns: Iterator[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._turns is None:
            caller = sys._getframe(1)
            while caller.f_code.co_flags & inspect.CO_GENERATOR and caller.f_back:
                caller = caller.f_back
            # Code that calls next() itself counts on as many batches as the loader has.
            is_counted_on = (
                is_user_file(caller.f_code.co_filename) and caller.f_code.co_code[caller.f_lasti] != _FOR_ITER
            )
            if self._follower and not self._pacer.pace.steps:
                feed = _LoaderFeed(self._loader, self._batches, self._follower, is_read_by_hand=is_counted_on)
                self._turns = self._follower.turns(id(self._loader.dataset), here(), feed)
            else:
                self._turns = self._batches if is_counted_on else _first_few(self._batches, self._pacer)
        return next(self._turns)


def _first_few(batches: Iterator[Any], pacer: Pacer) -> Iterator[Any]:
    """With only so many steps to take, a short pass lets the evaluation have its turn."""
    steps_before, passes_before = pacer.steps, pacer.backward_passes
    for number, batch in enumerate(batches):
        done = pacer.steps - steps_before if pacer.backward_passes > passes_before else number
        if done >= (pacer.pace.batches or 0):
            pacer.cut_at[here()] = None
            return
        yield batch


class _LoaderFeed(Feed):
    def __init__(self, loader: Any, batches: Iterator[Any], follower: Follower, *, is_read_by_hand: bool) -> None:
        super().__init__(chain.from_iterable(iter(self._fetch, [])), follower.loaders)
        self._loader, self._batches, self._follower, self.is_read_by_hand = loader, batches, follower, is_read_by_hand
        self._fetches, self._fetching_s = 0, 0.0
        self._host_fetches = 0.0 if isinstance(loader.dataset, Sized) else -math.inf
        """In a row from the first. A data set that leaves the GPU alone is far quicker without the virtual one."""
        self._latest: Callable[[], Any] | None = None
        if not isinstance(loader.dataset, IterableDataset) and isinstance(
            loader.batch_sampler or loader.sampler, Sized
        ):
            self.length = len(loader)
        follower.loaders.passes += 1

    @property
    def may_skip(self) -> bool:
        return not self.is_read_by_hand

    def read(self, loop: Loop) -> list[Any]:
        if self._latest and self._is_due_for_a_copy(loop):
            data_loading.pass_over(self._batches, 1)
            loop.has_missed_data()
            return [self._latest()]
        read = list(islice(self._items, 1))
        for batch in read:
            self._largest.is_topped_by(batch)
            self._latest = data_loading.copier_of(batch) if self._is_slow else None
        return read

    @property
    def _is_slow(self) -> bool:
        return self._fetching_s > _SLOW_FETCH_S * self._fetches

    def _is_due_for_a_copy(self, loop: Loop) -> bool:
        """Where batches are slow to make and all alike, the last one stands in for most of those that must be run."""
        pacer, site, done = self._follower.pacer, loop.site, loop.turns + loop.skipped
        is_uniform = site.turns >= _FEWEST_ALIKE and site.turns_with_new_sizes <= 1
        is_sampled = not pacer.is_late and (loop.turns % _ONE_REAL_IN == 0 or self._is_worth_a_look(loop))
        return pacer.is_hurried and is_uniform and not is_sampled and done < (self.length or 0)

    def _is_worth_a_look(self, loop: Loop) -> bool:
        """One long sample can hide among many that are alike."""
        rest_s = ((self.length or 0) - loop.turns - loop.skipped) * self._fetching_s / self._fetches
        has_time = rest_s < self._follower.pacer.seconds_left / 3
        return loop.site.varies or (not loop.site.was_seen_whole and loop.has_looked_at_all and has_time)

    def skip(self, turns: float, loop: Loop) -> list[Any]:
        skipped, pacer = loop.skipped, self._follower.pacer
        if self.length is None or (self._is_worth_a_look(loop) and not pacer.is_overdue):
            read = super().skip(turns, loop)
        else:
            read = []
            data_loading.pass_over(self._batches, int(turns))
            loop.has_skipped(int(turns), looked_at=False)
        self._loaders.skips += loop.skipped - skipped
        return read

    def _fetch(self) -> list[Any]:
        """What a data set counts and compares is about its samples, not about the progress of the run."""
        conditions, began = self._follower.conditions, time.monotonic()
        was_listening, conditions.is_listening = conditions.is_listening, False
        sizes = process.gpu.recorder.sizes
        allocations, needs_no_gpu = len(sizes), self._loader.num_workers or self._host_fetches >= _FEWEST_ALIKE
        try:
            with data_loading.as_in_a_worker() if needs_no_gpu else nullcontext():
                read = list(islice(self._batches, 1))
            if not needs_no_gpu:
                is_on_host = len(sizes) == allocations and data_loading.copier_of(read)
                self._host_fetches += 1 if is_on_host else -math.inf
            return read
        finally:
            conditions.is_listening = was_listening
            self._loaders.fetches += 1
            self._fetches += 1
            self._fetching_s += time.monotonic() - began
