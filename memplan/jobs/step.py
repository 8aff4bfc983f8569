"""The one training and inference loop. It runs unchanged on the virtual GPU and on a real one."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from memplan.errors import BadInputError
from memplan.jobs import Job, build_job
from memplan.jobs.data_parallel import through_ddp
from memplan.jobs.job import WEIGHT_DTYPES
from memplan.jobs.sharding import shard, weights_on_meta
from memplan.records.workload import Workload

AUTOCAST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "sgd-plain": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
}
# Small enough that random weights stay finite.
_LEARNING_RATE = 1e-6
# PyTorch's own advice on what must run before a capture.
_STEPS_BEFORE_CAPTURE, _STEPS_BEFORE_CAPTURE_WITH_DDP = 3, 11


def job_for(workload: Workload) -> Job:
    with weights_on_meta() if workload.strategy == "fsdp" else nullcontext():
        return build_job(workload)


class Loop:
    """Moves a job to the GPU, then runs it one step at a time."""

    def __init__(self, job: Job, workload: Workload, batch_size: int) -> None:
        self._job, self._workload, self._batch_size = job, workload, batch_size
        self._device, self._autocast_dtype = torch.device("cuda"), AUTOCAST_DTYPES.get(workload.precision)
        if workload.cudnn_benchmark:
            torch.backends.cudnn.benchmark = True
        self._model = self._placed(job.model.train(workload.is_training))
        self.optimizer = self._make_optimizer() if workload.is_training else None
        self._scaler = torch.amp.GradScaler("cuda", init_scale=1.0, enabled=workload.precision == "fp16")
        self._graph: torch.cuda.CUDAGraph | None = None
        self._side_stream = torch.cuda.Stream() if workload.cuda_graph else None
        has_ddp = workload.strategy == "ddp" and workload.is_training
        with torch.cuda.stream(self._side_stream):
            self._loss = through_ddp(self._model, job.loss) if has_ddp else job.loss
        before_capture = _STEPS_BEFORE_CAPTURE_WITH_DDP if has_ddp else _STEPS_BEFORE_CAPTURE
        self.unsettled_steps = before_capture + 1 if workload.cuda_graph else 0
        """How many more steps will do something that later ones do not."""

    def step(self) -> None:
        if self._graph is not None:
            self._graph.replay()
        elif self._side_stream is None:
            self._eager_step()
        elif self.unsettled_steps > 1:
            self._side_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._side_stream):
                self._eager_step()
            torch.cuda.current_stream().wait_stream(self._side_stream)
        else:
            self._job.model.zero_grad()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._eager_step()
        self.unsettled_steps = max(0, self.unsettled_steps - 1)

    def _placed(self, model: Any) -> Any:
        workload = self._workload
        is_sharded = workload.strategy == "fsdp"
        model.to(None if is_sharded else self._device, WEIGHT_DTYPES.get(workload.precision))
        if not is_sharded:
            if workload.channels_last:
                model.to(memory_format=self._job.channels_last)
            return torch.compile(model) if workload.compile else model
        blocks, casts = shard(self._job, self._autocast_dtype)
        self._autocast_dtype = None if casts else self._autocast_dtype
        for block in blocks if workload.compile else ():
            block.forward = torch.compile(block.forward)
        return model

    def _eager_step(self) -> None:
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
        with torch.autocast("cuda", dtype=self._autocast_dtype, enabled=self._autocast_dtype is not None):
            return compute(self._model, batch)

    def _make_optimizer(self) -> torch.optim.Optimizer:
        workload = self._workload
        trainable = [parameter for parameter in self._job.model.parameters() if parameter.requires_grad]
        if not trainable:
            raise BadInputError(f"{workload.name} has no parameters to train. Did you mean --mode infer?")
        options = {"capturable": True} if workload.cuda_graph and not workload.optimizer.startswith("sgd") else {}
        return OPTIMIZERS[workload.optimizer](trainable, lr=_LEARNING_RATE, **options)
