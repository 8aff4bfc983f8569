"""What the parts of the virtual GPU share: who is asking, and what has been found."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NoReturn

import torch

from memplan.errors import CouldNotTellError
from memplan.findings import Finding

CUDA = torch.device("cuda", 0)
META = torch.device("meta")


def honest(name: str) -> Callable[[torch.Tensor], Any]:
    """Reads a property that is patched to lie about virtual tensors. A function mode would ask the patched one."""
    read = getattr(torch._C.TensorBase, name).__get__
    is_overridden = torch.overrides.has_torch_function_unary

    def get(tensor: torch.Tensor) -> Any:
        if not is_overridden(tensor):
            return read(tensor)
        with torch._C.DisableTorchFunction():
            return read(tensor)

    return get


is_really_meta = honest("is_meta")


class Sense(Enum):
    """What a call has met with, besides its arguments."""

    INVENTED = auto()
    DRAWN = auto()
    CONTENTS = auto()
    """It has looked at the contents of a tensor, where they are known."""


class _ThreadState(threading.local):
    in_kernel = False
    """A meta kernel is running, and must see meta tensors as what they are."""
    wants_true_meta = False
    """The program itself asked for the meta device, so the result is on no GPU."""
    destination: int | None = None
    """The GPU that a tensor is being moved to."""
    in_composite = False
    """One of torch's composite operators is running, which would update its temporaries in place on a real GPU."""
    in_compiled = False
    """The program gave the running function to torch.compile, whether or not it could be traced."""
    is_generating = False
    """Its loop is memplan's own, which leaps by itself."""
    is_compiling = False
    """AOTAutograd is tracing, and its meta tensors stand for virtual ones."""


thread = _ThreadState()
findings: dict[Finding, None] = {}
"""Of the job that is running, in the order in which they came."""


def found(finding: Finding) -> None:
    findings[finding] = None


def give_up(obstacle: Finding) -> NoReturn:
    found(obstacle)  # in case the job catches the error and carries on another way
    raise CouldNotTellError(obstacle) from None


@contextmanager
def flag(name: str) -> Iterator[None]:
    before = getattr(thread, name)
    setattr(thread, name, True)
    try:
        yield
    finally:
        setattr(thread, name, before)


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


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Its indices, and last its values."""
    with torch._C._DisableTorchDispatch():
        tensor = tensor.detach()
        if tensor.is_sparse:
            return [tensor._indices(), tensor._values()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
