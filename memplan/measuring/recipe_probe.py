"""A recipe on the real GPU, with random weights. It imports torch, and runs only in the child."""

import os
from contextlib import ExitStack, chdir
from pathlib import Path

from memplan.child.scratch import temporary_folder
from memplan.child.server import report_progress
from memplan.measuring.quick_weights import QuickWeights
from memplan.models.measurement import Measurement
from memplan.recipes.course import run_course
from memplan.recipes.launch import enter_launch
from memplan.recipes.trainers import TrainerBuilder, checkpoints_of
from memplan.records.probe_request import ProbeRequest
from memplan.records.recipe import Recipe


def run_recipe(request: ProbeRequest, run: Measurement) -> None:
    """The caller has set up the process group, fake or real."""
    workload = request.workload
    recipe = workload.recipe or Recipe()
    checkpoint, judge = checkpoints_of(workload)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with temporary_folder("recipe") as folder, chdir(folder), ExitStack() as step:
        enter_launch(workload, recipe, Path(folder))
        with QuickWeights():
            builder = TrainerBuilder(workload, checkpoint, Path(folder), with_weights=True)
        trainer = builder.build(request.batch_size, judge, steps=request.steps)

        def after_step(count: int) -> bool:
            step.close()
            report_progress(count)
            if count < request.steps:
                step.enter_context(run.timing_a_step())
            return False

        step.enter_context(run.timing_a_step())
        run_course(trainer, recipe, after_step)
