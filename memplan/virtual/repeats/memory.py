"""Decides which calls of modules and optimizers are traced, and which are answered from memory.

A call is repeated only after it was twice seen to do the same, with the same arguments and the same state, and to
have no effect but its results. It is traced again now and then, in case it hangs on something that nobody watches.
"""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from memplan.findings import Doubt
from memplan.patching import wrap
from memplan.records.trace import Role
from memplan.virtual.gpu import process
from memplan.virtual.log.recorder import allocation_of, is_virtual
from memplan.virtual.operators.schema import is_in_backward, settings
from memplan.virtual.repeats import module_state
from memplan.virtual.repeats.calls import TracedCall, shape_of
from memplan.virtual.repeats.module_state import ModuleState
from memplan.virtual.shims import autocast
from memplan.virtual.state import give_up, is_really_meta, thread
from memplan.virtual.user_code import here
from memplan.virtual.values import values

# The allocator should see the first steps as they came, however much they repeat.
_FEWEST_EVENTS, _FEWEST_TRACINGS = 20_000, 4
_MOST_EVENTS = 150_000
_FEWEST_ALLOCATIONS, _MOST_VARIANTS = 4, 5_000
_FIRST_CHECK, _LAST_INTERVAL = 64, 2048
_CALLS_BETWEEN_WRITES = 64
_UNREPEATABLE_TRIES = 6
_OPTIMIZER_PIECE_BYTES = 2**24
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass
class _Variant:
    call: TracedCall | None = None
    """The last two tracings were like this one."""
    latest: TracedCall | None = None
    repeats: int = 0
    next_check: int = _FIRST_CHECK
    trusted_since: int = 0


@dataclass
class _Model:
    state: ModuleState = field(default_factory=ModuleState)
    variants: dict[object, _Variant] = field(default_factory=dict)
    tracings: int = 0
    failures: int = 0
    reads_values: bool = False


