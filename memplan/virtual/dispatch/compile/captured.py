"""The CUDA graphs that `torch.compile` captures in its modes "reduce-overhead" and "max-autotune".

All of them share one private pool, which gives nothing back. Each reads its inputs from buffers of its own.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from memplan.allocator.pool import Placement
from memplan.findings import Caution
from memplan.virtual.gpu import process
from memplan.virtual.log.recorder import is_virtual
from memplan.virtual.state import found, thread

# No stream or graph of the program's own has these numbers.
COMPILERS_POOL = Placement(stream=2**20, graph=2**20)
# Beside their tensors, captured jobs reserved up to 92 MiB more on an H200.
_OVERHEAD_BYTES = 128 * 2**20


class Captures:
    """Those of one compiled function."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, list[Tensor]] = {}

    def run(self, function: Callable[[], Any], inputs: Any) -> Any:
        process.gpu.uses(graphs=True)
        found(Caution.COMPILER_GRAPHS())
        if process.gpu.selects_least:
            return function()
        with _in_the_pool():
            process.gpu.keep_once("CUDA graphs", _OVERHEAD_BYTES)
            self._keep_copies("inputs", _tensors(inputs))
            result = function()
            self._keep_copies("gradients", [tensor for tensor in _tensors(result) if tensor.requires_grad])
        return result

    def _keep_copies(self, purpose: str, tensors: list[Tensor]) -> None:
        key = purpose, torch.is_grad_enabled(), *((tensor.shape, tensor.dtype) for tensor in tensors)
        if key not in self._buffers:
            self._buffers[key] = [torch.empty_like(tensor) for tensor in tensors]


def in_the_pool(compiler: Callable[..., Callable[[list[Any]], Any]]) -> Callable[..., Any]:
    """For the backward graph, which runs when `Captures.run` has returned."""

    def compile_graph(*args: Any) -> Callable[[list[Any]], Any]:
        graph = compiler(*args)

        def run(inputs: list[Any]) -> Any:
            with _in_the_pool():
                return graph(inputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return compile_graph


@contextmanager
def _in_the_pool() -> Iterator[None]:
    recorder = process.gpu.recorder
    before = recorder.placement
    if not (process.gpu.selects_least or thread.is_compiling):
        recorder.placement = COMPILERS_POOL
    try:
        yield
    finally:
        recorder.placement = before


def _tensors(values: Any) -> list[Tensor]:
    leaves = (leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))
    return [leaf for leaf in leaves if is_virtual(leaf) and not isinstance(leaf, nn.Parameter)]
