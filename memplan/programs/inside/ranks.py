"""Makes a distributed program run as its first rank alone, in a world of the size that it asks for."""

import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from memplan.jobs.data_parallel import FirstBuckets
from memplan.virtual.distributed import join_fake_world
from memplan.virtual.patching import when_imported, wrap

_OUTER_PROCESS_VARIABLE = "MEMPLAN_RUN_STARTED"


def leave_if_another_rank() -> None:
    """Some trainers start the other ranks themselves."""
    if os.environ.get(_OUTER_PROCESS_VARIABLE) and os.environ.get("LOCAL_RANK", "0") not in ("0", "-1"):
        os._exit(0)
    os.environ[_OUTER_PROCESS_VARIABLE] = "1"


def run_as_first_rank(on_world: Callable[[int], None]) -> None:
    backends: list[str] = []

    def init_process_group(original: Any, backend: Any = None, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("init_method", "timeout", "world_size", "rank"), args, strict=False)) | kwargs
        if given.get("rank", -1) > 0 and torch.multiprocessing.parent_process():
            os._exit(0)
        world_size = given.get("world_size", -1)
        join_fake_world(world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", 1)))
        backends[:] = [str(backend or "nccl")]
        if backends != ["gloo"]:
            on_world(dist.get_world_size())

    when_imported("torch.distributed.launcher.api", lambda api: wrap(api, "launch_agent", _become_first_rank))
    for owner in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
        wrap(owner, "spawn", _call_first_rank)
        wrap(owner, "start_processes", _call_first_rank)
    if not dist.is_available():
        return
    for owner in (dist, dist.distributed_c10d):
        wrap(owner, "init_process_group", init_process_group)
        wrap(owner, "new_group", _new_group)
        for name in ("barrier", "monitored_barrier", "broadcast_object_list"):
            wrap(owner, name, lambda *args, **kwargs: None)
        wrap(owner, "all_gather_object", lambda _, object_list, obj, *a, **k: _fill(object_list, obj))
        wrap(owner, "gather_object", lambda _, obj, object_gather_list, *a, **k: _fill(object_gather_list, obj))
    wrap(dist, "get_backend", lambda original, group=None: backends[0] if backends else original(group))
    wrap(dist, "is_nccl_available", lambda original: True)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _hold_first_buckets)
    wrap(dist.Logger, "set_runtime_stats_and_log", lambda *_: None)  # it would warn that it cannot time a virtual GPU


def _become_first_rank(original: Any, config: Any, entrypoint: Any, args: list[Any], *rest: Any, **options: Any) -> Any:
    """In place of torchrun's agent, which would open ports and start every rank."""
    world_size = str(config.nproc_per_node * config.max_nodes)
    os.environ.update(
        dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT"), "0"),
        WORLD_SIZE=world_size,
        ROLE_WORLD_SIZE=world_size,
        LOCAL_WORLD_SIZE=str(config.nproc_per_node),
        GROUP_WORLD_SIZE=str(config.max_nodes),
        MASTER_ADDR="localhost",
        MASTER_PORT="29500",
        TORCHELASTIC_RUN_ID="memplan",
    )
    if callable(entrypoint):
        return {0: entrypoint(*args)}
    sys.stdout.flush()
    return os.execvp(entrypoint, [entrypoint, *(str(arg).replace("${local_rank}", "0") for arg in args)])


def _call_first_rank(original: Any, fn: Callable[..., Any], args: Any = (), *rest: Any, **options: Any) -> Any:
    fn(0, *args)
    return SimpleNamespace(join=lambda *args, **kwargs: True, processes=[], pids=lambda: [])


def _new_group(original: Callable[..., Any], ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Whichever backend is asked for, the group is a fake one like the world."""
    return original(ranks, group_desc=kwargs.get("group_desc"))


def _fill(gathered: list[Any], own: Any) -> None:
    gathered[:] = [own] * len(gathered)


def _hold_first_buckets(original: Callable[..., None], parallel: Any, *args: Any, **kwargs: Any) -> None:
    original(parallel, *args, **kwargs)
    FirstBuckets(parallel)
    parallel.register_comm_hook = lambda state, hook: None  # DDP takes only one, and compression only saves traffic
