"""One rank of a model that `fully_shard` spreads over many GPUs. The caller has set up the process group."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from memplan.findings import Note
from memplan.jobs.job import Job
from memplan.virtual.state import found


def weights_on_meta() -> AbstractContextManager[object]:
    """No rank holds the whole model, so none builds it. Buffers stay real, as they may be tables of positions."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        return None if weight is None or weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    return register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]


def shard(job: Job, compute_dtype: torch.dtype | None) -> tuple[list[nn.Module], bool]:
    """Shard block by block and move to the GPU. Returns the blocks, and whether FSDP does the mixed precision."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = job.model
    # Batch norm refuses half-precision weights beside its fp32 statistics.
    casts = compute_dtype is not None and not any(hasattr(part, "running_mean") for part in model.modules())
    policy = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32) if casts else MixedPrecisionPolicy()
    mesh, blocks = init_device_mesh("cuda", (torch.distributed.get_world_size(),)), _blocks(model)
    for part in (*blocks, model):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    buffers = dict(model.named_buffers())
    model.to_empty(device="cuda")
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            buffer.copy_(buffers[name])
        for weight in model.parameters():
            weight.to_local().normal_(std=0.02)  # type: ignore[attr-defined]
    found(Note.SHARDED(blocks=tuple(Counter(map(_kind, blocks)).most_common())))
    if compute_dtype is not None:
        found(Note.FSDP_CASTS() if casts else Note.FSDP_AUTOCASTS())
    return blocks, casts


def _kind(block: nn.Module) -> str:
    return type(block).__name__.removeprefix("FSDP")


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost repeated modules. One that shares a weight with another part must be left to the root."""
    owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    return [block for block in _repeated(model) if all(owners[id(weight)] == 1 for weight in block.parameters())]


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_listed = isinstance(module, nn.ModuleList | nn.Sequential)
        is_plain_list = type(child) in (nn.ModuleList, nn.Sequential, nn.ModuleDict)
        if is_listed and not is_plain_list and next(child.children(), None) is not None and list(child.parameters()):
            yield child
        else:
            yield from _repeated(child)
