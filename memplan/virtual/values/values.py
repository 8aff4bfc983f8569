"""The contents of virtual tensors, where they follow from constants alone.

Masks, position ids and a gradient scaler's flags steer the program, so they must be right. Each such storage carries
a recipe, which is only run, on the CPU, if the program asks for the values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload

from memplan.virtual.log.recorder import allocation_of
from memplan.virtual.state import flag, is_really_meta
from memplan.virtual.values.host import is_hollow
from memplan.virtual.values.recipes import Call, Recipe, View, filled_from

LARGEST_KNOWN_BYTES = 256 * 2**20
_LARGEST_COPIED_BYTES = 16 * 2**20
_DEEPEST_RECIPE = 40
_MOST_FLAGS = 4096


def _recipe(tensor: torch.Tensor) -> Recipe | None:
    allocation = allocation_of(tensor)
    return allocation.recipe if allocation else None


def is_known(tensor: torch.Tensor) -> bool:
    if is_really_meta(tensor):
        return _recipe(tensor) is not None and not tensor.requires_grad
    return not tensor.requires_grad and tensor.nbytes <= _LARGEST_COPIED_BYTES and not is_hollow(tensor)


def contents(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's values on the CPU, if they are known."""
    if not is_really_meta(tensor):
        return tensor
    recipe = _recipe(tensor)
    return View.of(tensor, recipe).tensor() if recipe else None


@contextmanager
def unobserved() -> Iterator[None]:
    """For memplan's own work on tensors, outside any kernel. It is not recorded, and sees meta tensors as they are."""
    with torch._C._DisableTorchDispatch(), flag("in_kernel"):
        yield


def is_all(flags: torch.Tensor, value: bool) -> bool:
    """Whether a few flags are known to have this value throughout."""
    is_few = flags.dtype == torch.bool and flags.numel() <= _MOST_FLAGS
    known = contents(flags) if is_few else None
    return known is not None and bool((known == value).all())


def forget(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if allocation := allocation_of(tensor):
            allocation.recipe = allocation.plausible = None


def remember(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Set the contents of a new virtual tensor."""
    _set_recipe(tensor, filled_from(tensor, lambda: values, depth=0))


def fill(tensor: torch.Tensor, value: int) -> None:
    remember(tensor, torch.full((), value, device="cpu"))


def derive(
    operator: OpOverload, args: Any, kwargs: Any, fresh: list[torch.Tensor], written: list[torch.Tensor]
) -> None:
    """Give recipes to what a call made or wrote to. All its operands must be known."""
    call = Call(operator, args, kwargs, _recipe)
    if len(written) == 1 and not fresh and (before := _recipe(written[0])):
        _set_recipe(written[0], call.recipe_after_writing(before), call.largest_bytes)
    elif written:
        forget(written)
    else:
        for index, tensor in enumerate(fresh):
            _set_recipe(tensor, call.recipe_for_result(index, tensor), call.largest_bytes)


def _set_recipe(tensor: torch.Tensor, recipe: Recipe, largest_input_bytes: int = 0) -> None:
    allocation = allocation_of(tensor)
    size_bytes = tensor.untyped_storage().nbytes()
    if allocation is None:
        return
    recipe.largest_bytes = max(size_bytes, largest_input_bytes)
    if recipe.depth < _DEEPEST_RECIPE:
        allocation.recipe = recipe if size_bytes <= LARGEST_KNOWN_BYTES else None
        return
    # A long chain is cut by computing it now, if that is cheap, so that it cannot overflow the stack later.
    cheap_bytes = 2**16 if tensor.is_floating_point() else _LARGEST_COPIED_BYTES
    is_cheap = size_bytes <= cheap_bytes and recipe.largest_bytes <= _LARGEST_COPIED_BYTES
    if is_cheap:
        recipe.storage()
    allocation.recipe = recipe if is_cheap else None
