"""The lightest end of an assessment. An `oom` must hold without any cautious bound, assumed figure or forced branch."""

from dataclasses import replace

from memplan.allocator.settings import UNLIMITED
from memplan.cards.targets import NCCL_ALONE_BYTES
from memplan.errors import BadInputError, CouldNotTellError
from memplan.findings import Caution, Doubt, Finding, Kind, Reason
from memplan.records.attempt import Run
from memplan.records.trace import Role, Trace
from memplan.tracing.traces import Traces
from memplan.verdict.trial import Trial

# A compiler is not known to save more than half of the activations, and a weight keeps at least 2 of its 32 bits.
_MOST_SAVED: dict[Kind, tuple[Role, float]] = {
    Caution.EAGER_FOR_COMPILED: (Role.ACTIVATIONS, 0.5),
    Caution.EAGER_FOR_TORCHSCRIPT: (Role.ACTIVATIONS, 0.5),
    Caution.QUANTIZATION_IGNORED: (Role.PARAMETERS, 30 / 32),
}
_LIGHTER_IN_LEAST_RUN = {
    Caution.SELECTION,
    Caution.GROUPED_FP32_ATTENTION,
    Caution.WEIGHTS_UNTIED,
    Caution.COMPILER_GRAPHS,
}


def why_it_may_survive(trial: Trial, traces: Traces) -> Finding | None:
    """For a job that fails at its heaviest. Return None if it fails at its lightest too."""
    if _fails_on_a_forced_branch(trial):
        return Doubt.FAILS_IF_TAKEN(code="")
    if (way := trial.trace.lightest_way) and way.highest_bytes <= trial.target.cap_bytes:
        return Doubt.FAILS_IF_TAKEN(way.where, code=way.code)
    if _may_survive_without_bounds(trial, traces):
        return Doubt.FAILS_AT_BOUND()
    if _survives_with_measured_nccl(trial):
        return Reason.NCCL_DECIDES(size_bytes=trial.target.communication_bytes)
    return None


def cautions_in(trace: Trace) -> set[Kind]:
    return {finding.kind for finding in trace.findings if isinstance(finding.kind, Caution)}


def _fails_on_a_forced_branch(trial: Trial) -> bool:
    if trial.trace.guessed_from is None:
        return False
    failed = trial.run().failed
    return failed is not None and failed >= trial.trace.guessed_from


def _may_survive_without_bounds(trial: Trial, traces: Traces) -> bool:
    cautions = cautions_in(trial.trace)
    if cautions - _MOST_SAVED.keys() - _LIGHTER_IN_LEAST_RUN:  # nothing says how much lighter it could be
        return True
    lightest = trial
    if cautions & _LIGHTER_IN_LEAST_RUN:
        try:
            lightest = Trial(trial.job, traces.true(trial.job, trial.target.card, Run.LEAST), trial.target)
        except (BadInputError, CouldNotTellError):
            return True
        if lightest.replay.survives(trial.target.cap_bytes):
            return True
    savings = {_MOST_SAVED[kind] for kind in cautions if kind in _MOST_SAVED}
    if not savings:
        return False
    replay = lightest.replay
    by_role = replay.bytes_by_role(replay.run(UNLIMITED))
    saved_bytes = sum(share * by_role[role] for role, share in savings)
    return replay.least_bytes - saved_bytes <= trial.target.cap_bytes


def _survives_with_measured_nccl(trial: Trial) -> bool:
    target = trial.target
    measured_bytes = NCCL_ALONE_BYTES if target.card.architecture.name == "sm_90" else 0  # only an H100 was measured
    measured = replace(target, communication_bytes=min(target.communication_bytes, measured_bytes))
    return measured.cap_bytes > target.cap_bytes and trial.replay.survives(measured.cap_bytes)