class Repeats:
    def __init__(self, on_repeat: Callable[[], None], *, is_on: bool = True) -> None:
        self.is_on = is_on
        self._on_repeat, self._recorder = on_repeat, process.gpu.recorder
        self._models: WeakKeyDictionary[nn.Module, _Model] = WeakKeyDictionary()
        self._steps: dict[object, list[int]] = {}
        self._in_backward: list[tuple[TracedCall, list[nn.Parameter], bool, int]] = []
        self._is_inside = self._has_repeated = False
        self._calls = self._era = 0

    def install(self) -> None:
        module_state.install()
        wrap(nn.Module, "__call__", self._call)
        wrap(torch.autograd, "backward", self._backward)
        wrap(torch.autograd, "grad", self._grad)
        # No profiler listens, and the marks that optimizers leave for one would be a sixth of a repeated step.
        wrap(torch.autograd.profiler.record_function, "__enter__", lambda _, mark: mark)
        wrap(torch.autograd.profiler.record_function, "__exit__", lambda *_: None)
        with_hooks = torch.optim.Optimizer.profile_hook_step
        torch.optim.Optimizer.profile_hook_step = staticmethod(  # type: ignore[assignment, method-assign]
            lambda step: with_hooks(wraps(step)(lambda *args, **kwargs: self._step(step, *args, **kwargs)))
        )

    def check_all_again(self) -> None:
        self._era += 1

    def keep_log_short(self) -> None:
        log = self._recorder.log
        self._calls += 1
        if len(self._recorder.used_devices) > 1:
            log.be_complete()
        elif not log.is_quiet and len(log.events) > _MOST_EVENTS:
            log.be_quiet()
        elif log.is_quiet and self._calls % _CALLS_BETWEEN_WRITES == 0:
            log.write_what_lasts(len(self._recorder.sizes))

    def _call(self, original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or not self.is_on or thread.is_compiling or is_in_backward() or process.gpu.is_capturing:
            return original(module, *args, **kwargs)
        if thread.is_generating or _saved_tensors_are_handled():
            return original(module, *args, **kwargs)
        model = self._models.get(module) or self._models.setdefault(module, _Model())
        if model.failures >= _UNREPEATABLE_TRIES and not torch.distributed.is_initialized():
            return original(
                module, *args, **kwargs
            )  # its parts may yet repeat, unless a wrapper waits for their gradients
        self.keep_log_short()
        leaves, structure = pytree.tree_flatten((args, kwargs))
        inputs, state = [leaf for leaf in leaves if isinstance(leaf, Tensor)], model.state.of(module)
        key = state, structure, _modes(), *(_signature(leaf, model.reads_values) for leaf in leaves)
        if len(model.variants) > _MOST_VARIANTS:
            model.variants.clear()
        variant = model.variants.get(key) or model.variants.setdefault(key, _Variant())
        if variant.call and self._may_repeat(model, variant, variant.call):
            self._has_repeated = True
            variant.repeats += 1
            self._recorder.log.be_quiet()
            self._on_repeat()
            return variant.call.repeat(inputs)
        if not variant.repeats and len(self._recorder.events) < _MOST_EVENTS:
            self._recorder.log.be_complete()
        del leaves
        result, call = self._traced(lambda: original(module, *args, **kwargs), model, inputs)
        is_pure = call is not None and not model.state.has_hooks and model.state.of(module) == state
        self._learn(model, variant, call if is_pure else None)
        return result

    def _may_repeat(self, model: _Model, variant: _Variant, call: TracedCall) -> bool:
        log = self._recorder.log
        is_due = variant.repeats >= variant.next_check or variant.trusted_since != self._era
        is_early = not log.was_quiet and (len(log.events) < _FEWEST_EVENTS or model.tracings < _FEWEST_TRACINGS)
        is_understood = bool(call.backward_rise_bytes) or not call.needs_backward
        return is_understood and not (is_due or is_early) and len(self._recorder.used_devices) == 1

    def _learn(self, model: _Model, variant: _Variant, call: TracedCall | None) -> None:
        before, variant.latest = variant.latest, call
        is_same = before is not None and call is not None and before.allocations == call.allocations
        # What the earlier one kept must be gone by now, or else the module is collecting it.
        has_let_go = before is not None and not any(number in self._recorder.log.live for number in before.kept)
        if not is_same:
            variant.call = None
        elif before and (has_let_go or variant.call) and (before.backward_rise_bytes or not before.needs_backward):
            variant.call = variant.call or before
        variant.next_check = variant.repeats + min(max(variant.repeats, _FIRST_CHECK), _LAST_INTERVAL)
        variant.trusted_since = self._era
        model.tracings += 1
        model.failures = model.failures + 1 if call is None else 0

    def _traced(self, run: Callable[[], Any], model: _Model, inputs: list[Tensor]) -> tuple[Any, TracedCall | None]:
        gpu, log = process.gpu, self._recorder.log
        first, start_bytes, log.recent_highest_bytes = len(self._recorder.sizes), log.live_bytes, 0
        reads: list[object] = []
        draws, gpu.reads, self._is_inside = _draws(), reads, True
        versions = [tensor._version for tensor in inputs if not tensor.is_inference()]
        try:
            result = run()
        finally:
            gpu.reads, self._is_inside = None, False
        log.note_height()
        model.reads_values |= bool(reads)
        sizes = self._recorder.sizes[first:]
        leaves, structure = pytree.tree_flatten(result)
        made = {id(leaf): allocation_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)}
        numbers = {allocation.number for allocation in made.values() if allocation and allocation.number >= first}
        is_plain = all(
            _is_fresh(leaf, first) if isinstance(leaf, Tensor) else isinstance(leaf, _PLAIN) for leaf in leaves
        )
        is_untouched = versions == [tensor._version for tensor in inputs if not tensor.is_inference()]
        if len(sizes) < _FEWEST_ALLOCATIONS or not (is_plain and is_untouched) or draws != _draws():
            return result, None
        results, seen = [], set()
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                storage = leaf.untyped_storage()._cdata
                results.append(shape_of(leaf)._replace(storage_bytes=0) if storage in seen else shape_of(leaf))
                seen.add(storage)
            else:
                results.append(leaf)
        kept = {
            number: log.live[number]
            for number in range(first, first + len(sizes))
            if log.live.get(number) and number not in numbers
        }
        casts = {allocation.number for allocation in map(allocation_of, autocast.cached_casts()) if allocation}
        call = TracedCall(
            allocations=[*sizes, *reads, *(leaf for leaf in leaves if not isinstance(leaf, Tensor))],
            results=results,
            structure=structure,
            rise_bytes=log.recent_highest_bytes - start_bytes,
            kept=kept,
            cast_bytes=sum(size for number, size in kept.items() if number in casts),
            piece_bytes=max(size for size in (1, *sizes) if isinstance(size, int)),
        )
        if call.needs_backward:
            self._watch_backward(call, model.state.parameters, leaves)
        elif kept.keys() - casts:
            return result, None
        else:
            call.kept = {}
        return result, call

    def _watch_backward(self, call: TracedCall, parameters: list[nn.Parameter], results: list[Any]) -> None:
        def begin(gradient: Tensor) -> None:
            if not any(call is other for other, *_ in self._in_backward):
                has_gradients = any(parameter.grad is not None for parameter in parameters)
                self._in_backward.append((call, parameters, has_gradients, self._recorder.log.live_bytes))

        for result in results:
            if isinstance(result, Tensor) and result.requires_grad:
                module_state.own_hook(result, begin)

    def _backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if is_in_backward():
            return original(*args, **kwargs)
        if kwargs.get("create_graph") or any(args[3:4]) or kwargs.get("inputs"):
            return self._grad(original, *args, **kwargs)
        log = self._recorder.log
        log.recent_highest_bytes = 0
        original(*args, **kwargs)
        log.note_height()
        for call, parameters, has_gradients, start_bytes in self._in_backward:
            call.backward_rise_bytes[has_gradients] = log.recent_highest_bytes - start_bytes
            call.gradients = []
            call.learners = [
                parameter for parameter in parameters if parameter.requires_grad and parameter.grad is not None
            ]
        return self._in_backward.clear()

    def _grad(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A repeat has no graph to differentiate. The run is then made again without any."""
        if self._has_repeated and self.is_on and not self._is_inside and not is_in_backward():
            give_up(Doubt.REPEAT_DIFFERENTIATED(here()))
        self.is_on &= self._is_inside or is_in_backward()
        return original(*args, **kwargs)

    def _step(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Only torch's own optimizers are known to do the same in every step."""
        is_torchs = original.__module__.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)
        if not (is_torchs and self._has_repeated) or kwargs.keys() - {"closure"}:
            return original(optimizer, *args, **kwargs)
        closure, loss = kwargs.get("closure") or next(iter(args), None), None
        if closure:
            with torch.enable_grad():
                loss = closure()
        groups, log = optimizer.param_groups, self._recorder.log
        learning = bytes([parameter.grad is not None for group in groups for parameter in group["params"]])
        rises = self._steps.setdefault((id(optimizer), len(optimizer.state), learning), [])
        if len(rises) >= 2 and log.is_quiet:
            self._recorder.allocate_bulk(rises[-1], _OPTIMIZER_PIECE_BYTES, Role.WORKSPACE)
            self._recorder.skips_labels = True
            return loss
        start_bytes = log.recent_highest_bytes = log.live_bytes
        original(optimizer)
        log.note_height()
        rises.append(log.recent_highest_bytes - start_bytes)
        return loss


