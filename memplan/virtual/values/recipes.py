"""A *recipe* computes the contents of one virtual storage on the CPU, and only if someone asks for them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from memplan.virtual.gpu import process
from memplan.virtual.state import map_leaves, tensors_in

_recipe_numbers = count()


class Recipe:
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
class View:
    """A tensor as it was at one moment, without keeping its virtual memory alive."""

    recipe: Recipe
    dtype: torch.dtype
    geometry: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Tensor, recipe: Recipe) -> "View":
        return cls(recipe, tensor.dtype, (tensor.storage_offset(), tuple(tensor.shape), tensor.stride()))

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.geometry)

    def tensor(self) -> Tensor:
        return self.over(self.recipe.storage())


class Call:
    """A call that can be made again on the CPU. `recipe_of` gives None for a tensor that is on the host."""

    def __init__(
        self, operator: OpOverload, args: Any, kwargs: Any, recipe_of: Callable[[Tensor], Recipe | None]
    ) -> None:
        inputs = [recipe for tensor in tensors_in([*args, *kwargs.values()]) if (recipe := recipe_of(tensor))]
        self.depth = 1 + max((recipe.depth for recipe in inputs), default=0)
        self.largest_bytes = max((recipe.largest_bytes for recipe in inputs), default=0)
        self._operator = operator

        def freeze(tensor: Tensor) -> View | Tensor:
            recipe = recipe_of(tensor)
            return View.of(tensor, recipe) if recipe else tensor.clone()

        self._frozen = map_leaves(Tensor, freeze, (args, kwargs))

    def recipe_for_result(self, index: int, result: Tensor) -> Recipe:
        return filled_from(result, lambda: self._run(View.tensor)[index], self.depth)

    def recipe_after_writing(self, before: Recipe) -> Recipe:
        def rewritten() -> torch.UntypedStorage:
            storage = _clone(before.storage())
            self._run(lambda view: view.over(storage) if view.recipe is before else view.tensor())
            return storage

        return Recipe(rewritten, self.depth)

    def _run(self, thaw: Callable[[View], Tensor]) -> list[Tensor]:
        args, kwargs = map_leaves(View, thaw, self._frozen)
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        results = tensors_in([self._operator(*args, **kwargs)])
        process.gpu.host_elements += sum(tensor.numel() for tensor in (*tensors_in(args), *results))
        return results


def filled_from(tensor: Tensor, compute: Callable[[], Tensor], depth: int) -> Recipe:
    """The CPU kernel may choose other strides than CUDA's, so its result is copied into the virtual tensor's layout."""
    shape = tensor.shape
    strides = tensor.stride()
    dtype = tensor.dtype
    return Recipe(
        lambda: torch.empty_strided(shape, strides, dtype=dtype, device="cpu").copy_(compute()).untyped_storage(), depth
    )


def _clone(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).clone().untyped_storage()
