"""The dispatch mode through which every operator of the program passes."""

from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from memplan.findings import Doubt, Obstacle
from memplan.records.attempt import Values
from memplan.records.trace import Role
from memplan.records.work import WAIT
from memplan.virtual.dispatch.composites.registry import CUDA_COMPOSITES, run_composite
from memplan.virtual.dispatch.distributed import run_collective, run_on_shards
from memplan.virtual.dispatch.sparse import MAKERS, run_sparse
from memplan.virtual.gpu import index_of, process
from memplan.virtual.log.recorder import allocation_of, is_virtual
from memplan.virtual.operators.kernel import RULES, Action, CallPlan, Fresh, Given, Kernel
from memplan.virtual.operators.python_kernels import python_kernel
from memplan.virtual.operators.schema import Operator, describe, settings
from memplan.virtual.operators.work.calls import calls_of, without_kernel
from memplan.virtual.operators.work.products import tf32_switches
from memplan.virtual.state import META, Sense, found, give_up, is_really_meta, map_leaves, tensors_in, thread
from memplan.virtual.values import host, plausible, positions, readback, selections, values
from memplan.virtual.values.checks import CHECKS

aten = torch.ops.aten

# Under a dispatch mode, autograd and composite operators call these where they would otherwise work in place.
_IN_PLACE_WITHOUT_A_MODE = {
    aten.add.Tensor,
    aten.index_add.default,
    aten.index_put.default,
    aten.scatter.src,
    aten.scatter_add.default,
}
# They leave a gradient scaler's flag at "no overflow" and its scale as it is, so that every step is taken.
_KEEP_CONTENTS = {aten._amp_foreach_non_finite_check_and_unscale_.default}
# Data is taken to be finite and valid, so that guards against NaN, and torch's own checks, need no invented answer.
_FOR_SOUND_DATA = {
    aten.isnan.default: False,
    aten.isinf.default: False,
    aten._is_all_true.default: True,
    aten._is_any_true.default: False,
}
# One operand settles these. It is how a generation ends at its greatest length, whatever tokens it has drawn.
_DECIDED_BY = {aten.bitwise_or.Tensor: True, aten.bitwise_and.Tensor: False}
# They take only a shape or a type from their operand, and make masks, labels and counters.
_FILLED_WITH = {
    **dict.fromkeys((aten.ones_like.default, aten.new_ones.default), True),
    **dict.fromkeys((aten.zeros_like.default, aten.new_zeros.default), False),
}
_COSTLY = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution}
_MOST_COSTLY_ELEMENTS = 2**12
_FEWEST_TYPICAL_DRAWS = 2**10
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_MOST_PLANS = 200_000

_plans: dict[Any, CallPlan | None] = {}
_may_read_contents = cache(readback.may_read_contents)


class VirtualDispatch(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the guard against torch.compile would double the cost of each call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(_is_wrapper, types)):
            with self:  # given NotImplemented, the wrapper comes back with the plain tensors within it
                return run_on_shards(func, args, kwargs or {})
        operator = describe(func)
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE_MODE):  # DTensor works out the shapes of its results in it
            return func(*args, **kwargs)
        if operator.is_composite or func in CUDA_COMPOSITES:
            with self:
                return run_composite(func, *args, **kwargs)
        if _is_sparse_on_gpu(func, args, kwargs):
            with self:
                return run_sparse(func, args, kwargs)
        if operator.is_custom and (kernel := _kernel_to_follow(func, args, kwargs)):
            position = process.gpu.work.position
            with self:
                result = kernel(*args, **kwargs)
            # A kernel that only allocates leaves its work to a native library, which is not seen.
            return result if process.gpu.work.has_kernel_since(position) else _logged(operator, args, kwargs, result)
        if operator.is_view:
            process.gpu.log_work(without_kernel(func))
        thread.in_kernel = True
        try:
            return func(*args, **kwargs) if operator.is_view else _route(operator, args, kwargs)
        finally:
            thread.in_kernel = False


def _is_sparse_on_gpu(overload: Any, args: Any, kwargs: Any) -> bool:
    if overload not in MAKERS and not any(isinstance(a, torch.Tensor) and a.layout is not torch.strided for a in args):
        return False
    device = kwargs.get("device")
    is_upload = overload is aten._to_copy.default and device is not None and device.type != "cpu"
    return not thread.in_kernel and (is_upload or any(map(is_virtual, tensors_in(args))))


def _kernel_to_follow(overload: Any, args: Any, kwargs: Any) -> Any:
    is_on_gpu = any(map(is_virtual, tensors_in([*args, *kwargs.values()])))
    return python_kernel(overload) if is_on_gpu and overload not in RULES and not thread.in_kernel else None


@cache
def _is_wrapper(kind: type[torch.Tensor]) -> bool:
    return hasattr(kind, "__tensor_flatten__")


