"""The cache on disk: it answers with no worker, and never with something stale, damaged or planted."""

import gzip
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import memplan
from gpu_catalog import load_catalog
from memplan import Command, Workload
from memplan.cache import codec, folder, installation
from memplan.cache.model_cache import ModelCache
from memplan.child.worker import worker
from memplan.jobs.kinds import job_for
from memplan.records.permissions import Permissions
from memplan.records.trace import Detail
from memplan.tracing import traces


@pytest.fixture
def asked(monkeypatch):
    """The batch sizes that reach a worker."""
    sizes, trace_job = [], traces.trace_job
    monkeypatch.setattr(traces, "trace_job", lambda *args: sizes.append(args[0].batch_size) or trace_job(*args))
    return sizes


def small(**changes):
    return Workload("squeezenet1_1", **{"input_shape": (3, 64, 64), "mode": "infer"} | changes)


def entries():
    return sorted(folder.cache_folder().glob("predictions/*"))


def is_kept(workload):
    fresh = object()
    ModelCache(workload).remembered(lambda: "kept", "question")
    return ModelCache(workload).remembered(lambda: fresh, "question") is not fresh


def test_a_repeat_gives_the_same_answer_and_starts_no_process(cli):
    first = cli("fit squeezenet1_1 --mode infer --gpu t4 --json")
    code = "import subprocess, sys; subprocess.Popen.__init__ = None; from memplan.cli import main; main()"
    again = subprocess.run([sys.executable, "-c", code, *first.args], capture_output=True, text=True)
    assert (again.returncode, again.stdout) == (0, first.stdout)


def test_a_trace_serves_other_cards_and_limits_but_an_answer_does_not(asked, monkeypatch):
    questions = [{"gpu": "t4"}, {"gpu": "h100-80gb"}, {"gpu": "t4", "allocator_cap": "8MiB"}, {}]
    found = [memplan.estimate(small(), 8, **question) for question in questions]
    assert asked == [8] and [answer.verdict for answer in found] == ["fits", "fits", "oom", None]
    assert found == [memplan.estimate(small(), 8, **question) for question in questions]
    monkeypatch.setenv("MEMPLAN_NO_CACHE", "1")
    assert found == [memplan.estimate(small(), 8, **question) for question in questions]


def test_a_card_is_known_by_its_figures_and_not_its_name():
    card = load_catalog().find("t4")
    assert memplan.estimate(small(), 8, card).fits
    assert not memplan.estimate(small(), 8, replace(card, overhead_bytes=card.capacity_bytes - 2**20)).fits


def test_a_trace_with_attention_is_not_lent_to_a_card_with_other_kernels(asked):
    workload = Workload("hf:tests/data/configs/llama", precision="fp16", seq_len=64, mode="infer")
    for gpu in ("a100-80gb", "a100-40gb", "v100-16gb"):
        memplan.estimate(workload, 2, gpu)
    assert len(asked) == 2


def test_no_cache_neither_reads_nor_writes(cli, asked):
    command = "estimate squeezenet1_1 --mode infer -b 2 --gpu t4"
    assert cli(f"{command} --no-cache").returncode == 0 and not entries()
    assert cli(command).stdout == cli(f"{command} --no-cache").stdout == cli(command).stdout
    assert len(asked) == 3


def test_a_detailed_trace_comes_back_equal():
    trace = traces.trace_job(job_for(small(mode="train", strategy="fsdp"), 2), load_catalog().find("t4"), ~Detail.NONE)
    assert trace.origins and trace.layers and trace.placements and trace.findings
    assert repr(codec.decode(codec.encode(trace))) == repr(trace)


def test_damaged_entries_are_worked_out_again(asked):
    found, chance = memplan.estimate(small(), 4, "t4"), random.Random(0)
    for damage in (
        lambda content: content[: chance.randrange(len(content))],
        lambda content: content[:40] + chance.randbytes(4) + content[44:],
        lambda content: gzip.compress(gzip.decompress(content)[:41] + b"[1, 2]"),
        lambda content: gzip.compress(b"another key\n" + gzip.decompress(content)[41:]),
        lambda content: gzip.compress(gzip.decompress(content)[:41] + b'{"Trace":[1]}'),
    ):
        for path in entries():
            path.write_bytes(damage(path.read_bytes()))
        assert memplan.estimate(small(), 4, "t4") == found
    assert len(asked) == 6


def test_a_factory_sees_a_file_that_was_missing_the_last_time(tmp_path):
    source = """
import numpy, torch

def make():
    try:
        return torch.nn.Linear(8, int(numpy.loadtxt(__file__ + ".width")))
    except OSError:
        return torch.nn.Linear(8, 1024)
"""
    (tmp_path / "net.py").write_text(source)
    workload = Workload(f"{tmp_path}/net.py:make", input_shape=(8,))
    assert memplan.estimate(workload, 2, "t4").breakdown.parameters_bytes == 9 * 1024 * 4
    (tmp_path / "net.py.width").write_text("2048")
    assert memplan.estimate(workload, 2, "t4").breakdown.parameters_bytes == 9 * 2048 * 4
    assert not entries()


