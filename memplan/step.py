"""The one training and inference loop. It runs unchanged on the virtual GPU and on a real one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from memplan.data_parallel import through_ddp
from memplan.errors import BadInputError
from memplan.models.job import WEIGHT_DTYPES, Job
from memplan.workload import Workload

_AUTOCAST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "sgd-plain": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
}
# Small enough that random weights stay finite.
_LEARNING_RATE = 1e-6


class Loop:
    """Moves a job to the GPU, then runs it one step at a time."""

    def __init__(self, job: Job, workload: Workload, batch_size: int) -> None:
        self._job, self._workload, self._batch_size = job, workload, batch_size
        self._device = torch.device("cuda")
        if workload.cudnn_benchmark:
            torch.backends.cudnn.benchmark = True
        job.model.to(self._device, WEIGHT_DTYPES.get(workload.precision))
        if workload.channels_last:
            job.model.to(memory_format=job.channels_last)
        job.model.train(workload.is_training)
        self.optimizer = self._make_optimizer() if workload.is_training else None
        self._loss = through_ddp(job.model, job.loss) if workload.strategy and workload.is_training else job.loss
        self._scaler = torch.amp.GradScaler("cuda", init_scale=1.0, enabled=workload.precision == "fp16")

    def step(self) -> None:
        if self.optimizer is None:
            with torch.no_grad():
                self._forward(self._job.predict)
            return
        self.optimizer.zero_grad()
        for _ in range(self._workload.accumulate):
            self._scaler.scale(self._forward(self._loss)).backward()
        # Not scaler.step: random weights can overflow, and a skipped step would hide the optimizer's memory.
        self._scaler.unscale_(self.optimizer)
        self.optimizer.step()
        self._scaler.update()

    def _forward(self, compute: Callable[[torch.nn.Module, Any], Any]) -> Any:
        batch = self._job.make_batch(self._batch_size, self._device)
        dtype = _AUTOCAST_DTYPES.get(self._workload.precision)
        with torch.autocast("cuda", dtype=dtype, enabled=dtype is not None):
            return compute(self._job.model, batch)

    def _make_optimizer(self) -> torch.optim.Optimizer:
        trainable = [parameter for parameter in self._job.model.parameters() if parameter.requires_grad]
        if not trainable:
            raise BadInputError(f"{self._workload.name} has no parameters to train. Did you mean --mode infer?")
        return _OPTIMIZERS[self._workload.optimizer](trainable, lr=_LEARNING_RATE)
