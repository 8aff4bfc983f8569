"""What PyTorch's MemTracker and torchinfo predict for the measured rows. It adds the rows that `rivals.json` lacks.

    pip install torchinfo && python -m benchmarks.accuracy.rivals

Like memplan they get no GPU, so they run on fake CPU tensors, under autocast where the row has it.
For a search they are asked about the batch that failed.
"""

import gc
import json
import random
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from benchmarks.accuracy.rows import RIVALS_FILE, Row, load_rows
from memplan import Workload
from memplan.models.feeding import BuiltModel
from memplan.models.step import OPTIMIZERS, build_job
from memplan.models.strategies import AUTOCAST_DTYPES, weights_on_meta

_CPU = torch.device("cpu")


class _TotalsTracker(MemTracker):
    """Without the statistics for each module, which change no total and take most of the time."""

    def _pre_fw_hook(self, *_: Any) -> None:
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook  # type: ignore[assignment]


def memtracker_bytes(job: BuiltModel, workload: Workload, batch_size: int) -> int:
    """The peak of a step for which the optimizer already has its state."""
    tracker = _TotalsTracker()
    tracker.track_external(job.model)
    if not workload.is_training:
        with tracker, torch.no_grad(), _autocast(workload):
            job.predict(job.model, job.make_batch(batch_size, _CPU))
        return tracker.get_tracker_snapshot("peak")[_CPU]["Total"]
    like_cuda = {} if workload.optimizer.endswith("fused") else {"foreach": True}
    optimizer = OPTIMIZERS[workload.optimizer]([p for p in job.model.parameters() if p.requires_grad], **like_cuda)
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.empty_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    tracker.track_external(optimizer)
    with tracker:
        for _ in range(workload.accumulate):
            with _autocast(workload):
                loss = job.loss(job.model, job.make_batch(batch_size, _CPU))
            loss.backward()
        optimizer.step()
    return tracker.get_tracker_snapshot("peak")[_CPU]["Total"]


def torchinfo_bytes(job: BuiltModel, workload: Workload, batch_size: int) -> int:
    """Its "Estimated Total Size"."""
    from torchinfo import summary

    batch = job.make_batch(batch_size, _CPU)
    is_encoder_decoder = getattr(getattr(job.model, "config", None), "is_encoder_decoder", False)
    inputs: Any = {"input_ids": batch, "decoder_input_ids": batch} if is_encoder_decoder else [batch]
    with _autocast(workload):
        found = summary(job.model, input_data=inputs, mode="train" if workload.is_training else "eval", verbose=0)
    return found.total_input + found.total_output_bytes + found.total_param_bytes


def _autocast(workload: Workload) -> torch.autocast:
    dtype = AUTOCAST_DTYPES.get(workload.precision)
    return torch.autocast("cpu", dtype=dtype, enabled=dtype is not None)


def _predict(rival: Callable[[BuiltModel, Workload, int], int], row: Row) -> int | None:
    """None where the rival fails."""
    workload = row.workload
    with weights_on_meta():
        job = build_job(workload)
    job.model.train(workload.is_training)
    if workload.channels_last:
        job.model.to(memory_format=job.channels_last)
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(job.model)
        try:
            return rival(job, workload, row["batch_fails" if row.is_search else "batch_size"])
        except Exception as error:  # any failure of theirs is a result
            print(f"{rival.__name__} fails on {row.name}: {error!r:.200}", file=sys.stderr)
            return None


def _make_fake(model: torch.nn.Module) -> None:
    """Some constructors need real values, so the model is made first. Tied weights stay tied."""
    fakes: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
            if isinstance(tensor, torch.nn.Parameter):
                fake = torch.nn.Parameter(fake, tensor.requires_grad)
            setattr(module, name, fakes.setdefault(tensor, fake))


def main() -> None:
    known = json.loads(RIVALS_FILE.read_text())["predicted_bytes"] if RIVALS_FILE.exists() else {}
    gc.freeze()
    versions = {name: version(name) for name in ("torch", "torchinfo")}
    # In an order that makes whatever is finished a fair sample.
    for row in sorted(load_rows(), key=lambda row: random.Random(row.name).random()):
        if row.is_plain and row.name not in known:
            known[row.name] = {
                "MemTracker": _predict(memtracker_bytes, row),
                "torchinfo": _predict(torchinfo_bytes, row),
            }
            lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(sizes)}" for name, sizes in known.items())
            RIVALS_FILE.write_text(f'{{"versions": {json.dumps(versions)}, "predicted_bytes": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    main()
