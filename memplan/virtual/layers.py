"""Parameters and activations, module by module."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from memplan.trace import LayerUsage, Role
from memplan.virtual.recorder import Recorder


class LayerTracker:
    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        self._model, self._recorder = model, recorder
        self._names = {module: name for name, module in model.named_modules()}
        self._running: list[str] = []
        self._owners: list[str | None] = []
        """For each allocation, the innermost module whose forward made it."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Global hooks, because a module that has hooks of its own gives up its fast path.
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave, always_call=True):
            yield

    def usage(self) -> tuple[LayerUsage, ...]:
        from fvcore.nn import parameter_count

        parameters, activations = parameter_count(self._model), self._highest_activations()
        return tuple(
            LayerUsage(name, type(module).__name__, parameters.get(name, 0), activations[name])
            for module, name in self._names.items()
        )

    def _enter(self, module: nn.Module, *_: Any) -> None:
        if module in self._names:
            self._assign_owners()
            self._running.append(self._names[module])

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if module in self._names:
            self._assign_owners()
            self._running.pop()

    def _assign_owners(self) -> None:
        is_recomputing = torch._C._current_autograd_node() is not None
        owner = self._running[-1] if self._running and not is_recomputing else None
        self._owners += [owner] * (len(self._recorder.sizes) - len(self._owners))

    def _highest_activations(self) -> Counter[str]:
        self._assign_owners()
        alive: Counter[str] = Counter()
        highest: Counter[str] = Counter()
        for event in self._recorder.events:
            number = max(event, ~event)
            owner, size = self._owners[number], self._recorder.sizes[number]
            if owner is not None and isinstance(size, int) and self._recorder.roles[number] is Role.ACTIVATIONS:
                for name in {"", *accumulate(owner.split("."), lambda parent, child: f"{parent}.{child}")}:
                    alive[name] += size if event >= 0 else -size
                    highest[name] = max(highest[name], alive[name])
        return highest
