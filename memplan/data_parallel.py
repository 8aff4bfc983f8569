"""One rank of DistributedDataParallel. The caller has set up the process group, fake or real."""

from typing import Any

import torch
from torch import nn
from torch.distributed import GradBucket
from torch.nn.parallel import DistributedDataParallel

from memplan.models import Job


class DataParallelLoss:
    """Computes a job's loss through DDP, in the worse of the two ways in which its memory can go.

    DDP rebuilds its buckets in the second step. NCCL holds the old ones until its watchdog next looks, which can be
    after that step's peak, so here they are always held that long.
    """

    def __init__(self, job: Job) -> None:
        self._parallel = DistributedDataParallel(_Loss(job))
        self._parallel.register_comm_hook(None, self._reduce)
        self._calls = 0
        self._first_buckets: list[torch.Tensor] = []

    def __call__(self, model: nn.Module, batch: Any) -> torch.Tensor:
        self._calls += 1
        if self._calls > 2:
            self._first_buckets.clear()
        return self._parallel(batch)

    def _reduce(self, state: object, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        """An all-reduce works in place, so leaving it out changes nothing for memory."""
        if self._calls == 1:
            self._first_buckets.append(bucket.buffer())
        reduced: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        reduced.set_result(bucket.buffer())
        return reduced


class _Loss(nn.Module):
    """Lets the loss see the model itself, with its attributes, and not DDP's wrapper."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model, self._loss = job.model, job.loss

    def forward(self, batch: Any) -> torch.Tensor:
        return self._loss(self.model, batch)