def test_a_factory_that_patches_torch_does_not_reach_a_model_that_is_kept():
    def meddling():
        import torch

        torch.meddled = True
        return torch.nn.Linear(8, 8)

    memplan.estimate(Workload(meddling, input_shape=(8,)), 2, "t4")
    memplan.estimate(small(), 2, "t4")
    for runs_users_code in (False, True):
        with worker("a look", permissions=Permissions() if runs_users_code else None) as child:
            assert (
                child.call("builtins:eval", "hasattr(__import__('torch'), 'meddled')", timeout_s=60) == runs_users_code
            )


@pytest.mark.parametrize(
    "model", [Command("python train.py"), lambda: None, "tests/factories.py:mlp", "tests.factories:mlp"]
)
def test_the_users_own_code_is_never_kept(model):
    assert not is_kept(Workload(model)) and not entries()
    assert is_kept(small())


def test_a_config_is_in_its_models_key(tmp_path):
    workload = Workload(f"hf:{tmp_path}")
    for text in ("{}", "{}\n"):
        (tmp_path / "config.json").write_text(text)
        assert ModelCache(workload).remembered(text.upper, "question") == text
    assert len(entries()) == 2


def test_a_model_on_the_hub_is_known_by_the_config_that_its_name_stands_for_now(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    workload, repository = Workload("hf:someone/model"), tmp_path / "models--someone--model"
    assert ModelCache(workload).remembered(lambda: "missing", "question") and not entries()
    (repository / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "config.json").write_text(commit)
        (repository / "refs" / "main").write_text(commit)
        assert ModelCache(workload).remembered(commit.upper, "question") == commit.upper()
    assert len(entries()) == 2


def test_what_was_edited_while_it_was_traced_is_not_kept(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    ModelCache(Workload(f"hf:{tmp_path}")).remembered(lambda: (tmp_path / "config.json").write_text("[]"), "question")
    assert not entries()


def test_the_installation_changes_with_releases_edits_settings_and_memplans_code(tmp_path, monkeypatch):
    files = ["lib/model.py", "lib/__init__.py", "gpu_catalog/card.py", "memplan/step.py", "memplan/planning/fit.py"]
    for name in (*files, "lib-1.0.dist-info/RECORD"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("a = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installation, "_PACKAGES", tmp_path)
    with pytest.raises(installation.ChangedError):
        installation.installation(["lib"])
    monkeypatch.setattr(installation, "_LOADED_AT_NS", 2**63)
    seen = [installation.installation(["lib"])]
    for change in (
        lambda: os.utime(tmp_path / "lib/model.py", (time.time() + 9,) * 2),
        lambda: (tmp_path / "other-2.0.dist-info").mkdir(),
        lambda: monkeypatch.setenv("TIMM_FUSED_ATTN", "0"),
        lambda: (tmp_path / "memplan/step.py").write_text("a = 2"),
        lambda: (tmp_path / "memplan/planning/fit.py").write_text("a = 2"),
        lambda: (tmp_path / "memplan/plans.json").write_text("[]"),
    ):
        change()
        seen.append(installation.installation(["lib"]))
    assert len(set(seen)) == 7


@pytest.mark.parametrize("planted", [{"Popen": ["true"]}, {"Path": []}, {"Card": []}, {"tuple": 1, "dict": 2}])
def test_an_entry_can_name_only_memplans_data(planted):
    with pytest.raises(ValueError):
        codec.decode(json.dumps(planted).encode())


def test_the_least_recently_used_entries_go_first(monkeypatch):
    monkeypatch.setattr(folder, "MOST_BYTES", 3500)
    content = random.Random(0).randbytes(1000)
    for age, key in enumerate("cba", start=1):
        folder.save(key, content)
        os.utime(folder.cache_folder() / f"predictions/{key}.json.gz", (1000 - age,) * 2)
    folder.load("a")
    folder.save("d", content)
    assert [key for key in "abcd" if folder.load(key)] == ["a", "c", "d"]


def test_writers_at_once_leave_whole_entries(monkeypatch):
    monkeypatch.setattr(folder, "MOST_BYTES", 50_000)
    contents = [random.Random(seed).randbytes(20_000) for seed in range(8)]

    def save_and_load(turn):
        folder.save(str(turn % 3), contents[turn % 8])
        return folder.load(str(turn % 3))

    with ThreadPoolExecutor(8) as pool:
        loaded = set(pool.map(save_and_load, range(100))) - {None}
    assert loaded and loaded <= set(contents)


def test_a_folder_that_cannot_be_written_costs_nothing_but_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MEMPLAN_CACHE_DIR", str(tmp_path / "file"))
    assert memplan.estimate(small(), 2, "t4").fits
