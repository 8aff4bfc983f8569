"""`--probe` over several local GPUs. The child processes are real, and only the GPUs and the steps are not."""

import json
import threading

import pytest

from gpu_catalog import load_catalog
from memplan.cards.local_gpu import LocalGpu, find_local_gpus
from memplan.jobs import model_probes
from memplan.measuring import gpu_pool
from tests.cards.test_local_gpu import two_nvidia_cards  # noqa: F401
from tests.support.profile_samples import entry, write_json
from tests.support.virtual_probes import started
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MEMPLAN_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def check(cli, monkeypatch, tmp_path):
    cards = [load_catalog().find(name) for name in ("t4", "t4", "a100-80gb")]
    gpus = [
        LocalGpu(card.name, card.architecture, card.capacity_bytes, {"CUDA_VISIBLE_DEVICES": str(index)})
        for index, card in enumerate(cards)
    ]
    monkeypatch.setattr(gpu_pool, "find_local_gpus", lambda: gpus)
    monkeypatch.setattr(model_probes, "ENTRY_POINT", "tests.support.virtual_probes:measure_quickly")
    monkeypatch.setenv("PROBE_NOTES", str(tmp_path))

    def run(flags, *batches):
        profile = write_json(tmp_path / "p.json", *(entry(f"b{batch}", batch=batch) for batch in batches))
        done = cli(f"check --probe --json -j 1 --allocator-cap 2300MiB {flags}", profile)
        return done, json.loads(done.stdout)["entries"]

    return run


@pytest.mark.usefixtures("two_nvidia_cards")
@pytest.mark.parametrize(("visible", "expected"), [(None, ["0", "1"]), ("GPU-bb,0", ["GPU-bb", "0"]), ("1,9,0", ["1"])])
def test_every_visible_gpu_is_found(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible) if visible else monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert [gpu.selection["CUDA_VISIBLE_DEVICES"] for gpu in find_local_gpus()] == expected


def test_probes_run_side_by_side_one_a_gpu_and_on_their_own_kind(check, tmp_path):
    holds, at_once = [tmp_path / f"hold-{batch}" for batch in (8, 16, 24)], []

    def release():
        wait_until(lambda: len(started(tmp_path)) >= 2)
        at_once.extend(note["gpu"] for note in started(tmp_path))
        for hold in holds:
            hold.unlink()

    for hold in holds:
        hold.touch()
    threading.Thread(target=release).start()
    done, rows = check("--gpu t4", 8, 16, 24)
    assert sorted(at_once) == ["0", "1"] and {note["gpu"] for note in started(tmp_path)} == {"0", "1"}
    assert done.returncode == 0 and len(rows) == 3 and all(row["confirmed"] and not row["imitated"] for row in rows)


def test_a_card_that_is_not_here_is_imitated_on_one_that_is_large_enough(check, tmp_path):
    _, (row,) = check("--gpu v100-32gb --allocator-cap 30GiB", 8)
    assert row["imitated"] and [note["gpu"] for note in started(tmp_path)] == ["2"]


def test_a_probe_overrules_the_prediction_in_check_and_in_trim(check, cli, tmp_path):
    card = "--gpu t4 --multiple-of 8"
    done, (row,) = check(card, 184)
    assert (done.returncode, row["verdict"]) == (1, "oom") and row["headroom_bytes"] > 0
    assert cli(f"profile trim {card} --allocator-cap 2300MiB --probe -j 1", tmp_path / "p.json").returncode == 0
    batch = json.loads((tmp_path / "t4.json").read_text())[0]["args"]["--batch-size"]
    assert batch == row["recommended_batch_size"] <= 180 and batch in [note["batch"] for note in started(tmp_path)]


def test_a_failed_probe_is_unknown_and_only_it_is_run_again(check, tmp_path):
    done, rows = check("--gpu t4 --allow-unknown", 8, 13, 13_000)
    assert [row["verdict"] for row in rows] == ["fits", "unknown", "unknown"]
    assert done.returncode == 3, "a predicted OOM does not pass as merely unknown"
    done, _ = check("--gpu t4", 8, 13)
    assert sorted(note["batch"] for note in started(tmp_path)) == [8, 13, 13, 13_000] and "Reused 1" in done.stderr
    check("--gpu t4 --fresh", 8)
    assert started(tmp_path)[-1]["batch"] == 8


@pytest.mark.usefixtures("check")
def test_matrix_adds_speed_and_forgets_probes_of_the_users_code(cli, tmp_path):
    done = cli("matrix tests/factories.py:mlp_task alexnet --gpu t4 -b 8 --probe -j 1 --json")
    fp16 = json.loads(done.stdout)["results"][1]
    assert (fp16["step_seconds"], fp16["samples_per_second"], fp16["speed_up"]) == (0.05, 160, 2)
    assert "Reused 2 " in cli(" ".join(done.args)).stderr  # of four
    assert len(started(tmp_path)) == 2  # a factory's probes are guarded, and leave no record


@pytest.mark.gpu
def test_check_and_matrix_on_a_real_gpu(cli, tmp_path):
    profile = write_json(tmp_path / "p.json", entry("small", "resnet18", 16), entry("large", "resnet18", 256))
    rows = json.loads(cli("check --gpu-mem 3GiB --probe --json", profile).stdout)["entries"]
    assert [(row["verdict"], row["confirmed"]) for row in rows] == [("fits", True), ("oom", True)]
    fp32, fp16 = json.loads(cli("matrix resnet18 -b 64 --probe --json").stdout)["results"]
    assert fp32["samples_per_second"] > 0 and fp16["speed_up"] > 0
