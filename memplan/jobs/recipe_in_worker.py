"""One attempt at a recipe. The worker only imports, and a copy of it trains, since trainers change much for good."""

import gc
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import torch

from gpu_catalog import Card
from memplan.child.forking import in_a_copy
from memplan.child.scratch import temporary_folder
from memplan.errors import BadInputError
from memplan.findings import Note
from memplan.jobs.in_worker import doubt_if_growing, failed_while
from memplan.patching import wrap
from memplan.programs.inside.ranks import World
from memplan.recipes.depth import deepened
from memplan.recipes.launch import GPUS_IN_A_NODE, enter_launch
from memplan.records.attempt import Attempt, Run
from memplan.records.recipe import Recipe
from memplan.records.scaled_work import deepened_work
from memplan.records.trace import Detail, Role, Trace
from memplan.records.workload import Workload
from memplan.virtual.gpu import process
from memplan.virtual.isolation import isolated
from memplan.virtual.log.layers import layer_usage
from memplan.virtual.log.recorder import Recorder
from memplan.virtual.log.steady_state import SteadyStep, match_steps
from memplan.virtual.recording import Recording
from memplan.virtual.state import findings, found

WHOLE_DEPTH_SWITCH = "MEMPLAN_EVERY_LAYER"
_ENDLESS_BYTES = 2**50
_VARIABLES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # threads would allocate in another order each time
    "TOKENIZERS_PARALLELISM": "false",
    "TRL_EXPERIMENTAL_SILENCE": "1",
}
_depths: dict[str, int | None] = {}


def attempt_recipe(workload: Workload, batch_size: int, card: Card, detail: Detail, run: Run) -> Attempt:
    os.environ.update(_VARIABLES)
    preparation = Recording(card)
    try:
        with isolated(runs_users_code=False), preparation.running():
            checkpoint, judge, depth = _prepare(workload, detail)
    except BadInputError:
        raise
    except Exception as error:  # a config may hold anything
        return failed_while(f"Building {workload.name}", preparation, error)
    with temporary_folder("recipe") as folder:
        attempt_on = partial(_attempt, workload, batch_size, card, detail, run, Path(folder), judge)
        return in_a_copy(workload.name, partial(_at_full_depth, workload, Path(folder), attempt_on, checkpoint, depth))


def _prepare(workload: Workload, detail: Detail) -> tuple[Any, Any, int | None]:
    """Libraries look for a GPU as they are imported, so they are imported here and not at the top."""
    gc.disable()  # they make a million objects that never die
    try:
        from memplan.recipes import layers, trainers

        trainers.trainer_class(workload.trainer or "")
        for library in workload.libraries:
            import_module(library)
        checkpoint, judge = trainers.checkpoints_of(workload)
        if detail or os.environ.get(WHOLE_DEPTH_SWITCH) or not layers.is_treated_alike(workload):
            return checkpoint, judge, None
        key = repr((checkpoint.config.to_dict(), checkpoint.quantization))
        if key not in _depths:
            _depths[key] = layers.depth_if_alike(checkpoint)
        return checkpoint, judge, _depths[key]
    finally:
        gc.freeze()
        gc.enable()


def _at_full_depth(
    workload: Workload, folder: Path, attempt_on: Callable[[Any], Attempt], checkpoint: Any, depth: int | None
) -> Attempt:
    _enter_process(workload, folder)
    extended = _from_shallow_runs(attempt_on, checkpoint, depth) if depth else None
    return extended or attempt_on(checkpoint)


def _from_shallow_runs(attempt_on: Callable[[Any], Attempt], checkpoint: Any, depth: int) -> Attempt | None:
    """Extend the runs of two shallow models to this depth, or return None if they do not show how."""
    from memplan.recipes.layers import SHALLOW_DEPTH

    shallow = attempt_on(checkpoint.at_depth(SHALLOW_DEPTH))
    if shallow.trace is None:
        return None
    deeper = attempt_on(checkpoint.at_depth(SHALLOW_DEPTH + 1))
    more_layers = depth - SHALLOW_DEPTH - 1
    if deeper.trace is None or (trace := deepened(shallow.trace, deeper.trace, more_layers)) is None:
        return None
    work = deepened_work(shallow.trace.work, deeper.trace.work, more_layers)
    return replace(deeper, trace=replace(_with_handovers(trace), work=work))


