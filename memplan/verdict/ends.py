"""An `oom` is earned too: it must hold without any cautious bound, assumed figure or branch that was only tried."""

from dataclasses import replace

from memplan.allocator.settings import UNLIMITED
from memplan.cards.targets import NCCL_ALONE_BYTES, Target
from memplan.errors import BadInputError, CouldNotTellError
from memplan.findings import Caution, Doubt, Finding, Reason
from memplan.records.results import Grounds, Standing
from memplan.records.trace import Role
from memplan.replay.replay import Replay
from memplan.tracing.traces import Traces
from memplan.verdict.trial import replay_on

# A compiler is not known to save more than half of the activations, and a weight keeps at least 2 of its 32 bits.
_MOST_SAVED = {
    Caution.EAGER_FOR_COMPILED: (Role.ACTIVATIONS, 0.5),
    Caution.EAGER_FOR_TORCHSCRIPT: (Role.ACTIVATIONS, 0.5),
    Caution.QUANTIZATION_IGNORED: (Role.PARAMETERS, 30 / 32),
}


def without_unearned_failure(grounds: Grounds, replay: Replay, target: Target, traces: Traces) -> Grounds:
    if grounds.replayed is Standing.FAILS and (finding := _what_decides(grounds, replay, target, traces)):
        return replace(grounds.without(Reason.LEAK), replayed=Standing.SURVIVES).adding(finding)
    return grounds


def _what_decides(grounds: Grounds, replay: Replay, target: Target, traces: Traces) -> Finding | None:
    trace, failed = replay.trace, replay.run(target.cap_bytes).failed
    if trace.guessed_from is not None and failed is not None and failed >= trace.guessed_from:
        return Doubt.FAILS_IF_TAKEN()
    if savings := {saving for kind, saving in _MOST_SAVED.items() if grounds.find(kind)}:
        by_role = replay.bytes_by_role(replay.run(UNLIMITED))
        if replay.least_bytes - sum(share * by_role[role] for role, share in savings) <= target.cap_bytes:
            return Doubt.FAILS_AT_BOUND()
    if grounds.find(Caution.SELECTION, Caution.GROUPED_FP32_ATTENTION):
        try:
            least = traces.least(target.card, trace.batch_size)
        except (BadInputError, CouldNotTellError):
            return Doubt.FAILS_AT_BOUND()
        if replay_on(target, least, traces.workload).survives(target.cap_bytes):
            return Doubt.FAILS_AT_BOUND()
    least_bytes = NCCL_ALONE_BYTES * (target.card.architecture.name == "sm_90")  # it was measured on an H100 alone
    measured = replace(target, communication_bytes=min(target.communication_bytes, least_bytes))
    if measured.cap_bytes > target.cap_bytes and replay.survives(measured.cap_bytes):
        return Reason.NCCL_DECIDES(size_bytes=target.communication_bytes)
    return None
