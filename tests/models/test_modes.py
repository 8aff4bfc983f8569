"""FSDP, CUDA graphs, torch.compile and detectors, against what an H100 measured for the same loop."""

import json

import pytest

import memplan
from gpu_catalog import GIB
from memplan import BadInputError, Workload
from tests.support.scripts import run, said, write

LLAMA = {"model": "hf:tests/data/configs/llama", "seq_len": 512, "precision": "bf16"}


@pytest.mark.parametrize(
    ("fields", "batch_size", "allocated_bytes", "reserved_bytes"),
    [
        ({**LLAMA, "cuda_graph": True}, 8, 1356755968, 1826619392),
        ({"model": "resnet18", "precision": "fp16", "cuda_graph": True}, 64, 1088133120, 1595932672),
        ({**LLAMA, "compile": True}, 16, 1382484992, 1593835520),
        ({**LLAMA, "compile": True, "strategy": "fsdp", "gpus": 4}, 16, 1985985024, 2856321024),
        ({"model": "vit_b_16", "precision": "fp16", "strategy": "fsdp", "gpus": 3}, 8, 968320000, 1281359872),
        ({"model": "ssd300_vgg16", "optimizer": "sgd"}, 8, 1616761856, 2839543808),
    ],
    ids=["graph-llama", "graph-resnet", "compile", "compile-fsdp", "fsdp", "detector"],
)
def test_peaks_measured_on_an_h100(fields, batch_size, allocated_bytes, reserved_bytes):
    found = memplan.estimate(Workload(**fields), batch_size, "h100-80gb")
    assert found.fits and not any("eager" in note for note in found.assumptions)
    assert found.peak_allocated_bytes == pytest.approx(allocated_bytes, rel=0.02)
    assert found.peak_reserved_bytes == pytest.approx(reserved_bytes, rel=0.06)


def test_what_cannot_be_compiled_gets_the_eager_figure_and_says_so():
    eager, compiled = (Workload(**LLAMA, checkpointing=True, compile=compile) for compile in (False, True))
    found = memplan.estimate(compiled, 4, "h100-80gb")
    assert found.peak_allocated_bytes == memplan.estimate(eager, 4, "h100-80gb").peak_allocated_bytes
    assert any("This is the eager figure" in note for note in found.assumptions)


def test_a_step_that_waits_for_the_gpu_cannot_be_captured():
    def logs_its_loss():
        import torch

        def loss(model, batch):
            value = model(batch).sum()
            print(value.item())
            return value

        return memplan.Task(torch.nn.Linear(8, 8), lambda size, device: torch.ones(size, 8, device=device), loss)

    with pytest.raises(BadInputError, match="not permitted while a graph is being captured"):
        memplan.estimate(Workload(logs_its_loss, cuda_graph=True), 4, "t4")


def test_the_fewest_cards_fit_and_one_fewer_does_not(cli):
    def wide():
        import torch

        blocks = (torch.nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True) for _ in range(6))
        return torch.nn.Sequential(*blocks)

    workload = Workload(wide, input_shape=(16, 4096))
    found = memplan.fewest_gpus(workload, 2, "t4")
    assert found.fits and found.workload.strategy == "fsdp" and found.workload.gpus > 1
    fewer = Workload(wide, input_shape=(16, 4096), strategy="fsdp", gpus=found.workload.gpus - 1)
    assert not memplan.estimate(fewer, 2, "t4").fits
    done = cli("fit hf:tests/data/configs/llama --seq-len 64 --gpu t4 --fewest-gpus-for 2 --json")
    assert (done.returncode, json.loads(done.stdout)["workload"]["gpus"]) == (0, 1)


@pytest.mark.slow
def test_a_script_can_shard_compile_and_capture(cli, tmp_path):
    script = write(
        tmp_path,
        """
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("nccl", rank=0, world_size=64)
        giant = nn.Sequential(*(nn.Linear(2**14, 2**14) for _ in range(16)))
        for part in (*giant, giant):
            fully_shard(part)
        sharded = torch.optim.AdamW(giant.parameters())
        model = torch.compile(model)
        for _ in range(3):
            giant(torch.ones(4, 2**14, device="cuda")).sum().backward()
            nn.utils.clip_grad_norm_(giant.parameters(), 1.0)
            sharded.step()
            sharded.zero_grad()
            step(torch.ones(8, 1024))
        x, graph = torch.ones(8, 1024, device="cuda"), torch.cuda.CUDAGraph()
        optimizer = torch.optim.SGD(model.parameters())
        with torch.cuda.graph(graph):
            step(x)
        for _ in range(10**9):
            graph.replay()
        """,
    )
    code, found, errors = run(cli, script)
    assert code == 0, errors
    assert 3 * GIB < found["peak_allocated_bytes"] < 8 * GIB  # of 64 GiB unsharded
    assert "AOTAutograd's partitioner" in said(found)
