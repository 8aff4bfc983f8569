"""Probes of whole programs, and of the modes, on a real GPU."""

import json
import sys

import pytest

import memplan
from gpu_catalog import GIB
from memplan import Workload
from tests.support.scripts import write

pytestmark = pytest.mark.gpu
LLAMA = {"model": "hf:tests/data/configs/llama", "seq_len": 512, "precision": "bf16"}


def test_a_scripts_batch_is_confirmed_under_the_same_guards(cli, tmp_path):
    (tmp_path / "best.pt").write_text("real")
    script = write(
        tmp_path,
        f"""
        import sys
        while True:
            step(torch.ones(int(sys.argv[1]) * 1024, 1024, device="cuda"))
            torch.save(model.state_dict(), {str(tmp_path / "best.pt")!r})
        """,
    )
    done = cli("fit --gpu-mem 3GiB --follow 5 --probe --json --", sys.executable, script, "{batch}")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    print(found["predicted_max_batch_size"], [(probe["batch_size"], probe["outcome"]) for probe in found["probes"]])
    assert found["confirmed"] and found["measured_max_batch_size"] == pytest.approx(found["max_batch_size"], abs=1)
    assert (tmp_path / "best.pt").read_text() == "real"


def test_a_probe_that_saves_a_checkpoint_runs_under_the_kernels_guard(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "best.pt").write_text("real")
    body = """
        for (x,) in DataLoader(TensorDataset(torch.ones(800, 1024)), 8, num_workers=2, pin_memory=True):
            step(x)
        for name in ("best.pt", "new.pt"):
            torch.save(model.state_dict(), name)
            model.load_state_dict(torch.load(name))
        """
    done = cli("run --gpu-mem 3GiB --probe --json --", sys.executable, write(tmp_path, body))
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    about_guard = [line for line in found["assumptions"] if "guard" in line]  # which says why, if the kernel refused
    print(found["confirmed_on"], found["probes"], about_guard)
    assert (tmp_path / "best.pt").read_text() == "real" and not (tmp_path / "new.pt").exists()
    assert [(probe["outcome"], probe["guard"]) for probe in found["probes"]] == [("fits", "kernel")], about_guard


def test_nccl_starts_behind_the_guard_for_a_script_and_for_a_factory(cli, tmp_path):
    body = """
        torch.distributed.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(model)
        for _ in range(5):
            step(torch.ones(8, 1024))
        """
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "1"]
    done = cli("run --probe --json --", *launcher, write(tmp_path, body))
    assert done.returncode == 0, done.stdout + done.stderr
    assert [(probe["outcome"], probe["guard"]) for probe in json.loads(done.stdout)["probes"]] == [("fits", "kernel")]
    found = memplan.estimate(Workload("tests/factories.py:mlp", input_shape=(1024,), strategy="ddp"), 8, probe=True)
    assert [(probe.outcome, probe.guard) for probe in found.probes] == [("fits", "kernel")], found.reason


def test_the_limit_of_a_program_that_is_not_pytorch_is_found(cli, tmp_path):
    pytest.importorskip("cupy")
    body = "import sys, time, cupy\nheld = cupy.ones((int(sys.argv[1]), 2**22), 'float32')\ntime.sleep(0.3)"
    done = cli("fit --gpu-mem 4GiB --probe --black-box --json --", sys.executable, write(tmp_path, body, ""), "{batch}")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    print(found["max_batch_size"], [(probe["batch_size"], probe["outcome"]) for probe in found["probes"]])
    assert found["confirmed"] and 3 * GIB < found["max_batch_size"] * 2**24 < 4 * GIB


@pytest.mark.parametrize(
    "fields",
    [{"strategy": "fsdp", "gpus": 8}, {"cuda_graph": True}, {"compile": True}],
    ids=["fsdp", "graph", "compile"],
)
def test_a_probe_runs_each_mode(fields):
    # Compiling takes longer than this limit, and must not count against it.
    timeout_s = 15 if "compile" in fields else 600
    found = memplan.estimate(Workload(**LLAMA, **fields), 8, probe=True, probe_timeout=timeout_s)
    assert found.fits and found.confirmed, found.reason
    assert found.probes[0].peak_allocated_bytes == pytest.approx(found.peak_allocated_bytes, rel=0.03)
