"""A module's call as it was traced, and its repeat: the same results and the same memory, with no operator run."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from memplan.findings import Doubt
from memplan.records.trace import Role
from memplan.virtual.gpu import process
from memplan.virtual.shims import autocast
from memplan.virtual.state import META, found
from memplan.virtual.user_code import here


class Shape(NamedTuple):
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    storage_bytes: int
    requires_grad: bool


@dataclass
class TracedCall:
    """Its bytes are counted from what was alive when the call, or its backward pass, began."""

    allocations: list[object]
    """Each size, and each value that was read back. Two calls did the same if these are equal."""
    results: list[Any]
    structure: pytree.TreeSpec
    rise_bytes: int
    kept: dict[int, int]
    """What outlived the call besides its results: mostly what the backward pass needs."""
    cast_bytes: int
    piece_bytes: int
    backward_rise_bytes: dict[bool, int] = field(default_factory=dict)
    """By whether the gradients were there already."""
    learners: list[Tensor] = field(default_factory=list)
    """The parameters that its backward pass gives gradients."""
    gradients: list[tuple[Tensor, int]] = field(default_factory=list)

    @property
    def needs_backward(self) -> bool:
        return any(isinstance(result, Shape) and result.requires_grad for result in self.results)

    def repeat(self, inputs: list[Tensor]) -> Any:
        _briefly(self.rise_bytes, self.piece_bytes)
        if self.needs_backward:
            made = iter(_Repeat.apply(self, _anchor(), *inputs))
        else:
            made = iter([_tensor(result) for result in self.results if isinstance(result, Shape)])
            if self.cast_bytes:
                autocast.keep_as_cached_cast(_bulk(self.cast_bytes, self.piece_bytes, Role.ACTIVATIONS))
        return self.structure.unflatten(
            [next(made) if isinstance(result, Shape) else result for result in self.results]
        )

    def give_gradients(self) -> None:
        """One of them carries the memory of all, so that the others can be used again in every step."""
        if not self.gradients:
            self.gradients = [(_bulk(0, 0, Role.GRADIENTS, like=p), p.nbytes) for p in self.learners]
        sizes, carrier = [], None
        for learner, (gradient, size_bytes) in zip(self.learners, self.gradients, strict=True):
            if learner.grad is None:
                learner.grad, carrier = gradient, learner
                sizes.append(size_bytes)
        if carrier is not None:
            carrier.grad = _bulk(sum(sizes), max(sizes), Role.GRADIENTS, like=carrier)


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: TracedCall, anchor: Tensor, *inputs: Tensor) -> Any:
        shapes = [result for result in call.results if isinstance(result, Shape)]
        results = list(map(_tensor, shapes))
        ctx.call, ctx.inputs = call, list(map(shape_of, inputs))
        ctx.save_for_backward(_bulk(sum(call.kept.values()), call.piece_bytes, Role.ACTIVATIONS))
        ctx.mark_non_differentiable(
            *(made for made, shape in zip(results, shapes, strict=True) if not shape.requires_grad)
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        call: TracedCall = ctx.call
        if torch.is_grad_enabled():
            found(Doubt.REPEAT_DIFFERENTIATED(here()))
        has_gradients = bool(call.learners) and call.learners[0].grad is not None
        _briefly(
            call.backward_rise_bytes.get(has_gradients) or max(call.backward_rise_bytes.values()), call.piece_bytes
        )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.saved_tensors[0].untyped_storage().allocation = None  # the gradients come as it goes
        call.give_gradients()
        wanted = zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        return (
            None,
            None,
            *(_tensor(shape._replace(storage_bytes=0)) if is_wanted else None for shape, is_wanted in wanted),
        )


def shape_of(tensor: Tensor) -> Shape:
    return Shape(
        tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes(), tensor.requires_grad
    )


@cache
def _anchor() -> Tensor:
    """Stands for all the parameters, which autograd would otherwise visit one by one."""
    with torch._C._DisableTorchDispatch():
        return torch.empty(0, device="cpu", requires_grad=True)


def _tensor(shape: Shape) -> Tensor:
    with torch._C._DisableTorchDispatch():
        tensor = torch.empty_strided(shape.size, shape.strides, dtype=shape.dtype, device=META)
    if shape.storage_bytes > tensor.untyped_storage().nbytes():
        tensor.untyped_storage().resize_(shape.storage_bytes)
    process.gpu.recorder.track(tensor, "a repeated call")
    return tensor


def _bulk(total_bytes: int, piece_bytes: int, role: Role, like: Tensor | None = None) -> Tensor:
    with torch._C._DisableTorchDispatch():
        tensor = (
            torch.empty(0, device=META)
            if like is None
            else torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=META)
        )
    tensor.untyped_storage().allocation = process.gpu.recorder.allocate_bulk(total_bytes, piece_bytes, role)  # type: ignore[attr-defined]
    return tensor


def _briefly(total_bytes: int, piece_bytes: int) -> None:
    process.gpu.recorder.allocate_bulk(max(0, total_bytes), piece_bytes, Role.ACTIVATIONS)
