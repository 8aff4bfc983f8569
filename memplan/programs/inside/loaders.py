"""Shortens every DataLoader to a few batches, among which is the largest that could be found."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self
from weakref import WeakKeyDictionary, ref

import torch
from torch.utils.data import DataLoader

from memplan.findings import Doubt
from memplan.programs.inside.pacing import LoopRecord, Pacer, batch_size_of
from memplan.programs.protocol import STEADY_STEPS
from memplan.virtual.patching import wrap
from memplan.virtual.state import found
from memplan.virtual.user_code import here

_SEARCH_S = 5
_SAME_SIZE_TOLERANCE = 0.01
_MOST_ACCUMULATED_BATCHES = 1024
_MOST_BATCHES_WHILE_GROWING = 6
_DEEPEST_BATCH = 8

IsGrowing = Callable[[list[int]], bool]
"""Whether the last turn between these marks left more memory in use than it found."""

_full_length = DataLoader.__len__
_largest_batches: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def shorten_loaders(pacer: Pacer, is_growing: IsGrowing) -> None:
    def register(original: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        # By data set, because libraries rebuild the loaders that they are given.
        pacer.unread_loaders[id(loader.dataset)] = ref(loader), here()

    def length(original: Callable[..., int], loader: Any) -> int:
        pacer.was_shortened |= original(loader) > pacer.pace.batches
        return min(original(loader), pacer.pace.batches)

    wrap(DataLoader, "__init__", register)
    wrap(DataLoader, "__len__", length)
    wrap(DataLoader, "__iter__", lambda original, loader: _Batches(pacer, loader, original(loader), is_growing))


class _Batches:
    def __init__(self, pacer: Pacer, loader: Any, batches: Iterator[Any], is_growing: IsGrowing) -> None:
        self._pacer, self._loader, self._batches, self._is_growing = pacer, loader, batches, is_growing
        self._steps_before, self._backward_passes_before = pacer.steps, pacer.backward_passes
        self._sizes: list[int] = []
        try:
            self._record = LoopRecord(_full_length(loader))
        except TypeError:  # an iterable data set with no length
            self._record = LoopRecord(None)
        pacer.loops.append(self._record)
        pacer.unread_loaders.pop(id(loader.dataset), None)
        pacer.largest_read_batch = max(pacer.largest_read_batch, batch_size_of(loader))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        pacer, given = self._pacer, len(self._sizes)
        self._record.marks.append(pacer.clock())
        self._record.trains = pacer.backward_passes > self._backward_passes_before
        if given >= pacer.pace.batches and not self._is_accumulating() and not self._may_be_collecting():
            pacer.was_shortened |= given != self._record.planned
            raise StopIteration
        try:
            batch = next(self._batches)
        except StopIteration:
            self._record.planned = given
            raise
        self._sizes.append(_bytes_in(batch))
        is_last = given + 1 == pacer.pace.batches != self._record.planned
        if is_last and max(self._sizes) > (1 + _SAME_SIZE_TOLERANCE) * min(self._sizes):
            if self._loader not in _largest_batches:
                _largest_batches[self._loader] = self._search_for_largest(batch)
            return _largest_batches[self._loader]
        return batch

    next = __next__

    def _is_accumulating(self) -> bool:
        pacer = self._pacer
        lacks_steps = pacer.steps - self._steps_before < min(STEADY_STEPS, pacer.pace.steps)
        return self._record.trains and lacks_steps and len(self._sizes) < STEADY_STEPS * _MOST_ACCUMULATED_BATCHES

    def _may_be_collecting(self) -> bool:
        """Growth shows only in turns that are alike, and a wrapper that reads ahead hides the last of them."""
        is_short = len(self._sizes) < _MOST_BATCHES_WHILE_GROWING and not self._pacer.pace.is_exact
        return is_short and self._is_growing(self._record.marks)

    def _search_for_largest(self, largest: Any) -> Any:
        """Where batches are padded to their longest sample, a few of them say little about the worst."""
        deadline, largest_bytes, seen = time.monotonic() + _SEARCH_S, _bytes_in(largest), len(self._sizes)
        for batch in self._batches:
            seen += 1
            if _bytes_in(batch) > largest_bytes:
                largest, largest_bytes = batch, _bytes_in(batch)
            if time.monotonic() > deadline:
                found(Doubt.BATCHES_UNSEEN(here(), seen=seen))
                break
        self._pacer.was_shortened = True
        self._batches = iter(lambda: largest, None)
        return largest


def _bytes_in(batch: Any, depth: int = 0) -> int:
    if isinstance(batch, torch.Tensor):
        return batch.numel() * batch.element_size()
    if depth == _DEEPEST_BATCH:
        return 0
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else None
    if parts is None:
        parts = [part for part in getattr(batch, "__dict__", {}).values() if not callable(part)]
    return getattr(batch, "nbytes", 0) or sum(_bytes_in(part, depth + 1) for part in parts)
