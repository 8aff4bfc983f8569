"""Probing with no GPU: the search and the child processes are real, and only the steps are not."""

import json

import pytest

import memplan
from gpu_catalog import GIB, Architecture, load_catalog
from memplan import BadInputError, Workload
from memplan.cards.local_gpu import LocalGpu
from memplan.jobs import model_probes
from memplan.measuring import prober

H100 = LocalGpu("NVIDIA H100 80GB HBM3", Architecture("sm_90"), load_catalog().find("h100").capacity_bytes)
WORKLOAD = Workload("resnet18", optimizer="sgd")
CAPPED = {"gpu": "h100", "allocator_cap": "4GiB"}


@pytest.fixture
def gpu(monkeypatch):
    def plug_in(card=H100, **behaviour):
        monkeypatch.setattr(prober, "find_local_gpu", lambda: card)
        monkeypatch.setattr(model_probes, "ENTRY_POINT", "tests.support.fake_probes:measure")
        monkeypatch.setenv("FAKE_GPU", json.dumps(behaviour))

    return plug_in


@pytest.fixture(scope="module")
def predicted():
    return memplan.fit(WORKLOAD, **CAPPED)


@pytest.mark.parametrize("error", [0, 3, -3, -60])
def test_the_measured_limit_replaces_the_predicted_one(gpu, predicted, error):
    limit = predicted.max_batch_size + error
    gpu(limit=limit)
    found = memplan.fit(WORKLOAD, **CAPPED, probe=True)
    assert (found.max_batch_size, found.predicted_max_batch_size) == (limit, predicted.max_batch_size)
    assert (found.confirmed, found.confirmed_on, found.imitated) == (True, H100.name, False)
    assert found.probes[0].batch_size == predicted.max_batch_size
    assert len(found.probes) <= (6 if abs(error) <= 3 else 14)
    assert len({probe.detail for probe in found.probes}) == len(found.probes), "each probe has a process of its own"
    assert 0.9 * limit < found.batch_size < limit
    assert any((probe.batch_size, probe.steps) == (found.batch_size, 30) for probe in found.probes)


