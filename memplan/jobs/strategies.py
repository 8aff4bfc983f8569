"""What each strategy does to a job. The caller has set up the process group, fake or real."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from memplan.jobs.data_parallel import through_ddp
from memplan.jobs.job import WEIGHT_DTYPES, Job
from memplan.jobs.sharding import shard, weights_on_meta
from memplan.records.workload import Workload

AUTOCAST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class OneGpu:
    steps_before_capture = 3
    """PyTorch's own advice on what must run before a CUDA graph is captured."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.autocast_dtype = AUTOCAST_DTYPES.get(workload.precision)

    def building(self) -> AbstractContextManager[object]:
        return nullcontext()

    def place(self, job: Job) -> Any:
        """Move the model to the GPU, and return what is to be called."""
        model: Any = job.model
        model.to("cuda", WEIGHT_DTYPES.get(self._workload.precision))
        if self._workload.channels_last:
            model.to(memory_format=job.channels_last)
        return torch.compile(model) if self._workload.compile else model

    def loss(self, job: Job, model: nn.Module) -> Callable[[nn.Module, Any], Any]:
        return job.loss


class Replicated(OneGpu):
    def loss(self, job: Job, model: nn.Module) -> Callable[[nn.Module, Any], Any]:
        if not self._workload.is_training:
            return job.loss
        self.steps_before_capture = 11
        return through_ddp(model, job.loss)


class Sharded(OneGpu):
    def building(self) -> AbstractContextManager[object]:
        return weights_on_meta()

    def place(self, job: Job) -> Any:
        job.model.to(None, WEIGHT_DTYPES.get(self._workload.precision))
        blocks, casts = shard(job, self.autocast_dtype)
        self.autocast_dtype = None if casts else self.autocast_dtype
        for block in blocks if self._workload.compile else ():
            block.forward = torch.compile(block.forward)
        return job.model


def strategy_of(workload: Workload) -> OneGpu:
    return {None: OneGpu, "ddp": Replicated, "fsdp": Sharded}[workload.strategy](workload)
