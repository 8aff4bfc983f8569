"""The contents of virtual tensors, where they follow from constants alone.

Masks, position ids and a gradient scaler's flags steer the program, so they must be right. Each such storage carries
a recipe, which is only run, on the CPU, if the program asks for the values.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch._ops import OpOverload

from memplan.virtual.log.recorder import allocation_of
from memplan.virtual.state import flag, is_really_meta, map_leaves, tensors_in
from memplan.virtual.values.host import is_hollow

LARGEST_KNOWN_BYTES = 256 * 2**20
_LARGEST_COPIED_BYTES = 16 * 2**20
_DEEPEST_RECIPE = 40
_MOST_FLAGS = 4096
_recipe_numbers = count()


class Recipe:
    """Computes the bytes of one storage, once."""

    def __init__(self, compute: Callable[[], torch.UntypedStorage], depth: int) -> None:
        self.largest_bytes = 0
        """Of the storages that must yet be computed on the way to it."""
        self._compute: Callable[[], torch.UntypedStorage] | None = compute
        self.depth = depth
        self.number = next(_recipe_numbers)

    def storage(self) -> torch.UntypedStorage:
        if self._compute is not None:
            self._storage = self._compute()
            self._compute = None
            self.depth = 0
            self.largest_bytes = 0
        return self._storage


@dataclass(frozen=True, slots=True)
class _View:
    """A tensor as it was at one moment, without keeping its virtual memory alive."""

    recipe: Recipe
    dtype: torch.dtype
    geometry: tuple[Any, ...]

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.geometry)

    def tensor(self) -> torch.Tensor:
        return self.over(self.recipe.storage())


def _view(tensor: torch.Tensor, recipe: Recipe) -> _View:
    return _View(recipe, tensor.dtype, (tensor.storage_offset(), tuple(tensor.shape), tensor.stride()))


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
    return _view(tensor, recipe).tensor() if recipe else None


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
            allocation.recipe = None


def remember(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Set the contents of a new virtual tensor."""
    _set_recipe(tensor, _filled_from(tensor, lambda: values, depth=0))


def fill(tensor: torch.Tensor, value: int) -> None:
    remember(tensor, torch.full((), value, device="cpu"))


def derive(
    operator: OpOverload, args: Any, kwargs: Any, fresh: list[torch.Tensor], written: list[torch.Tensor]
) -> None:
    """Give recipes to what a call made or wrote to. All its operands must be known."""
    inputs = [recipe for tensor in tensors_in([*args, *kwargs.values()]) if (recipe := _recipe(tensor))]
    depth = 1 + max((recipe.depth for recipe in inputs), default=0)
    largest_bytes = max((recipe.largest_bytes for recipe in inputs), default=0)
    frozen = map_leaves(torch.Tensor, _freeze, (args, kwargs))

    def run(thaw: Callable[[_View], torch.Tensor] = _View.tensor) -> list[torch.Tensor]:
        cpu_args, cpu_kwargs = map_leaves(_View, thaw, frozen)
        if cpu_kwargs.get("device") is not None:
            cpu_kwargs["device"] = "cpu"
        return tensors_in([operator(*cpu_args, **cpu_kwargs)])

    if len(written) == 1 and not fresh and (before := _recipe(written[0])):

        def rewritten() -> torch.UntypedStorage:
            storage = _clone(before.storage())
            run(lambda view: view.over(storage) if view.recipe is before else view.tensor())
            return storage

        _set_recipe(written[0], Recipe(rewritten, depth), largest_bytes)
    elif written:
        forget(written)
    else:
        for index, tensor in enumerate(fresh):
            recipe = _filled_from(tensor, lambda index=index: run()[index], depth)  # type: ignore[misc]
            _set_recipe(tensor, recipe, largest_bytes)


def _freeze(tensor: torch.Tensor) -> Any:
    recipe = _recipe(tensor)
    return _view(tensor, recipe) if recipe else tensor.clone()


def _clone(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).clone().untyped_storage()


def _filled_from(tensor: torch.Tensor, compute: Callable[[], torch.Tensor], depth: int) -> Recipe:
    """The CPU kernel may choose other strides than CUDA's, so its result is copied into the virtual tensor's layout."""
    shape = tensor.shape
    strides = tensor.stride()
    dtype = tensor.dtype
    return Recipe(
        lambda: torch.empty_strided(shape, strides, dtype=dtype, device="cpu").copy_(compute()).untyped_storage(), depth
    )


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
