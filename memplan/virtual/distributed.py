"""Collectives on the virtual GPU: one rank of a world whose other ranks do not exist."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload

from memplan.virtual.state import map_leaves


@contextmanager
def fake_process_group(world_size: int) -> Iterator[None]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # It compares shapes with those that the other ranks send, and they send nothing.
    torch.nn.parallel.distributed._verify_param_shape_across_processes = lambda *args, **kwargs: None
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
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

    result = overload(*map_leaves(torch.Tensor, stand_in, args), **kwargs)
    return map_leaves(torch.Tensor, lambda tensor: originals[id(tensor)][1], result)