def _saved_tensors_are_handled() -> bool:
    """By a checkpoint or an offloader, which must be given the true ones."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _modes() -> object:
    autocasts = torch.is_autocast_enabled("cuda") and (torch.get_autocast_dtype("cuda"), bool(autocast.cached_casts()))
    switches = torch.backends.cuda
    attention = switches.flash_sdp_enabled(), switches.mem_efficient_sdp_enabled(), switches.cudnn_sdp_enabled()
    return torch.is_grad_enabled(), autocasts, attention, settings(), process.gpu.recorder.placement


def _signature(leaf: Any, with_values: bool) -> object:
    """For a model that looks at values, masks and lengths count by their sum."""
    if not isinstance(leaf, Tensor):
        return leaf if isinstance(leaf, _PLAIN) else object()
    if type(leaf) not in (Tensor, nn.Parameter) or leaf.layout is not torch.strided:
        return object()
    layout = leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad, is_virtual(leaf)
    # A scalar on the host, such as a denoiser's time, is read by `item`, which is heard. A list of lengths may not be.
    if (with_values or (leaf.dim() and not is_really_meta(leaf))) and values.is_known(leaf):
        with values.unobserved():
            known = values.contents(leaf)
            assert known is not None
            if known.dim() <= 1 and (not known.is_floating_point() or known.numel() == 1):
                return layout, known.sum().item()
            return layout, int(known.count_nonzero())
    return layout


def _is_fresh(tensor: Tensor, first_number: int) -> bool:
    allocation = allocation_of(tensor) if type(tensor) is Tensor else None
    return allocation is not None and allocation.number >= first_number and not values.is_known(tensor)


def _draws() -> object:
    """A call that draws a random number on the host may choose a size or a layer by it."""
    numpy = sys.modules.get("numpy")
    with torch._C._DisableTorchDispatch():
        of_torch = torch.default_generator.get_state().numpy().tobytes()
    return random.getstate(), of_torch, numpy and numpy.random.get_state()[2]
