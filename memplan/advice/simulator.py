"""Judges plans just as `estimate` would, sharing what traces it can."""

import copy
from dataclasses import replace

from memplan.advice.plans import Plan
from memplan.errors import BadInputError, CouldNotTellError
from memplan.planning.estimate import estimate_on
from memplan.planning.replays import adapted, grounds_of, replay_on, standing_of
from memplan.planning.verdict import judge
from memplan.records.results import Estimate, Verdict
from memplan.records.workload import Workload
from memplan.tracing.traces import Traces


class Simulator:
    def __init__(self, asked: Traces) -> None:
        self._traces = {replace(asked.workload, alloc_conf=None): asked}

    def fits(self, plan: Plan) -> bool | None:
        """None where the model does not allow the plan, or memplan cannot follow it."""
        workload, traces = plan.workload, self._traces_of(plan.workload)
        try:
            for target in adapted(plan.hardware, traces, plan.batch_size).targets:
                replay = replay_on(target, traces.traced(target.card, plan.batch_size), workload)
                if judge(grounds_of(replay, target, workload, standing_of(replay, target))) is not Verdict.FITS:
                    return False
        except (BadInputError, CouldNotTellError):
            return None
        return True

    def estimate(self, plan: Plan) -> Estimate:
        return estimate_on(plan.hardware, self._traces_of(plan.workload), plan.batch_size)

    def _traces_of(self, workload: Workload) -> Traces:
        """The allocator's options change the replay and not the trace, so they share one store of traces."""
        traces = copy.copy(self._traces.setdefault(replace(workload, alloc_conf=None), Traces(workload)))
        traces.workload = workload
        return traces
