"""`memplan check`: its verdicts, its exit codes, the config and the reports."""

import json
import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from xml.etree import ElementTree

import pytest

import memplan
from gpu_catalog import MIB
from memplan.records.results import Breakdown, PeakTensors
from memplan.records.trace import CodeLine
from memplan.suites.growth import Makeup, difference
from memplan.tracing import traces
from tests.conftest import ROOT
from tests.support.profile_samples import CARD, entry, write_json

SMALL, LARGE, OTHER = entry("small"), entry("large", batch=2048), entry("other", "GRU")
HOSTILE = "a|b <img src=x> [x](http://y) @me\n::error::x \x1b[2J"


@pytest.fixture
def check(cli, tmp_path):
    return lambda flags, *entries: cli(f"check {CARD} {flags}", write_json(tmp_path / "p.json", *entries))


@pytest.fixture(scope="module")
def sizes():
    return memplan.fit(memplan.Workload("alexnet"), gpu_mem="3GiB")


def test_a_row_for_each_entry_and_card(check, sizes):
    done = check("--gpu t4 --json", SMALL, LARGE, OTHER, entry("cpu", no_cuda=""))
    found = json.loads(done.stdout)
    rows = [(row["name"], row["gpu"], row["verdict"], row["batch_size"]) for row in found["entries"]]
    assert rows[:4] == [
        ("small", "generic", "fits", 32),
        ("small", "t4", "fits", 32),
        ("large", "generic", "oom", 2048),
        ("large", "t4", "fits", 2048),
    ]
    assert [row[2] for row in rows[4:]] == ["unknown", "unknown", "skipped", "skipped"]
    large = found["entries"][2]
    assert (large["recommended_batch_size"], large["line"]) == (sizes.batch_size, 12) and large["headroom_bytes"] < 0
    assert (done.returncode, found["schema"], found["passed"]) == (1, 1, False)


@pytest.mark.parametrize(
    ("flags", "entries", "exit_code"),
    [
        ("", [SMALL], 0),
        ("", [SMALL, OTHER], 3),
        ("--allow-unknown", [SMALL, OTHER], 0),
        ("--allow-unknown --allow-tight", [OTHER], 3),
        ("--allow-unknown --allow-tight", [entry("cpu", no_cuda="")], 3),
        ("--allow-unknown --allow-tight", [SMALL, entry("typo", "resnet5O")], 2),
        ("--allow-unknown", [SMALL, entry("ema", batch=2048, model_ema="")], 1),
        ("", [entry("odd", colour="red")], 3),
        ("--allow-unknown", [SMALL, entry("odd", batch=2048, colour="red")], 3),
        ("", [entry("cifar", dataset="stl10")], 0),
        ("", [entry("cifar", batch=1024, dataset="stl10")], 3),
        ("", [entry("cifar", batch=2**15, dataset="stl10")], 1),
        ("", [entry("node", batch=2048, multiprocessing_distributed="")], 3),
        ("", [entry("validated", val_batch_size=128)], 0),
        ("", [entry("validated", val_batch_size=2048)], 3),
        ("--ignore-flag colour", [entry("odd", colour="red")], 0),
    ],
)
def test_exit_codes(check, flags, entries, exit_code):
    assert check(flags, *entries).returncode == exit_code


def test_tight_needs_its_own_permission(check, sizes):
    tight = entry("tight", batch=sizes.max_batch_size)
    assert [check(flags, tight).returncode for flags in ("--allow-unknown", "--allow-tight")] == [3, 0]
    assert check("--allow-unknown", SMALL, entry("ema", batch=sizes.max_batch_size, model_ema="")).returncode == 3


def test_a_precision_that_the_card_lacks_is_unknown(cli, tmp_path):
    done = cli("check --gpu v100", write_json(tmp_path / "p.json", entry("a", bf16="")))
    assert done.returncode == 3 and "does not support bf16" in done.stdout