def _enter_process(workload: Workload, folder: Path) -> None:
    import huggingface_hub
    import transformers

    gc.disable()  # so that tensors in reference cycles die at the same moments in every run
    os.chdir(folder)
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    wrap(transformers.modeling_utils, "caching_allocator_warmup", _as_on_any_card)
    enter_launch(workload, workload.recipe or Recipe(), folder)
    if workload.ranks:
        World(0, (), lambda ranks: None).install()
        torch.distributed.init_process_group("nccl")


def _as_on_any_card(warm_up: Callable[..., None], *args: Any) -> None:
    """transformers reserves one block for all the weights. It asks about the card only in case they do not fit."""
    with (
        patch("torch.cuda.mem_get_info", return_value=(_ENDLESS_BYTES, _ENDLESS_BYTES)),
        patch("torch.cuda.memory_reserved", return_value=0),
        patch("torch.cuda.memory_allocated", return_value=0),
    ):
        warm_up(*args)


def _attempt(
    workload: Workload, batch_size: int, card: Card, detail: Detail, run: Run, folder: Path, judge: Any, checkpoint: Any
) -> Attempt:
    from memplan.recipes.course import run_course
    from memplan.recipes.trainers import TrainerBuilder

    recipe = workload.recipe or Recipe()
    recording = Recording(card, run=run, device_count=min(workload.gpus, GPUS_IN_A_NODE))
    watching = recording.origins.watching() if detail else nullcontext()
    with isolated(runs_users_code=False), recording.running() as gpu, watching:
        try:
            builder = TrainerBuilder(workload, checkpoint, Path(mkdtemp(dir=folder)), with_weights=False)
            with gpu.weightless():
                trainer = builder.build(batch_size, judge)
            gc.collect()
            model = trainer.model
            recording.origins.name_modules(model)
            steps = _Steps(gpu.recorder, trainer, least=3 if workload.strategy == "ddp" else 2)
            run_course(trainer, recipe, steps.are_enough)
        except BadInputError as error:
            return Attempt(crash=str(error))
        except (Exception, SystemExit) as error:  # a library may raise anything
            return failed_while(f"Training {workload.name} at batch {batch_size}", recording, error)
        doubt_if_growing(steps.growth_bytes)
        for finding in recipe.read_from.findings if recipe.read_from else ():
            found(finding)
        for finding in [finding for finding in findings if finding.kind is Note.WEIGHTS_FROM_CONFIG]:
            del findings[finding]  # it names a folder of memplan's own
        gpu.uses(ranks=workload.ranks)
        if recipe.loads_other_half and workload.number_format == "fp16":
            gpu.uses(bf16=False)  # every product is in fp16, and any card can hold and cast bf16
        gpu.size_limits = list(dict.fromkeys(gpu.size_limits))
        return recording.succeeded(
            batch_size,
            steps.latest,
            sample=builder.sample,
            layers=layer_usage(model, gpu.recorder) if Detail.LAYERS in detail else (),
            **({} if Detail.ORIGINS in detail else {"origins": ()}),
        )


class _Steps:
    """Watches for a step that leaves memory as it found it."""

    def __init__(self, recorder: Recorder, trainer: Any, least: int) -> None:
        self._recorder = recorder
        self._trainer = trainer
        self._least = least
        self.latest = SteadyStep(0, 0, [])
        self.growth_bytes = 0

    def are_enough(self, count: int) -> bool:
        process.gpu.work.end_step()
        recorder = self._recorder
        for model in filter(None, (self._trainer.model, getattr(self._trainer, "ref_model", None))):
            weights = [getattr(weight, "ds_tensor", weight) for weight in model.parameters()]
            recorder.label([*weights, *model.buffers()], Role.PARAMETERS)
        gc.collect()
        match = match_steps(recorder, self.latest.stop)
        self.latest = SteadyStep(self.latest.stop, len(recorder.events), match.handovers)
        self.growth_bytes = match.growth_bytes
        return count >= self._least and not match.growth_bytes


def _with_handovers(trace: Trace) -> Trace:
    log = SimpleNamespace(events=trace.steady_step, kind=lambda n: (trace.sizes[n], trace.placements.get(n)))
    return replace(trace, handovers=match_steps(cast(Recorder, log), 0).handovers)
