"""Probes as jobs of a real Slurm. Run them with: scripts/slurm-loopback python -m pytest -k test_slurm"""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.profile_samples import entry, write_json
from tests.support.virtual_probes import started
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(not os.environ.get("MEMPLAN_LOOPBACK_SLURM"), reason="needs scripts/slurm-loopback")

CONFIG = """
[slurm]
partition = "gpu"
cards.v100-16gb.gpu_type = "v100"
cards.t4.gpu_type = "t4"
cards.l4.partition = "nowhere"
"""
PROGRAM = """
import sys
from memplan import cli
from memplan.measuring import slurm
slurm.NODE_ENTRY_POINT = sys.argv.pop(1)
cli.main()
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMPLAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PROBE_NOTES", str(tmp_path))
    (tmp_path / "memplan.toml").write_text(CONFIG)

    def start(cards, *batches, body="tests.support.virtual_probes:measure_quickly"):
        write_json(tmp_path / "p.json", *(entry(f"b{batch}", batch=batch) for batch in batches))
        return subprocess.Popen(
            [sys.executable, "-c", PROGRAM, body, "check", "p.json", "--slurm", "--json", "-j1", "--gpu", cards],
            cwd=tmp_path,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    return start


def rows_of(command):
    stdout, stderr = command.communicate()
    assert stdout, stderr
    return json.loads(stdout)["entries"]


def queue():
    return subprocess.run(["squeue", "--noheader"], capture_output=True, text=True, check=True).stdout.splitlines()


def test_each_card_is_confirmed_on_its_own_kind(start, tmp_path):
    rows = rows_of(start("v100-16gb,t4", 32, 8192, body="tests.support.virtual_probes:measure"))
    assert [(row["verdict"], row["confirmed_on"], row["imitated"]) for row in rows] == [
        (verdict, name, False) for verdict in ("fits", "oom") for name in ("Tesla V100 16GB", "Tesla T4")
    ]
    assert sorted((note["batch"], note["gpu"]) for note in started(tmp_path)) == [
        (batch, gpu) for batch in (32, 8192) for gpu in "01"
    ]
    assert len({note["job"] for note in started(tmp_path)}) == 4 and not any((tmp_path / "cache/slurm").iterdir())


def test_ctrl_c_cancels_the_jobs_and_the_next_run_resumes(start, tmp_path):
    assert rows_of(start("t4", 8))[0]["confirmed"]
    holds = [tmp_path / f"hold-{batch}" for batch in (16, 24)]
    for hold in holds:
        hold.touch()
    command = start("t4", 8, 16, 24)
    assert wait_until(lambda: len(started(tmp_path)) == 2 and len(queue()) == 2)  # one runs, and one waits for the T4
    command.send_signal(signal.SIGINT)
    assert "Traceback" not in command.communicate()[1] and command.returncode == 130
    assert wait_until(lambda: not queue())
    for hold in holds:
        hold.unlink()
    assert [row["verdict"] for row in rows_of(start("t4", 8, 16, 24))] == ["fits"] * 3
    assert [note["batch"] for note in started(tmp_path)].count(8) == 1


def test_a_pre_empted_job_is_unknown(start, tmp_path):
    (tmp_path / "hold-8").touch()
    command = start("t4", 8)
    assert wait_until(lambda: started(tmp_path))
    subprocess.run(["srun", "--partition=urgent", "--cpus-per-task=4", "--gres=gpu:t4:1", "true"], check=True)
    (row,) = rows_of(command)
    assert (row["verdict"], command.returncode) == ("unknown", 3) and "in Slurm job" in row["reason"]


def test_a_job_that_fails_or_is_refused_is_unknown(start):
    crashed, refused, *predicted_oom = rows_of(start("t4,l4", 13, 13_000))
    assert {row["verdict"] for row in (crashed, refused, *predicted_oom)} == {"unknown"}
    assert (
        "(FAILED)" in crashed["reason"] and "refused by Slurm" in refused["reason"] and "partition" in refused["reason"]
    )


def test_a_node_without_the_card_confirms_nothing(start):
    (row,) = rows_of(start("t4", 8, body="memplan.measuring.slurm:measure_on_node"))
    assert row["verdict"] == "unknown" and "in place of Tesla T4" in row["reason"]