def test_equal_entries_are_traced_once(check, monkeypatch):
    asked, trace_job = [], traces.trace_job
    monkeypatch.setattr(traces, "trace_job", lambda *args: asked.append(args[0].batch_size) or trace_job(*args))
    assert check("", *(entry(f"copy{number}", lr=number) for number in range(200))).returncode == 0
    assert len(asked) == len(set(asked)) <= 5


def test_growth_against_a_baseline(check, tmp_path):
    old = tmp_path / "old.json"
    check(f"--report {old}", SMALL, entry("gone"))
    grown = entry("small", batch=128)
    done = check(f"--baseline {old}", grown, entry("added"))
    assert done.returncode == 0 and "new" in done.stdout and "No longer there: gone" in done.stdout
    done = check(f"--baseline {old} --max-growth 2% --json", grown)
    [row] = json.loads(done.stdout)["entries"]
    assert done.returncode == 1 and row["growth"] > 0.02 and row["peak_tensors"]
    assert "activations" in [each["part"] for each in row["grown"]]
    assert check(f"--baseline {old} --max-growth 0", SMALL).returncode == 0


def test_a_workload_has_its_own_cards_and_a_failure_names_the_line_that_grew(cli, tmp_path):
    source = """import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        {}
        return super().forward(x)
def build():
    return Net(8, 8)
"""
    config, old = tmp_path / "memplan.toml", tmp_path / "old.json"
    config.write_text(
        'gpu = "a100-80gb"\n[workloads.roomy]\nmodel = "net.py:build"\ninput_shape = [8]\nbatch_size = 4\n'
        '[workloads.cramped]\nmodel = "net.py:build"\ninput_shape = [8]\nbatch_size = 4\ngpu = "t4"\n'
    )
    (tmp_path / "net.py").write_text(source.format("pass"))
    assert cli(f"check --config {config} --report {old}").returncode == 0
    assert [row["gpu"] for row in json.loads(old.read_text())["entries"]] == ["a100-80gb", "t4"]
    (tmp_path / "net.py").write_text(source.format("table = x.new_ones(5, 2**30)"))
    done = cli(f"check --config {config} --baseline {old}")
    said = " ".join(done.stdout.split())
    assert done.returncode == 1 and "cramped on t4 - The peak is at" in said and "roomy on" not in said
    assert "20.00 GiB in float32[5, 1073741824], from" in said and "net.py:4: table = x.new_ones" in said
    assert "20.00 GiB more activations than in the baseline" in said
    assert "--gpu" in cli(f"profile trim --config {config}", config).stderr


def test_growth_is_blamed_on_a_line_only_as_far_as_its_part_has_grown():
    def estimate(*groups):
        parts = {field.name: 0 for field in fields(Breakdown)} | {"activations_bytes": sum(s for _, s in groups) * MIB}
        shared = {"role": "activations", "count": 1, "largest": ""}
        tensors = tuple(
            PeakTensors(line=CodeLine("a.py", 1, code), size_bytes=size * MIB, **shared) for code, size in groups
        )
        figures = {"breakdown": Breakdown(**parts), "peak_tensors": tensors}
        return memplan.Estimate(workload=memplan.Workload("any"), verdict=None, batch_size=8, **figures)

    before = Makeup.of_entry(estimate(("y = f(x)", 900), ("z = g(y)", 10)).to_dict())
    found = difference(before, estimate(("y = f(x)", 900), ("z = g(y)", 60)), 16)
    assert found.grown == (("activations", "a.py:1", "z = g(y)", 50 * MIB),)
    assert found.settings == (("batch_size", 8, 16),)
    assert not difference(before, estimate(("renamed = f(x)", 900), ("z = g(y)", 10)), 8).grown


def test_names_stay_text_in_every_report(check, tmp_path):
    done = check(
        f"--format github --report {tmp_path}/r.md --report {tmp_path}/r.xml", entry(HOSTILE, batch=2048), OTHER
    )
    first, *lines = done.stdout.splitlines()
    annotations = lines[lines.index(f"::{first.removeprefix('::stop-commands::')}::") + 1 :]
    assert [line.partition(" ")[0] for line in annotations] == ["::error", "::error"] and "\x1b" not in done.stdout
    assert "p.json,line=3,title=GPU memory%3A oom" in annotations[0]
    markdown = (tmp_path / "r.md").read_text()
    assert "a\\|b &lt;img" in markdown and not any(live in markdown for live in ("<img", "[x](", "@me", "://"))
    suites = ElementTree.parse(tmp_path / "r.xml").getroot()
    assert (suites.get("tests"), suites.get("failures")) == ("2", "2")
    assert suites.find("*/testcase").get("name").startswith("a|b <img src=x>")


