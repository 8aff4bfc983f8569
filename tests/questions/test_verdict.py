"""The one function that decides, on hand-made grounds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memplan import Workload
from memplan.cards.targets import CardChoice
from memplan.findings import Caution, Doubt, Note, Obstacle, Reason
from memplan.jobs.kinds import job_for
from memplan.records.results import Grounds, Standing
from memplan.records.trace import Role, Trace
from memplan.tracing.traces import Traces
from memplan.verdict.assess import assess
from memplan.verdict.judge import judge

FAILS, SURVIVES, SAFE = Standing
standings = st.sampled_from([None, *Standing])
findings = st.lists(
    st.sampled_from([kind() for kinds in (Doubt, Obstacle, Caution, Note, Reason) for kind in kinds]), max_size=4
)
any_grounds = st.builds(Grounds, findings.map(tuple), standings, standings)


@pytest.mark.parametrize(
    ("kinds", "replayed", "probed", "verdict"),
    [
        ([], SAFE, None, "fits"),
        ([Note.LORA, Caution.SELECTION], SAFE, None, "fits"),
        ([], SURVIVES, None, "tight"),
        ([Doubt.CUSTOM_OPERATOR], FAILS, None, "oom"),
        ([Obstacle.CUDA_EXTENSION], None, None, "unknown"),
        ([Obstacle.CUDA_EXTENSION], None, SAFE, "fits"),
        ([Obstacle.CUDA_EXTENSION, Note.STAND_IN], None, SAFE, "unknown"),
        ([Obstacle.CUDA_EXTENSION, Doubt.UNREAD_FLAGS], None, SAFE, "unknown"),
        ([], SURVIVES, SAFE, "fits"),
        ([], FAILS, SAFE, "fits"),
        ([Doubt.SIZES_INVENTED], FAILS, SAFE, "unknown"),
        ([Note.STAND_IN], FAILS, SAFE, "oom"),
        ([Note.STAND_IN], SURVIVES, SAFE, "tight"),
        ([Reason.LEAK], FAILS, SAFE, "oom"),
    ],
)
def test_examples(kinds, replayed, probed, verdict):
    assert judge(Grounds(tuple(kind() for kind in kinds), replayed, probed)) == verdict


@given(any_grounds, st.sampled_from(Doubt))
def test_nothing_fits_while_there_is_a_doubt(grounds, kind):
    assert judge(grounds.adding(kind())) in ("unknown", "oom")


@given(findings, standings)
def test_a_probe_that_ran_out_of_memory_always_counts(findings, replayed):
    assert judge(Grounds(tuple(findings), replayed, FAILS)) == "oom"


@given(findings, standings)
def test_a_job_that_may_be_lighter_fails_only_on_a_real_gpu(findings, probed):
    verdict = judge(Grounds(tuple(findings), FAILS, probed, may_be_lighter=True))
    assert (verdict == "oom") == (probed is FAILS)


@pytest.mark.parametrize(("cautions", "verdict"), [((), "oom"), ((Caution.LORA_ON_ALL(),), "unknown")])
def test_a_cautious_bound_with_no_lighter_variant_forbids_oom(cautions, verdict):
    workload = Workload("any")
    trace = Trace(1, [2**40], [Role.ACTIVATIONS], [], [0, ~0], [], findings=cautions)
    target = CardChoice("t4").hardware(workload).targets[0]
    assert assess(job_for(workload), target, Traces(), trace).verdict == verdict
