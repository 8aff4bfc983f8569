"""Operators whose result depends on a tensor's contents: `.item()`, copies to the host, and data-dependent shapes."""

from typing import Any

import torch
from torch._ops import OpOverload

from memplan.records.trace import Role
from memplan.virtual.gpu import process
from memplan.virtual.operators.kernel import RULES, in_layout
from memplan.virtual.state import is_really_meta, map_leaves, tensors_in
from memplan.virtual.values import host, selections, values
from memplan.virtual.values.invention import Inventor

aten = torch.ops.aten


def may_read_contents(operator: OpOverload) -> bool:
    is_copy = operator in (aten._to_copy.default, aten.copy_.default)
    return is_copy or torch.Tag.data_dependent_output in operator.tags or _is_shaped_by_data(operator)


def _is_shaped_by_data(operator: OpOverload) -> bool:
    return (torch.Tag.dynamic_output_shape in operator.tags and operator not in RULES) or selections.has_bound(operator)


def reads_contents(operator: OpOverload, args: Any, kwargs: Any) -> bool:
    if operator is aten._to_copy.default:
        return kwargs.get("device") is not None and kwargs["device"].type == "cpu"
    if operator is aten.copy_.default:
        return not is_really_meta(args[0])
    if operator is aten.index.Tensor:
        return any(index.dtype in selections.MASK_DTYPES for index in tensors_in(args[1]))
    return kwargs.get("output_size") is None


def read_back(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run an operator that needs its operands' values."""
    if process.gpu.is_capturing:
        raise RuntimeError(f"{operator} waits for the GPU, which is not permitted while a graph is being captured")
    recorder = process.gpu.recorder
    if not _is_shaped_by_data(operator):
        if staging_bytes := _staging_bytes(operator, args, kwargs):
            recorder.briefly(staging_bytes, str(operator))
        counts = (tensor.numel() for tensor in tensors_in(args) if not tensor.is_floating_point())
        process.gpu.host_elements += sum(count for count in counts if count <= host.LONGEST_LIST)
        cpu_args, cpu_kwargs = map_leaves(torch.Tensor, Inventor.current.read, (args, kwargs))
        is_download = operator is aten._to_copy.default and not values.is_known(args[0])
        if is_download:
            return host.invented_copy(operator, cpu_args[0], cpu_kwargs)
        return operator(*cpu_args, **cpu_kwargs)
    scratch = recorder.allocate(selections.scratch_bytes(operator, args), Role.WORKSPACE, str(operator))
    try:
        return _shaped_by_data(operator, args, kwargs)
    finally:
        recorder.free(scratch)


def _staging_bytes(operator: OpOverload, args: Any, kwargs: Any) -> int:
    """Return what the GPU takes for a moment, before the host gets its answer."""
    on_gpu = [tensor for tensor in tensors_in(args) if is_really_meta(tensor)]
    if operator is aten.equal.default:
        return on_gpu[0].numel()  # a flag for each element
    if operator is aten.allclose.default:
        # Three tensors of numbers (the allowed error, the real one and its absolute value), and four of flags.
        elements = torch.broadcast_shapes(*(tensor.shape for tensor in on_gpu)).numel()
        return elements * (3 * on_gpu[0].element_size() + 4)
    if dtype := _type_cast_on_gpu(operator, args, kwargs):
        return on_gpu[0].numel() * dtype.itemsize
    # A tensor with gaps is gathered before it travels.
    return max((tensor.nbytes for tensor in on_gpu if torch.empty_like(tensor).stride() != tensor.stride()), default=0)


def _type_cast_on_gpu(operator: OpOverload, args: Any, kwargs: Any) -> torch.dtype | None:
    """The host changes the type of what it downloads, unless it must not wait."""
    if operator is aten._to_copy.default:
        source = args[0]
        dtype = kwargs.get("dtype") or source.dtype
        is_non_blocking = kwargs.get("non_blocking")
    elif operator is aten.copy_.default:
        target, source, *options = args
        dtype = target.dtype
        is_non_blocking = any(options)
    else:
        return None
    return dtype if is_non_blocking and dtype != source.dtype else None


def _shaped_by_data(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    if (
        operator.namespace == "aten"
        and operator is not aten._pack_padded_sequence.default
        and all(map(values.is_known, tensors_in([*args, *kwargs.values()])))
        and not (selections.has_bound(operator) and process.gpu.varying_selections.is_bounded_here())
    ):
        cpu_args, cpu_kwargs = map_leaves(torch.Tensor, values.contents, (args, kwargs))
        return map_leaves(torch.Tensor, lambda result: _upload(result, operator), operator(*cpu_args, **cpu_kwargs))
    return selections.largest_result(operator, args, kwargs)


def _upload(result: torch.Tensor, operator: OpOverload) -> torch.Tensor:
    tensor = in_layout(result, torch.contiguous_format)
    process.gpu.recorder.track(tensor, str(operator))
    values.remember(tensor, result)
    return tensor
