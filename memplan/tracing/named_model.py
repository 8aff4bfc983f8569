"""Runs a workload on the virtual GPU and turns the log into a trace. The worker process calls `trace_and_vouch`."""

import gc
from contextlib import nullcontext
from dataclasses import replace

import torch._dynamo  # noqa: F401 (needed anyway, and quicker here, where the worker has collections paused)

from gpu_catalog import Card, format_bytes
from memplan.child.blame import describe_exception
from memplan.errors import BadInputError, CouldNotTellError
from memplan.jobs import Job
from memplan.jobs.step import Loop, job_for
from memplan.records.trace import Detail, Role, Trace
from memplan.records.workload import Workload
from memplan.tracing.influences import Influences
from memplan.tracing.isolation import isolated
from memplan.virtual.contents.readback import Inventor
from memplan.virtual.crashes import is_our_shortcoming
from memplan.virtual.distributed import fake_process_group
from memplan.virtual.gpu import VirtualGpu
from memplan.virtual.layers import layer_usage
from memplan.virtual.origins import OriginTracker
from memplan.virtual.steady_state import match_steps

_MOST_STEPS = 5
# Such as a list of detached losses, which would take a million steps to matter.
_HARMLESS_GROWTH_BYTES = 64

_influences = Influences()


def trace_and_vouch(
    workload: Workload, batch_size: int, card: Card, detail: Detail, user_code: str | None
) -> tuple[Trace, bool]:
    """The trace, and whether a fresh worker would give the same one for as long as `user_code` stays as it is."""
    with _influences.of(user_code):
        trace = trace_workload(workload, batch_size, card, detail)
    return trace, _influences.are_only(user_code)


def trace_workload(workload: Workload, batch_size: int, card: Card, detail: Detail) -> Trace:
    low_gpu = VirtualGpu(card)
    low = _attempt(low_gpu, workload, batch_size, detail)
    if low_gpu.inventor.invented:
        high_gpu = VirtualGpu(card, Inventor(high=True))
        high = _attempt(high_gpu, workload, batch_size, detail)
        return _reconcile(low, high, low_gpu.inventor.invented | high_gpu.inventor.invented)
    if isinstance(low, Exception):
        raise low
    return low


def _reconcile(low: Trace | Exception, high: Trace | Exception, invented: set[str]) -> Trace:
    """Choose between two runs that were given different values for what the program read back."""
    traces = [trace for trace in (low, high) if isinstance(trace, Trace)]
    if isinstance(low, Exception) and str(low) == str(high):
        raise low
    if not traces:
        raise CouldNotTellError(f"The model reads values that depend on its data, and fails on invented ones. {low}")
    if len(traces) == 2 and traces[0].sizes == traces[1].sizes:
        return traces[0]
    largest = max(traces, key=lambda trace: sum(size for size in trace.sizes if isinstance(size, int)))
    # With one run failed, a flag or a float was most likely a guard, such as against a loss that is NaN.
    if invented == {"flags"} or (len(traces) == 1 and "counts" not in invented):
        note = "The model branches on its data. Both sides were tried, and the larger that runs is shown."
        return replace(largest, notes=(*largest.notes, note))
    return replace(largest, doubts=(*largest.doubts, "The model's memory depends on numbers in its data."))


def _attempt(gpu: VirtualGpu, workload: Workload, batch_size: int, detail: Detail) -> Trace | Exception:
    activity = f"Building {workload.name}"
    try:
        with isolated(), fake_process_group(workload.gpus) if workload.strategy else nullcontext(), gpu.running():
            with gpu.weightless():
                job = job_for(workload)
            activity = f"Running {workload.name} at batch {batch_size} on {job.sample}"
            return _record(gpu, job, workload, batch_size, detail)
    except (BadInputError, CouldNotTellError) as error:
        return error
    except (Exception, SystemExit) as error:  # the model's own code may raise anything
        if is_our_shortcoming(error):
            return CouldNotTellError(f"{activity} needs what the virtual GPU lacks: {describe_exception(error)}")
        return BadInputError(f"{activity} failed: {describe_exception(error)}")


def _record(gpu: VirtualGpu, job: Job, workload: Workload, batch_size: int, detail: Detail) -> Trace:
    recorder, origins, step_starts = gpu.recorder, OriginTracker(gpu.recorder), []
    with origins.watching() if detail else nullcontext():
        origins.name_modules(job.model)
        loop = Loop(job, workload, batch_size)
        if loop.optimizer is not None:
            loop.optimizer.register_step_pre_hook(lambda *_: setattr(recorder, "role", Role.WORKSPACE))
            loop.optimizer.register_step_post_hook(lambda optimizer, *_: recorder.after_step(optimizer))
        for number in range(loop.unsettled_steps + _MOST_STEPS):
            is_settled = number and not loop.unsettled_steps
            step_starts.append(len(recorder.events))
            loop.step()
            recorder.label([*job.model.parameters(), *job.model.buffers()], Role.PARAMETERS)
            gc.collect(1)  # tensors in reference cycles would otherwise die at arbitrary moments
            if is_settled and not (match := match_steps(recorder, step_starts[-1])).growth_bytes:
                break
    doubts = list(gpu.doubts)
    if match.growth_bytes > _HARMLESS_GROWTH_BYTES:
        growth = format_bytes(match.growth_bytes) if match.growth_bytes >= 2**20 else f"{match.growth_bytes:,} bytes"
        doubts.append(f"Memory grows by {growth} with every step, so a long run would fail. Is a tensor being kept?")
    gpu.uses(ranks=workload.gpus if workload.strategy else 0)
    return gpu.trace(
        batch_size,
        warm_up=recorder.events[: step_starts[-1]],
        steady_step=recorder.events[step_starts[-1] :],
        handovers=match.handovers,
        sample=job.sample,
        notes=(*job.notes, *gpu.notes),
        doubts=tuple(doubts),
        layers=layer_usage(job.model, recorder) if Detail.LAYERS in detail else (),
        origins=tuple(recorder.origins) if Detail.ORIGINS in detail else (),
    )
