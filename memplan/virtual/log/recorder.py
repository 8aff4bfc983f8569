"""The log of allocations and frees."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from memplan.allocator.pool import Placement
from memplan.kernels import Workspace
from memplan.records.trace import Leap, Origin, Role
from memplan.virtual.log.event_log import EventLog
from memplan.virtual.state import is_really_meta, sparse_parts, tensors_in, thread

ANY_NUMBER = 2**62
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


class Allocation:
    """Memory on the virtual GPU. It hangs on a storage, and logs its own end when the storage dies."""

    __slots__ = ("most_marks", "node", "number", "plausible", "positions", "recipe", "recorder", "shares")

    def __init__(self, recorder: "Recorder", number: int, node: int | None) -> None:
        self.recorder = recorder
        self.number = number
        self.node = node
        """The autograd node whose backward made it, if any."""
        self.recipe: Any = None
        """How to compute its contents, where they are known: a `recipes.Recipe`."""
        self.plausible: Any = None
        """The recipe for what they could well be, where they are not."""
        self.positions: range | None = None
        """The values that its elements can have, if they are indexes."""
        self.most_marks = ANY_NUMBER
        """The most elements that are not zero."""
        self.shares: Any = None
        """For a mask, its `partitions.Share`. For what such masks are made from, its partitions by their geometry."""

    @property
    def device(self) -> int:
        return self.recorder.devices.get(self.number, 0)

    def __del__(self) -> None:
        self.recorder.free(self.number)


def allocation_of(tensor: torch.Tensor) -> Allocation | None:
    """The memory behind a virtual tensor, and None for any other tensor."""
    if not is_really_meta(tensor):
        return None
    if tensor.layout is not torch.strided:
        return None if tensor.is_nested else allocation_of(sparse_parts(tensor)[-1])
    if type(tensor) not in _PLAIN and hasattr(tensor, "__tensor_flatten__"):  # a DTensor, or a quantised weight
        return next(filter(None, map(allocation_of, _inner_tensors(tensor))), None)
    while _is_transformed(tensor):  # by vmap or grad, whose wrappers have no storage
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return getattr(tensor.untyped_storage(), "allocation", None)


def _inner_tensors(wrapper: Any) -> list[torch.Tensor]:
    try:
        return tensors_in(getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0])
    except AttributeError:  # it is still being built
        return []


def is_virtual(tensor: torch.Tensor) -> bool:
    return tensor.is_meta if thread.is_compiling else allocation_of(tensor) is not None


class Recorder:
    def __init__(self) -> None:
        self.sizes: list[int | Workspace] = []
        self.roles: list[Role] = []
        self.operators: list[str] = []
        self.log = EventLog()
        self.events = self.log.events
        self.pieces: dict[int, int] = {}
        """The size of the tensors that each bulk allocation stands for."""
        self.device = 0
        """The GPU that new allocations go to."""
        self.devices: dict[int, int] = {}
        self.used_devices: set[int] = set()
        self.guessed_from = ANY_NUMBER
        """The first allocation after the job was sent down a branch that it may never take."""
        self.unbroken_from = 0
        """The first allocation since turns were last left out."""
        self.role = Role.ACTIVATIONS
        """What new tensors count as, until they are labelled."""
        self.placement: Placement | None = None
        """Where new allocations go, unless that is the default stream."""
        self.placements: dict[int, Placement] = {}
        self.cache_flushes: set[int] = set()
        self.leaps: list[Leap] = []
        self.describe: Callable[[str, torch.Tensor | None], Origin] | None = None
        self.before_allocating: Callable[[], None] | None = None
        self.origins: list[Origin] = []
        self._overwritable: tuple[int, Allocation] | None = None

    def allocate(self, size: int | Workspace, role: Role, operator: str, tensor: torch.Tensor | None = None) -> int:
        if self.before_allocating:
            self.before_allocating()
        number = len(self.sizes)
        if self.describe:
            self.origins.append(self.describe(operator, tensor))
        if self.placement:
            self.placements[number] = self.placement
        if self.device:
            self.devices[number] = self.device
        self.used_devices.add(self.device)
        self.sizes.append(size)
        self.roles.append(role)
        self.operators.append(operator)
        self.log.made(number, size if isinstance(size, int) else 0)
        self._overwritable = None
        return number

    def free(self, number: int) -> None:
        overwritable = self._overwritable
        self._overwritable = None
        is_overwritten = overwritable is not None and overwritable[0] == number
        if overwritable and is_overwritten:
            result = overwritable[1]
            result.number, number = number, result.number
            self.sizes[number] = 0
        self.log.freed(number, never_existed=is_overwritten)

    def allocate_bulk(self, total_bytes: int, piece_bytes: int, role: Role) -> Allocation:
        """Stands for the many tensors that turns which were left out would have kept."""
        number = self.allocate(total_bytes, role, "turns that were left out")
        self.pieces[number] = piece_bytes
        return Allocation(self, number, None)

    def resized(self, old: Allocation, size_bytes: int) -> Allocation:
        self.device = old.device
        return Allocation(self, self.allocate(size_bytes, Role.PARAMETERS, "resize_"), old.node)

    def start_guessing(self) -> None:
        self.guessed_from = min(self.guessed_from, len(self.sizes))

    def note_turns_left_out(self) -> None:
        self.unbroken_from = len(self.sizes)

    def briefly(self, size_bytes: int, operator: str) -> None:
        self.free(self.allocate(size_bytes, Role.WORKSPACE, operator))

    def mark(self) -> int:
        """An empty allocation, by which a moment can be found in a trace."""
        self.free(number := self.allocate(0, Role.WORKSPACE, "mark"))
        return number

    def empty_cache(self) -> None:
        self.cache_flushes.add(self.allocate(0, Role.WORKSPACE, "empty_cache"))

    def track(self, tensor: torch.Tensor, operator: str, node: int | None = None) -> Allocation:
        """Put a meta tensor's storage on the virtual GPU."""
        storage = tensor.untyped_storage()
        allocation = Allocation(self, self.allocate(storage.nbytes(), self.role, operator, tensor), node)
        storage.allocation = allocation  # type: ignore[attr-defined]
        return allocation

    def overwrite_if_freed_next(self, operand: Allocation, result: Allocation) -> None:
        """Count `result` as an in-place update of `operand`, should that be the next thing to die."""
        if self.kind(operand.number) == self.kind(result.number):
            self._overwritable = operand.number, result

    def kind(self, number: int) -> tuple[int | Workspace, Placement | None, int | None]:
        """Equal for two allocations if one can take the other's place."""
        return self.sizes[number], self.placements.get(number), self.devices.get(number)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Label the gradients and the optimizer's state, and credit that state to the module of its weight."""
        self.role = Role.ACTIVATIONS
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.label(tensors_in(parameter.grad for parameter in parameters), Role.GRADIENTS)
        self.label(tensors_in(list(state.values()) for state in optimizer.state.values()), Role.OPTIMIZER_STATE)
        if not self.describe:
            return
        for parameter, state in optimizer.state.items():
            for number in self._numbers_of(tensors_in([parameter])):
                self.credit(tensors_in(state.values()), self.origins[number].module)

    def label(self, tensors: Iterable[torch.Tensor], role: Role) -> None:
        for number in self._numbers_of(tensors):
            self.roles[number] = role

    def credit(self, tensors: Iterable[torch.Tensor], module: str | None) -> None:
        """Name the module of tensors that were made outside it, as its weights and their optimizer state are."""
        for number in self._numbers_of(tensors):
            if self.origins[number].module is None:
                self.origins[number] = self.origins[number]._replace(module=module)

    def _numbers_of(self, tensors: Iterable[torch.Tensor]) -> list[int]:
        return [found.number for found in map(allocation_of, tensors) if found and found.recorder is self]