def _route(operator: Operator, args: Any, kwargs: Any) -> Any:
    tensors = tensors_in([*args, *kwargs.values()] if kwargs else args)
    device = kwargs.get("device")
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    if process.gpu.sensed is not None:
        _sense(operator, args, kwargs)
    if not _involves_gpu(tensors, device, kwargs):
        process.gpu.log_work(without_kernel(operator.overload, on_host=True))
        process.gpu.host_elements += sum(tensor.numel() for tensor in tensors if not host.is_hollow(tensor))
        if not any(map(is_really_meta, tensors)) and device != META:
            return host.run_weightless(operator, selections.as_on_gpu(operator.overload, args), kwargs, tensors)
        return operator.overload(*args, **kwargs)
    process.gpu.recorder.device = _device_for(tensors, device)
    if operator.overload.namespace == "c10d":
        return _logged(operator, args, kwargs, run_collective(operator.overload, args, kwargs))
    if _may_read_contents(operator.overload) and readback.reads_contents(operator.overload, args, kwargs):
        result = readback.read_back(operator.overload, args, kwargs)
        process.gpu.log_work(WAIT)
        return _logged(operator, args, kwargs, result)
    if device is not None:
        if device.type == "cpu":
            return operator.overload(*args, **kwargs)
        kwargs = {**kwargs, "device": META}
    try:
        if operator.changes_geometry or operator.has_out:
            return _run_resizing(operator, args, kwargs)
        return _run_planned(operator, args, kwargs, tensors)
    except (RuntimeError, AttributeError) as error:
        if operator.overload.namespace == "aten" and not isinstance(error, NotImplementedError | AttributeError):
            raise
        give_up(Obstacle.NO_META_KERNEL(operator=operator.name))


def _logged(operator: Operator, args: Any, kwargs: Any, result: Any) -> Any:
    """Log the work of a call that has no plan, and return its result."""
    process.gpu.log_work(calls_of(operator.overload, args, kwargs, result))
    return result


def _sense(operator: Operator, args: Any, kwargs: Any) -> None:
    overload = operator.overload
    if operator.is_random:
        process.gpu.sense(Sense.DRAWN)
        return
    only_copies = overload in (aten._to_copy.default, aten.copy_.default)
    if only_copies or not (_may_read_contents(overload) and readback.reads_contents(overload, args, kwargs)):
        return
    is_on_gpu = any(map(is_virtual, tensors_in(args)))
    if not (is_on_gpu and selections.has_bound(overload) and process.gpu.varying_selections.is_bounded_here()):
        process.gpu.sense(Sense.CONTENTS)


def _involves_gpu(tensors: list[torch.Tensor], device: torch.device | None, kwargs: Any) -> bool:
    if device is not None and device.type == "cuda":
        return True
    # Python code sees virtual tensors as CUDA ones, so when it says "meta" it means it. C++ code that copies the
    # options of a virtual tensor says "meta" too, but unlike Python's bindings it leaves pin_memory unset.
    if device == META and (thread.wants_true_meta or kwargs.get("pin_memory") is not None):
        return False
    if any(map(is_virtual, tensors)):
        return True
    return device == META and not any(map(is_really_meta, tensors))


def _device_for(tensors: list[torch.Tensor], device: torch.device | None) -> int:
    """C++ code that copies a virtual tensor's options names no GPU, and means the one that it is working on."""
    recorder = process.gpu.recorder
    if thread.destination is not None:
        return thread.destination
    if device is not None and device.type == "cuda":
        return index_of(device)
    operand = next(filter(None, map(allocation_of, tensors)), None) if len(recorder.used_devices) > 1 else None
    return operand.device if operand else recorder.device


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, is_really_meta(value)
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    # 1, 1.0 and True are equal as keys, but give results of different types.
    return type(value), value if not isinstance(value, torch.Generator) else None


def _run_planned(operator: Operator, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
    overload = operator.overload
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in tensors):
        give_up(Obstacle.SPARSE_TENSOR(operator=operator.name))
    if operator.is_custom and overload not in RULES:
        found(Doubt.CUSTOM_OPERATOR(operator=operator.name))
    if not operator.is_checked and overload not in RULES:
        process.gpu.unchecked_operators.add(str(overload.overloadpacket))
    if overload.overloadpacket in _COSTLY and any(is_really_meta(t) and not is_virtual(t) for t in tensors):
        raise RuntimeError(f"{operator.name} was given a meta tensor: a weight that never reached the GPU")
    if overload in CHECKS:
        CHECKS[overload](*args)
    # A rate that changes with every step would otherwise be planned anew each time.
    sized = [float if type(arg) is float else arg for arg in args] if operator.is_pointwise else args
    switches = settings(), operator.is_pointwise or tf32_switches()
    key = overload, _signature(sized), tuple(kwargs), _signature(list(kwargs.values())), switches
    if key not in _plans:
        if len(_plans) > _MOST_PLANS:
            _plans.clear()
        _plans[key] = Kernel(overload, args, kwargs).plan()
    plan = _plans[key]
    if plan is None:
        return _run_resizing(operator, args, kwargs)
    process.gpu.log_work(plan.calls)
    fresh = _carry_out(plan, operator.name)
    if plan.flat:
        result = fresh[0]
    else:
        result = map_leaves(Fresh | Given, lambda p: (fresh if isinstance(p, Fresh) else tensors)[p.index], plan.result)
    _follow_contents(operator, args, kwargs, tensors, result)
    if overload in _IN_PLACE_WITHOUT_A_MODE and isinstance(args[0], torch.Tensor):  # `torch.add` takes a number too
        _allow_overwrite(args[0], result)
    return result


