"""One rank of a world whose other ranks do not exist, and are taken to hold the same as this one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload

from memplan.patching import replace
from memplan.virtual.log.recorder import is_virtual
from memplan.virtual.state import map_leaves, tensors_in
from memplan.virtual.values import values

_ON_LISTS = ("aten::_foreach_", "aten::_fused_")
_MOST_GATHERED_VALUES = 1024
_init_process_group = dist.init_process_group


def join_fake_world(world_size: int, rank: int = 0) -> None:
    """It also works with real CUDA tensors, so a probe can run the same rank."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # It compares shapes with those that the other ranks send, and they send nothing.
    replace(torch.nn.parallel.distributed, _verify_param_shape_across_processes=lambda *args, **kwargs: None)
    _init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


@contextmanager
def fake_process_group(world_size: int) -> Iterator[None]:
    join_fake_world(world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def run_collective(overload: OpOverload, args: Any, kwargs: Any) -> Any:
    """Collectives write into the tensors that they are given, so the fake group can be handed empty ones instead."""
    originals = {}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        host_tensor = torch.empty(0, dtype=tensor.dtype, device="cpu")
        originals[id(host_tensor)] = host_tensor, tensor
        return host_tensor

    if "recv" in overload.name():
        values.forget(tensors_in(args[:1]))
    if "gather" in overload.name() or "scatter" in overload.name():
        _fill_from_peers(tensors_in(args[:1]), tensors_in(args[1:2]), gathers="gather" in overload.name())
    result = overload(*map_leaves(torch.Tensor, stand_in, args), **kwargs)
    return map_leaves(torch.Tensor, lambda tensor: originals[id(tensor)][1], result)


def run_on_shards(overload: OpOverload, args: Any, kwargs: Any) -> Any:
    """An optimizer's element-wise operators on lists of DTensors. DTensor itself takes a minute to plan them."""
    first: Any = args[0][0] if args and isinstance(args[0], list) and args[0] else None
    is_elementwise = (
        overload.name().startswith(_ON_LISTS) and "norm" not in overload.name() and "max" not in overload.name()
    )
    if not is_elementwise or not hasattr(first, "_spec"):
        return NotImplemented
    local_args, local_kwargs = map_leaves(type(first), lambda tensor: tensor._local_tensor, (args, kwargs))
    results = overload(*local_args, **local_kwargs)
    if results is None:
        return None
    return [type(first)(local, whole._spec, requires_grad=False) for local, whole in zip(results, args[0], strict=True)]


def _fill_from_peers(outputs: list[torch.Tensor], inputs: list[torch.Tensor], *, gathers: bool) -> None:
    """Ranks gather each other's sizes before they gather data, so known values must arrive."""
    is_small = len(inputs) == 1 and 0 < inputs[0].numel() <= _MOST_GATHERED_VALUES
    own = values.contents(inputs[0]) if gathers and is_small else None
    for output in filter(is_virtual, outputs):
        if own is None or output.nbytes != output.untyped_storage().nbytes():
            values.forget([output])
        else:
            values.remember(output, own.flatten().repeat(output.numel() // own.numel()).view(output.shape))
