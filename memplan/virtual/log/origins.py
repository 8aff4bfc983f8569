"""Says where each allocation comes from: the phase of the step, the module and the user's line."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from memplan.records.trace import Origin, Phase, Role
from memplan.virtual.log.recorder import Recorder
from memplan.virtual.user_code import user_lines


class OriginTracker:
    def __init__(self, recorder: Recorder, untraced: Callable[[], AbstractContextManager[Any]]) -> None:
        self._recorder = recorder
        self._untraced = untraced
        self._names: dict[int, str] = {}
        self._running: list[str] = []
        self._first_nodes: list[int] = []
        self._node_owners: list[str | None] = []
        """The module that made the autograd nodes from each of `_first_nodes` on."""
        self._has_started = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._recorder.describe = self._describe
        # Global hooks, because a module that has hooks of its own gives up its fast path.
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave, always_call=True):
            yield

    def name_modules(self, model: nn.Module) -> None:
        self._names.update({id(part): name for name, part in model.named_modules() if id(part) not in self._names})

    def _describe(self, operator: str, tensor: torch.Tensor | None) -> Origin:
        node = torch._C._current_autograd_node()
        module = self._running[-1] if self._running else None
        if node is not None:
            index = bisect_right(self._first_nodes, node._sequence_nr())
            phase = Phase.BACKWARD
            module = module or (self._node_owners[index - 1] if index else None)
        elif self._recorder.role is Role.WORKSPACE:
            phase = Phase.OPTIMIZER
        else:
            phase = Phase.FORWARD if self._has_started else Phase.SETUP
        shape = "" if tensor is None else f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        return Origin(operator, phase, module, shape, user_lines())

    def _enter(self, module: nn.Module, *_: Any) -> None:
        if _counts(module):
            with self._untraced():
                self._begin(module)

    def _begin(self, module: nn.Module) -> None:
        if id(module) not in self._names and not self._running:
            self.name_modules(module)
        self._running.append(self._names.get(id(module), self._running[-1] if self._running else ""))
        self._recorder.credit([*module.parameters(recurse=False), *module.buffers(recurse=False)], self._running[-1])
        self._has_started = self._has_started or bool(self._recorder.events)
        self._mark_nodes()

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if _counts(module) and self._running:
            self._running.pop()
            self._mark_nodes()

    def _mark_nodes(self) -> None:
        self._first_nodes.append(torch.autograd._get_sequence_nr())
        self._node_owners.append(self._running[-1] if self._running else None)


def _counts(module: nn.Module) -> bool:
    """A loss or a transform that is called by itself is no part of a model."""
    return not type(module).__module__.startswith(("torch.nn.modules.loss", "torchvision.transforms"))