def test_bare_check_follows_the_config(cli, tmp_path, monkeypatch):
    write_json(tmp_path / "small.json", OTHER, entry("skipped", "resnet5O"), entry("split", batch=512, cgroup="all"))
    write_json(tmp_path / "large.json", LARGE)
    (tmp_path / "net.py").write_text((ROOT / "tests/factories.py").read_text())
    (tmp_path / "pyproject.toml").write_text(
        """
[tool.memplan]
gpu_mem = "4GiB"
profiles = ["sm*.json", { path = "large.json", gpu = "t4" }]
entries.other = { model = "net.py:mlp", input_shape = [1024] }
entries."skip*".skip = "Not ours."
entries.split = { gpus = 8, global_batch = true }
entries.missing.skip = true

[tool.memplan.workloads.mine]
model = "net.py:mlp_task"
batch_size = "16"
"""
    )
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    done = cli("check --json --jobs 1")
    rows = [(row["name"], row["gpu_mem"] or row["gpu"], row["verdict"]) for row in json.loads(done.stdout)["entries"]]
    assert rows == [
        ("other", "4GiB", "fits"),
        ("skipped", "4GiB", "skipped"),
        ("split", "4GiB", "fits"),
        ("large", "t4", "fits"),
        ("mine", "4GiB", "fits"),
    ]
    assert done.returncode == 0 and "describes 'missing', but no entry" in done.stderr


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ("", "", "Name the profiles"),
        ("format = 2", "", "only format = 1"),
        ("gpu = [", "", "not valid TOML"),
        ("\nprofile = 'p.json'", "", "memplan.toml:2: profile: there is no such key. Did you mean profiles"),
        ("profiles = 'none/*.json'", "", "no file matches"),
        ("[entries.a]\nbatch_size = 0", "", "memplan.toml:2: entries.a.batch_size: it must be a whole number"),
        ("[entries.a]\nprecision = 'fp61'", "", "Unknown precision"),
        ("[workloads.a]\nbatch_size = 8", "", "model: it must be given"),
        ("[workloads.a]\nmodel = 'resnet5O'\nbatch_size = 8", "--gpu t4 --allow-unknown", "Did you mean resnet50"),
        ("", "p.json", "Name one with --gpu"),
        ("", "p.json --gpu t44", "Did you mean t4"),
        ("", "nowhere.json --gpu t4", "Cannot read nowhere.json"),
        ("", "p.json --gpu t4 --report p.json", "would replace a profile"),
        ("", "p.json --gpu t4 --format pdf", "Unknown format"),
        ("", "p.json --gpu t4 --max-growth 5", "needs a --baseline"),
        ("", "p.json --gpu t4 --baseline p.json", "not a result of"),
        ("", "p.json --gpu t4 --probe", "--probe needs a GPU"),
        ("", "p.json --gpu t4 --slurm", "[slurm.cards."),
        ("[slurm.cards.l4]", "p.json --gpu t4 --slurm", "no [slurm.cards.t4]"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(cli, tmp_path, monkeypatch, config, flags, message):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / "p.json", SMALL)
    (tmp_path / "memplan.toml").write_text(config)
    done = cli(f"check {flags}")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_the_github_action_passes_on_the_exit_code_and_writes_the_summary(tmp_path):
    program = tmp_path / "memplan"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m memplan "$@"\n')
    program.chmod(0o755)
    profile = write_json(tmp_path / "a $(b).json", entry("nameless", model=None))
    runner = {"RUNNER_TEMP": tmp_path, "GITHUB_OUTPUT": tmp_path / "out", "GITHUB_STEP_SUMMARY": tmp_path / "summary"}
    inputs = {"FILES": f"{profile}\n", "GPU": "t4,l4", "ARGS": "--allow-unknown\n--allow-tight"}
    environment = {**os.environ, **runner, **inputs, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run([ROOT / "scripts/github-action"], env=environment, capture_output=True, text=True)
    assert done.returncode == 3 and done.stdout.count("::warning") == 2
    outputs = dict(line.split("=", 1) for line in (tmp_path / "out").read_text().splitlines())
    assert Path(outputs["markdown"]).read_text() == (tmp_path / "summary").read_text()
    assert json.loads(Path(outputs["json"]).read_text())["counts"]["unknown"] == 2


@pytest.mark.slow
def test_a_command_runs_only_if_the_config_declares_it(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(
        "import sys, torch\nassert sys.argv[1:3] == ['--model', 'Mine'], sys.argv\nopen('ran', 'w')\n"
        "torch.empty(int(sys.argv[-1]), 2**22, device='cuda')"
    )
    job = {"name": "own", "cmd": f"{sys.executable} job.py", "args": {"--model": "Mine", "--batch-size": 512}}
    profile = write_json(tmp_path / "p.json", job)
    assert cli(f"check {CARD}", profile).returncode == 3 and not (tmp_path / "ran").exists()
    (tmp_path / "memplan.toml").write_text(f"[entries.own]\ncommand = {[sys.executable, 'job.py', '{args}']}")
    assert cli(f"profile trim {CARD} -o small.json", profile).returncode == 0
    # Each sample takes 16 MiB of the 2.2 GiB that the allocator may have.
    assert json.loads((tmp_path / "small.json").read_text())[0]["args"]["--batch-size"] == 128


def test_a_failing_check_says_what_to_run_next(check):
    assert "memplan advise alexnet" in check("", LARGE).stdout


def test_a_typo_is_bad_input_once_the_other_entries_are_checked(check):
    done = check("--json --allow-unknown", entry("typo", "resnet5O"), LARGE)
    assert [row["verdict"] for row in json.loads(done.stdout)["entries"]] == ["unknown", "oom"]
    assert done.returncode == 2 and "Did you mean resnet50" in done.stderr


def test_too_large_is_too_large_on_a_card_that_lacks_the_precision(cli, tmp_path):
    assert cli("check --gpu t4", write_json(tmp_path / "p.json", entry("a", batch=2**15, bf16=""))).returncode == 1


def test_many_batch_sizes_cost_few_traces_and_get_the_same_verdicts(check, monkeypatch, sizes):
    asked, trace_job = [], traces.trace_job
    monkeypatch.setattr(traces, "trace_job", lambda *args: asked.append(args[0].batch_size) or trace_job(*args))
    rows = json.loads(check("--json", *(entry(f"b{n}", batch=n) for n in range(20, 4020, 20))).stdout)["entries"]
    assert len(asked) < 40
    assert {row["verdict"] for row in rows if row["batch_size"] < 0.9 * sizes.batch_size} == {"fits"}
    assert {row["verdict"] for row in rows if row["batch_size"] > 1.2 * sizes.max_batch_size} == {"oom"}
    between = [row for row in rows if any("interpolated" in line for line in row["assumptions"])]
    for row in (between[0], *rows[10:14], between[-1]):
        exact = memplan.estimate(memplan.Workload("alexnet"), row["batch_size"], gpu_mem="3GiB")
        assert (row["verdict"], row["needed_bytes"]) == (exact.verdict, pytest.approx(exact.needed_bytes, rel=0.1))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_no_bug():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([sys.executable, "-m", "memplan", "gpus"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "Error: Cannot write the output: No space left on device.\n")


def test_an_assumption_of_one_entry_comes_with_its_name(check):
    assumptions = check("", SMALL, entry("tuned", cudnn_benchmark="")).stdout.split("Assumptions")[1]
    assert "- The card is" in assumptions and "- tuned: With cudnn.benchmark" in assumptions
    assert "small" not in assumptions