def test_a_recommendation_that_fails_is_lowered(gpu, predicted):
    gpu(limit=predicted.max_batch_size, holes=[predicted.batch_size // 8 * 8])
    found = memplan.fit(WORKLOAD, **CAPPED, multiple_of=8, probe=True)
    assert found.batch_size == predicted.batch_size // 8 * 8 - 8


@pytest.mark.parametrize("error", [10, -10])
def test_a_stand_in_gives_the_more_cautious_answer(gpu, error):
    prediction = memplan.fit(WORKLOAD, "t4")
    gpu(limit=prediction.max_batch_size + error)
    found = memplan.fit(WORKLOAD, "t4", probe=True)
    assert found.imitated and "stood in for Tesla T4" in found.assumptions[0]
    assert found.max_batch_size == prediction.max_batch_size + min(error, 0)
    assert prediction.batch_size - 2 * abs(error) <= found.batch_size <= prediction.batch_size
    t4 = load_catalog().find("t4")
    assert found.probes[0].peak_reserved_bytes == t4.capacity_bytes - t4.overhead_bytes, "the cap that it ran under"


@pytest.mark.parametrize(
    ("workload", "why"),
    [(WORKLOAD, "bigger than the local Tesla T4"), (Workload("resnet18", precision="bf16"), "does not support bf16")],
)
def test_a_card_that_cannot_stand_in_leaves_the_answer_unconfirmed(gpu, workload, why):
    gpu(LocalGpu("Tesla T4", Architecture("sm_75"), int(14.56 * GIB)), limit=1)
    found = memplan.fit(workload, "a100-40gb", probe=True)
    assert found.fits and not found.confirmed and not found.probes
    assert why in found.assumptions[0]


@pytest.mark.parametrize("outcome", ["killed", "timed_out", "busy"])
def test_a_probe_that_says_nothing_of_memory_is_no_oom(gpu, predicted, outcome):
    gpu(limit=0, beyond=outcome)
    timeout = 3 if outcome == "timed_out" else 60
    insisted = memplan.fit(WORKLOAD, **CAPPED, probe=True, probe_timeout=timeout)
    assert (insisted.verdict, insisted.confirmed, insisted.probes[-1].outcome) == ("unknown", False, outcome)
    optional = memplan.fit(WORKLOAD, **CAPPED, probe=None, probe_timeout=timeout)
    assert (optional.batch_size, optional.confirmed) == (predicted.batch_size, False)
    assert "unconfirmed" in optional.assumptions[0]


def test_a_failure_seen_before_the_search_broke_off_still_counts(gpu, predicted):
    gpu(limit=0, beyond="busy", at={predicted.max_batch_size: "oom"})
    found = memplan.fit(WORKLOAD, **CAPPED, probe=None)
    assert found.verdict == "unknown" and found.max_batch_size < predicted.max_batch_size


def test_a_size_limit_is_named(gpu):
    gpu(limit=100, beyond="size_limit")
    found = memplan.fit(WORKLOAD, **CAPPED, probe=True)
    assert found.max_batch_size == 100 and "size limit, not memory" in found.reason


def test_a_bug_is_raised(gpu):
    gpu(limit=0, beyond="bug")
    with pytest.raises(BadInputError, match="a bug in the model"):
        memplan.fit(WORKLOAD, **CAPPED, probe=None)


def test_when_no_batch_runs_the_verdict_is_oom(gpu):
    gpu(limit=0)
    found = memplan.fit(WORKLOAD, **CAPPED, probe=True)
    assert (found.verdict, found.max_batch_size, found.batch_size, found.confirmed) == ("oom", 0, 0, True)


@pytest.mark.parametrize(("spare", "verdict"), [(0, "fits"), (-1, "oom")])
def test_a_probe_settles_a_tight_batch(gpu, predicted, spare, verdict):
    batch_size = predicted.max_batch_size
    assert memplan.estimate(WORKLOAD, batch_size, **CAPPED).verdict == "tight"
    gpu(limit=batch_size + spare)
    assert memplan.estimate(WORKLOAD, batch_size, **CAPPED, probe=True).verdict == verdict


def test_a_stand_in_cannot_overrule_a_predicted_oom(gpu):
    gpu(limit=10**6)
    assert memplan.estimate(WORKLOAD, 2000, "t4", probe=True).verdict == "oom"


def test_a_gpu_that_torch_cannot_use_is_an_error_only_when_insisted_on(monkeypatch, predicted):
    """The real body of the probe, on a machine whose GPU is hidden."""
    monkeypatch.setattr(prober, "find_local_gpu", lambda: H100)
    found = memplan.fit(WORKLOAD, **CAPPED, probe=None)
    assert found.batch_size == predicted.batch_size and "cannot use it" in found.assumptions[0]
    with pytest.raises(BadInputError, match="cannot use it"):
        memplan.fit(WORKLOAD, **CAPPED, probe=True)


def test_the_command_probes_by_default_and_reports_both_figures(gpu, predicted, cli):
    gpu(limit=predicted.max_batch_size - 1)
    command = "fit resnet18 --optimizer sgd --gpu h100 --allocator-cap 4GiB"
    done = cli(command)
    report = " ".join(done.stdout.split())
    limit = predicted.max_batch_size
    assert f"The confirmed limit is {limit - 1}." in report
    assert f"and {limit - 1} ran, and {limit} did not. The predicted limit was {limit}." in report
    assert "Samples/s" not in report and "50 ms" in cli(command, "--verbose").stdout
    assert f"Probing batch {predicted.max_batch_size} on" in done.stderr
    assert "Probing" not in cli(command, "--no-probe").stderr


@pytest.mark.parametrize("error", [0, -2])
def test_the_report_stays_short_where_a_stand_in_confirms_it(gpu, cli, error):
    prediction = memplan.fit(Workload("resnet18", precision="fp16"), gpu_mem="16GB")
    gpu(limit=prediction.max_batch_size + error)
    lines = cli("fit resnet18 --gpu-mem 16GB --fp16").stdout.splitlines()
    assert len(lines) <= 12 and f"On {H100.name}, capped to stand in for it," in " ".join(lines)


def test_probes_that_confirm_nothing_are_listed(gpu, cli):
    gpu(limit=0, beyond="busy")
    assert "busy" in cli("fit resnet18 --optimizer sgd --gpu h100 --allocator-cap 4GiB").stdout.split()


@pytest.mark.parametrize("limit", [300, 5000])
def test_a_length_is_probed_as_a_batch_is_and_never_past_the_context(gpu, limit):
    gpu(limit=limit, limit_on="seq_len")
    workload = Workload("hf:tests/data/configs/llama", precision="bf16")
    found = memplan.fit(workload, "h100", allocator_cap="1GiB", find="seq-len", batch_size=4, probe=True)
    assert found.confirmed and 0.98 * min(limit, 1024) <= found.max_value == found.measured_max_value <= min(
        limit, 1024
    )
    assert {probe.batch_size for probe in found.probes} == {4} and found.workload.seq_len == found.value
    assert any((probe.value, probe.outcome) == (found.value, "fits") for probe in found.probes)