def _carry_out(plan: CallPlan, name: str) -> list[torch.Tensor]:
    gpu = process.gpu
    recorder = gpu.recorder
    node = _current_node()
    fresh = []
    scratch = []
    for action, subject in plan.actions:
        if action is Action.OUTPUT:
            shape, strides, dtype, storage_bytes = subject
            fresh.append(torch.empty_strided(shape, strides, dtype=dtype, device=META))
            if storage_bytes:
                fresh[-1].untyped_storage().resize_(storage_bytes)
            recorder.track(fresh[-1], name, node)
            if dtype is torch.bfloat16 and not gpu.usage.bf16:
                gpu.uses(bf16=True)
        elif action is Action.SCRATCH:
            scratch.append(recorder.allocate(subject, Role.WORKSPACE, name))
        elif action is Action.RELEASE:
            recorder.free(scratch.pop())
        else:
            gpu.load_library(subject, in_backward=node is not None)
    while scratch:
        recorder.free(scratch.pop())
    if not recorder.log.is_quiet or any(limit.used > limit.bound for limit in plan.size_limits):
        gpu.size_limits += plan.size_limits
    return fresh


def _current_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def _follow_contents(operator: Operator, args: Any, kwargs: Any, tensors: list[torch.Tensor], result: Any) -> None:
    if operator.overload in _KEEP_CONTENTS:
        return
    if operator.overload in _FOR_SOUND_DATA and not values.is_known(args[0]):
        values.fill(result, _FOR_SOUND_DATA[operator.overload])
        return
    written = operator.written(args, kwargs) if operator.writes else []
    selections.follow_marks(operator.overload, args, result, written)
    positions.follow(operator.overload, args, kwargs, result, written)
    if all(map(values.is_known, tensors)) and _is_worth_knowing(operator, result):
        values.derive(operator.overload, args, kwargs, [] if written else tensors_in([result]), written)
    elif operator.overload in _FILLED_WITH:
        values.fill(result, _FILLED_WITH[operator.overload])
    elif operator.overload in _DECIDED_BY and any(values.is_all(t, _DECIDED_BY[operator.overload]) for t in tensors):
        values.fill(result, _DECIDED_BY[operator.overload])
    elif process.gpu.values is Values.PLAIN:
        values.forget(written)
    else:
        plausible.follow(operator, args, kwargs, result, written)


def _is_worth_knowing(operator: Operator, result: Any) -> bool:
    if not (operator.is_random or operator.overload.overloadpacket in _COSTLY):
        return True
    elements = sum(tensor.numel() for tensor in tensors_in([result]))
    if not operator.is_random:
        return elements <= _MOST_COSTLY_ELEMENTS
    # A few draws say nothing about the next ones, but a mask from many selects about as much every time.
    return process.gpu.draws_are_data and elements >= _FEWEST_TYPICAL_DRAWS and not process.gpu.is_building()


def _allow_overwrite(operand: torch.Tensor, result: torch.Tensor) -> None:
    old = allocation_of(operand)
    new = allocation_of(result)
    if old is None or new is None or operand.stride() != result.stride():
        return
    # A sum of gradients overwrites one that an earlier node made, unless it is a view. A formula's own sums do not.
    overwrites_gradient = new.node is not None and not operand._is_view()
    is_sum = process.gpu.recorder.operators[new.number] == "aten.add.Tensor"
    if thread.in_composite or (overwrites_gradient and not (is_sum and old.node == new.node)):
        process.gpu.recorder.overwrite_if_freed_next(old, new)


def _run_resizing(operator: Operator, args: Any, kwargs: Any) -> Any:
    """The slow path, for calls that may resize their operands or return a mix of views and new tensors."""
    recorder = process.gpu.recorder
    result = operator.overload(*args, **kwargs)
    written = operator.written(args, kwargs)
    selections.follow_marks(operator.overload, args, result, written)
    positions.follow(None, args, kwargs, result, written)
    if operator.has_out:
        values.forget(written)
    for tensor in filter(is_really_meta, [*written, *tensors_in([result])]):
        allocation = allocation_of(tensor)
        if allocation is None or allocation.recorder.sizes[allocation.number] != tensor.untyped_storage().nbytes():
            recorder.track(tensor, operator.name, _current_node())
    return _logged(operator, args, kwargs, result)
