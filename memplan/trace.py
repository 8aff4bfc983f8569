"""The record of what a workload allocates and frees, in order. It holds nothing of any one card's allocator."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from memplan.workspaces import Workspace

NOTHING = -1
"""In a handover, stands for no allocation."""


class Role(StrEnum):
    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer_state"
    ACTIVATIONS = "activations"
    WORKSPACE = "workspace"

    @property
    def grows_with_batch(self) -> bool:
        return self is Role.ACTIVATIONS


class Portability(StrEnum):
    """Which other cards a trace is also true for."""

    ANY_CARD = "any card"
    SAME_ATTENTION = "cards with the same attention kernels"
    SAME_CARD = "this card only"


class SizeLimit(NamedTuple):
    """A quantity that a kernel cannot take past a bound, however much memory there is."""

    operator: str
    unit: str
    bound: int
    used: int


@dataclass(frozen=True)
class Trace:
    """Allocations are numbered from 0. An event is `n` when number `n` is made, and `~n` when it is freed."""

    batch_size: int
    sizes: list[int | Workspace]
    roles: list[Role]
    warm_up: list[int]
    """Moving the model to the GPU, and the first steps, which create the optimizer's state."""
    steady_step: list[int]
    """One later step. A long run repeats it."""
    handovers: list[tuple[int, int]]
    """`(new, old)`: the steady step leaves `new` alive, and its next repeat frees that where this one freed `old`."""
    size_limits: list[SizeLimit] = field(default_factory=list)
    portability: Portability = Portability.ANY_CARD
    sample: str = ""
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    """Reasons why the real job could need more than this. With any of them, the verdict is never `fits`."""
    layers: tuple["LayerUsage", ...] = ()

    @property
    def broken_limit(self) -> SizeLimit | None:
        return next((limit for limit in self.size_limits if limit.used > limit.bound), None)


@dataclass(frozen=True)
class LayerUsage:
    """One module with its children. `activation_bytes` is the most that tensors made in its forward hold at once."""

    name: str
    type: str
    parameters: int
    activation_bytes: int
