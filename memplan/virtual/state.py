"""What the parts of the virtual GPU share: which tensors are on it, and who is asking."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from memplan.virtual.gpu import VirtualGpu
    from memplan.virtual.recorder import Allocation

CUDA = torch.device("cuda", 0)
META = torch.device("meta")

# Tensor.is_meta is patched to lie about virtual tensors, so keep the honest one.
is_really_meta = torch._C.TensorBase.is_meta.__get__  # type: ignore[attr-defined]


class _ThreadState(threading.local):
    in_kernel = False
    """A meta kernel is running, and must see meta tensors as what they are."""
    wants_true_meta = False
    """The program itself asked for the meta device, so the result is on no GPU."""
    in_composite = False
    """One of torch's composite operators is running, which would update its temporaries in place on a real GPU."""
    is_compiling = False
    """AOTAutograd is tracing, and its meta tensors stand for virtual ones."""


class _ProcessState:
    gpu: "VirtualGpu"


thread = _ThreadState()
process = _ProcessState()


@contextmanager
def flag(name: str) -> Iterator[None]:
    before = getattr(thread, name)
    setattr(thread, name, True)
    try:
        yield
    finally:
        setattr(thread, name, before)


def allocation_of(tensor: torch.Tensor) -> "Allocation | None":
    """The memory behind a virtual tensor, and None for any other tensor."""
    if not is_really_meta(tensor) or tensor.layout is not torch.strided:
        return None
    if (shard := getattr(tensor, "_local_tensor", None)) is not None:  # a DTensor
        return allocation_of(shard)
    return getattr(tensor.untyped_storage(), "allocation", None)


def is_virtual(tensor: torch.Tensor) -> bool:
    return tensor.is_meta if thread.is_compiling else allocation_of(tensor) is not None


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, in order."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def map_leaves(kind: Any, function: Any, value: Any) -> Any:
    """Apply a function to each `kind` in an operator's arguments or results. Much quicker than a pytree."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list):
        return [map_leaves(kind, function, item) for item in value]
    if isinstance(value, tuple):
        return tuple([map_leaves(kind, function, item) for item in value])
    if isinstance(value, dict):
        return {key: map_leaves(kind, function, item) for key, item in value.items()}
    return value
