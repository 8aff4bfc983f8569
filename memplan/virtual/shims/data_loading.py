"""The parts of a DataLoader's iterator that torch keeps to itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter


def batches_in_this_process(loader: Any, usual: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
    """Workers read far ahead and are slow to start. A stream is split among them, so it keeps them."""
    if not loader.num_workers or isinstance(loader.dataset, IterableDataset):
        return usual(loader)
    settings = {name: vars(loader)[name] for name in ("num_workers", "timeout")}
    vars(loader).update(dict.fromkeys(settings, 0))
    try:
        return _SingleProcessDataLoaderIter(loader)
    finally:
        vars(loader).update(settings)


@contextmanager
def as_in_a_worker() -> Iterator[None]:
    """A worker has no GPU, so its operators need not pass the virtual one, and it has one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch._C._DisableTorchDispatch():
            yield
    finally:
        torch.set_num_threads(threads)


def pass_over(batches: Any, count: int) -> None:
    next(islice(batches._sampler_iter, count, count), None)


def batch_of(loader: Any, index: int) -> Any:
    """Return a batch that has this one sample throughout."""
    if loader.batch_size is None:
        return loader.collate_fn(loader.dataset[index])
    return loader.collate_fn([loader.dataset[index] for _ in range(loader.batch_size)])


def loader_over(batches: Any) -> Any:
    """It has a generator of its own, so that the program's draws stay as they are."""
    return DataLoader(batches, batch_size=None, collate_fn=_as_it_is, generator=torch.Generator())


def plain_pass(loader: Any) -> Iterator[Any]:
    return _SingleProcessDataLoaderIter(loader)


def _as_it_is(batch: Any) -> Any:
    return batch
