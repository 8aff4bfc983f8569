"""A fine-tuning job, which its real trainer runs."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Self

from gpu_catalog import Card
from memplan.child.forking import CAN_FORK
from memplan.child.worker import TIME_LIMIT_S, worker
from memplan.errors import BadInputError
from memplan.findings import Obstacle
from memplan.jobs.model import ModelJob
from memplan.records.attempt import Attempt, Run
from memplan.records.sizes import Size
from memplan.records.trace import Detail


class RecipeJob(ModelJob):
    is_slow_to_search = True
    probes_unasked = False

    @property
    def extent(self) -> str:
        return "recipe"

    def check_size(self, size: Size) -> None:
        if size is Size.NEW_TOKENS and self.workload.trainer != "grpo":
            raise BadInputError("Of the trainers, only grpo has new tokens to find.")
        super().check_size(size)

    def as_traced(self) -> Self:
        """The second batch of a step meets gradients. Only among several ranks is the last one unlike it."""
        workload = self.workload
        # A step holds all its batches at once, which counts where they have images or are generated together.
        holds_much = workload.images or workload.trainer == "grpo"
        accumulate = workload.accumulate if holds_much else min(workload.accumulate, 3 if workload.ranks else 2)
        return replace(self, workload=replace(workload, accumulate=accumulate, alloc_conf=None, accept=()))

    def _attempt(self, card: Card, detail: Detail, run: Run) -> Attempt:
        for library in self.workload.libraries:
            if find_spec(library) is None:
                return Attempt(obstacles=(Obstacle.LIBRARY_MISSING(name=library),))
        with worker(self.name, patched_by="recipes") as child:
            arguments = self.workload, self.batch_size, card, detail, run
            try:
                return child.call("memplan.jobs.recipe_in_worker:attempt_recipe", *arguments, timeout_s=TIME_LIMIT_S)
            except BadInputError as error:
                return Attempt(crash=str(error))
            finally:
                if not CAN_FORK:
                    child.close()
