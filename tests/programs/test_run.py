"""`memplan run` and `fit` on whole programs. Each test starts an interpreter, so each checks several things."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from unittest.mock import Mock

import pytest

import memplan
import memplan.programs.launch
from gpu_catalog import GIB
from memplan.testing import assert_fits
from tests.support.scripts import HEAD, run, said, write


@pytest.mark.slow
def test_days_of_training_answer_and_the_oom_is_traced_to_a_rare_validation(cli, tmp_path):
    script = write(
        tmp_path,
        """
        for epoch in range(60):
            for (x,) in loader(8, 100_000):
                step(x)
            if epoch % 50 == 49:
                with torch.no_grad():
                    model(torch.empty(2**19, 1024, device="cuda"))
        """,
    )
    done = cli("run --gpu t4 --follow 5 --", sys.executable, script)
    assert done.returncode == 1
    assert "It runs out of memory at" in done.stdout
    assert 'train.py:20: model(torch.empty(2**19, 1024, device="cuda"))' in done.stdout
    report = " ".join(done.stdout.split())
    assert "turns of its loops" in report and "to its end" not in report


@pytest.mark.slow
def test_an_endless_loop_is_left_and_steps_stops_it(cli, tmp_path):
    script = write(
        tmp_path,
        """
        while True:
            try:
                step(torch.ones(8, 1024))
            except Exception:
                pass
        """,
    )
    code, found, _ = run(cli, script, "--gpu t4 --follow 3")
    assert (code, found["batch_size"], found["reach"]["shortened"]) == (0, None, True)
    assert found["breakdown"]["optimizer_state_bytes"] == pytest.approx(
        2 * found["breakdown"]["parameters_bytes"], 0.01
    )
    _, found, _ = run(cli, script, "--gpu t4 --steps 5")
    assert found["reach"]["optimizer_steps"] == 5 and found["reach"]["stopped_at"].endswith("train.py:10")
    assert "first 5 steps alone" in found["reason"]


@pytest.mark.slow
def test_the_script_sees_the_card(tmp_path):
    script = write(
        tmp_path,
        """
        import os, threading
        properties = torch.cuda.get_device_properties(0)
        assert (properties.major, properties.minor, torch.cuda.device_count()) == (7, 5, 1) and "T4" in properties.name
        assert 14.5 < properties.total_memory / 2**30 < 14.6 and torch.accelerator.current_accelerator().type == "cuda"
        assert not torch.cuda.is_bf16_supported(including_emulation=False)
        before = torch.cuda.memory_allocated()
        held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_allocated() - before == 2**30 <= torch.cuda.max_memory_reserved()
        assert torch.cuda.mem_get_info()[0] < properties.total_memory - 2**30
        del held
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() < 2**27
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        with torch.cuda.stream(torch.cuda.Stream()):
            noise = torch.randn(8, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
        end.record()
        assert start.elapsed_time(end) > 0 and noise.cpu().numpy().shape == (8,)
        assert torch.cuda.FloatTensor(2, 3).is_cuda and torch.ones(3, pin_memory=True).cuda().sum().item() == 3
        moved = []
        thread = threading.Thread(target=lambda: moved.append(torch.ones(2**28).to("cuda", torch.float64)))
        thread.start(), thread.join()
        assert torch.cuda.memory_allocated() > 2**31
        for (x,) in DataLoader(TensorDataset(torch.ones(800, 1024)), 8, num_workers=2, pin_memory=True):
            step(x)
        loaded = torch.load("weights.pt", map_location="cuda")
        assert loaded["w"].is_cuda and not torch.load("weights.pt")["w"].is_cuda
        assert os.environ["WANDB_MODE"] == "disabled"
        print("all seen")
        """,
        head='import torch\ntorch.save({"w": torch.ones(9)}, "weights.pt")\n' + HEAD,
    )
    command = [sys.executable, "-m", "memplan", "run", "--gpu", "t4", "--json", "--", sys.executable, script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, "all seen" in done.stderr) == (0, True), done.stderr
    assert json.loads(done.stdout)["peak_allocated_bytes"] == pytest.approx(2.1 * GIB, abs=0.1 * GIB)


def test_saving_harms_no_file_and_the_script_can_load_what_it_saved(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    precious = {name: f"real {name}".encode() for name in ("best.pt", "open.bin", "model.safetensors", "old.pt")}
    for name, content in precious.items():
        (tmp_path / name).write_bytes(content)
    script = write(
        tmp_path,
        """
        import os, safetensors.torch
        step(torch.ones(8, 1024))
        torch.save(model.state_dict(), "best.pt")
        with open("open.bin", "wb") as file:
            torch.save(optimizer.state_dict(), file)
        safetensors.torch.save_file(model.state_dict(), "model.safetensors")
        os.remove("old.pt")
        before = torch.cuda.memory_allocated()
        on_host = torch.load("best.pt", map_location="cpu")
        assert torch.cuda.memory_allocated() == before and not on_host["0.weight"].is_cuda
        model.load_state_dict(torch.load("best.pt"))
        model.load_state_dict(safetensors.torch.load_file("model.safetensors", device="cuda"))
        open("log.txt", "w").write("text is written")
        """,
    )
    code, found, _ = run(cli, script)
    assert code == 0
    assert {name: (tmp_path / name).read_bytes() for name in precious} == precious
    assert not (tmp_path / "log.txt").exists()
    assert "deletes or renames it: best.pt, model.safetensors, old.pt, open.bin" in said(found)


@pytest.mark.slow
def test_accumulation_and_the_longest_batch_are_followed(cli, tmp_path):
    script = write(
        tmp_path,
        """
        lengths = [1 + index % 7 for index in range(300)] + [2**17] + [3] * 9
        data = DataLoader(lengths, batch_size=None, collate_fn=lambda rows: torch.ones(1, 1024).expand(rows, -1))
        for index, x in enumerate(data):
            model(x.cuda()).sum().backward()
            if index % 16 == 15:
                optimizer.step()
                optimizer.zero_grad()
        """,
    )
    code, found, _ = run(cli, script)
    assert (code, found["reach"]["optimizer_steps"]) == (0, 19)
    assert 4 * GIB < found["peak_allocated_bytes"] < 7 * GIB


@pytest.mark.slow
def test_a_size_from_an_invented_value_never_fits_and_a_branch_is_tried_both_ways(cli, tmp_path):
    sized = """
        for _ in range(3):
            step(torch.ones(8, 1024))
            torch.empty(int((model(torch.ones(8, 1024).cuda()) > 0).sum().item()), 4096, device="cuda")
        """
    code, found, _ = run(cli, write(tmp_path, sized))
    assert code == 3 and "invented at" in found["reason"] and "train.py:17" in found["reason"]
    branching = """
        for _ in range(3):
            right = (model(torch.ones(8, 1024).cuda()).argmax(1) == 0).sum().item()
            if step(torch.ones(8, 1024)).item() < 0.001:
                torch.empty(2**33, device="cuda")
        """
    code, found, _ = run(cli, write(tmp_path, branching))
    assert code == 3 and "if it takes one way at `step(" in found["reason"]
    assert "train.py:17 were decided by invented values" in said(found)


@pytest.mark.slow
def test_missing_data_gives_advice_and_fake_data_stands_in(cli, tmp_path):
    script = write(
        tmp_path,
        f"""
        from torchvision import datasets, transforms
        crop = transforms.Compose([transforms.RandomResizedCrop(32), transforms.Grayscale(), transforms.ToTensor()])
        photos = datasets.ImageFolder({str(tmp_path / "photos")!r}, crop)
        digits = datasets.CIFAR100({str(tmp_path / "data")!r}, download=True, transform=crop)
        assert (len(digits), len(digits.classes), len(photos.classes)) == (50_000, 100, 1000)
        for data in (photos, digits):
            for images, labels in DataLoader(data, 16, shuffle=True):
                step(images.flatten(1))
        """,
    )
    code, found, _ = run(cli, script)
    assert code == 3 and "Data is missing" in found["reason"] and "--fake-data" in found["reason"]
    code, found, _ = run(cli, script, "--gpu t4 --fake-data --follow 3")
    assert code == 0 and "stood in for the missing CIFAR100" in said(found)
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            """
            library = torch.library.Library("mine", "DEF")
            library.define("fused(Tensor x) -> Tensor")
            library.impl("fused", torch.empty_like, "Meta")  # its CUDA kernel would be in C++
            torch.ops.mine.fused(torch.ones(3, device="cuda"))
            """,
            "mine.fused",
        ),
    ],
    ids=["extension"],
)
def test_foreign_kernels_are_named(cli, tmp_path, body, reason):
    code, found, _ = run(cli, write(tmp_path, body))
    assert code == 3 and reason in found["reason"].lower() and "--probe" in found["reason"]


def test_only_operators_that_no_recording_has_are_named_as_unchecked(cli, tmp_path):
    code, found, _ = run(cli, write(tmp_path, "x = torch.ones(8, 8).cuda()\nx.mode(), (x > 0).all()"))
    assert code == 0 and "counted by their results alone: aten.mode." in said(found)


@pytest.mark.parametrize("lazy", ["nn.LazyLinear(4096).cuda()", "nn.LazyLinear(4096, device='cuda').half().float()"])
@pytest.mark.slow
def test_a_lazy_layer_takes_what_a_plain_one_does(cli, tmp_path, lazy):
    def train(layer):
        body = f"model = {layer}\noptimizer = torch.optim.Adam(model.parameters())\nstep(torch.ones(8, 1024))"
        found = run(cli, write(tmp_path, body))[1]
        return found["peak_allocated_bytes"], found["breakdown"]["parameters_bytes"]

    assert train(lazy) == train("nn.Linear(1024, 4096).cuda()")


@pytest.mark.slow
def test_a_condition_on_a_list_of_losses_is_tried_both_ways(cli, tmp_path):
    body = """
        losses = [step(torch.ones(8, 1024)).detach() for _ in range(3)]
        if torch.tensor(losses).mean() < 0.01:
            torch.empty(2**35, device="cuda")
        """
    code, found, _ = run(cli, write(tmp_path, body))
    assert code == 3 and "It runs out of memory if it takes one way" in found["reason"]


def test_a_profiler_of_the_gpu_does_not_ask_for_the_driver(cli, tmp_path):
    body = """
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step(torch.ones(8, 1024))
        profile.key_averages().table(sort_by="cuda_time_total")
        """
    code, _, output = run(cli, write(tmp_path, body))
    assert code == 0 and "Failed to record CUDA event" not in output


def test_a_missing_package_of_kernels_is_no_fault_of_the_script(cli, tmp_path):
    code, found, _ = run(cli, write(tmp_path, "import transformer_engine"))
    assert (code, found["reason"]) == (3, "It needs transformer_engine, which is not installed.")


def test_a_program_that_never_uses_the_gpu_does_not_fit(cli, tmp_path):
    for body in ("print(1)", "import torch; torch.ones(3).sum()"):
        code, found, _ = run(cli, write(tmp_path, body, head=""))
        assert code == 3 and "never used the GPU" in found["reason"]


def test_a_crash_is_shown_without_memplans_frames(cli, tmp_path):
    code, found, errors = run(cli, write(tmp_path, "step(torch.ones(8, 1000))"))
    assert (code, found) == (2, None)
    assert 'train.py", line 7, in step' in errors and "RuntimeError" in errors
    assert f"memplan{os.sep}virtual" not in errors and f"memplan{os.sep}patching" not in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --gpu t4", "Give the command"),
        ("run --gpu t4 -- no-such-program x", "Cannot run no-such-program"),
        ("run --gpu t4 -- python no-such-script.py", "exited with code 2"),
        ("run --gpu t4 -- python train.py -b {batch}", "takes a batch size"),
        ("run --gpu t4 --steps 0 -- python train.py", "--steps must be"),
        ("fit --gpu t4 -- python train.py", "Put {batch}"),
        ("fit --gpu t4 --fp16 -- python train.py {batch}", "decides its own precision"),
        ("fit --gpu t4 --black-box -- ./bench {batch}", "needs --probe"),
        ("fit resnet18 --gpu t4 --fake-data", "is for a script"),
    ],
)
def test_bad_input(cli, arguments, message):
    done = cli(arguments)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.slow
def test_a_wrapper_that_replaces_pythonpath_runs_torchrun_as_single_ranks(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    script = write(
        tmp_path,
        """
        import os, torch.distributed as dist
        dist.init_process_group("nccl")
        assert (dist.get_world_size(), torch.cuda.device_count()) == (16, 8)
        assert int(os.environ["LOCAL_RANK"]) == dist.get_rank() % 8
        model = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model), device_ids=[0])
        for _ in range(4):
            dist.all_reduce(step(torch.ones(8, 1024)).detach())
        sizes = [torch.zeros(1, dtype=torch.long, device="cuda") for _ in range(16)]
        dist.all_gather(sizes, torch.tensor([7], device="cuda"))
        assert int(sizes[15]) == 7
        dist.barrier()
        """,
    )
    wrapper = tmp_path / "run.sh"
    variables = "export PYTHONPATH=src PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    wrapper.write_text(f"#!/bin/sh\n{variables}\ntorchrun --nnodes 2 --nproc_per_node 8 {script}\n")
    wrapper.chmod(0o700)
    done = cli("run --gpu t4 --json --", wrapper)
    found = json.loads(done.stdout)
    assert done.returncode == 0
    assert "1.09 GiB for NCCL" in said(found) and "expandable_segments:True" in said(found)


@pytest.mark.skipif(sys.platform != "linux", reason="the watchdog reads /proc")
def test_an_interpreter_that_shuts_memplan_out_is_stopped(cli, tmp_path):
    script = write(
        tmp_path, f"import torch, time; time.sleep(1); open({str(tmp_path / 'ran')!r}, 'w').write('x')", head=""
    )
    done = cli("run --gpu t4 --", sys.executable, "-E", script)
    assert done.returncode == 3 and "without memplan" in done.stdout
    assert not (tmp_path / "ran").exists()


def test_the_interpreter_needs_nothing_but_torch(cli, tmp_path, monkeypatch):
    venv.create(tmp_path / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(tmp_path / "venv")}))
    ours = ("memplan", "_memplan", "_editable", "typer", "rich", "tabulate", "platformdirs", "cloudpickle", "psutil")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith((*ours, "ruamel", "pynvml", "torchvision", "transformers", "matplotlib")):
            (packages / entry.name).symlink_to(entry)
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "step(torch.ones(8, 1024))", name="package_main.py")
    assert cli("run --gpu t4 --", tmp_path / "venv" / "bin" / "python", "-m", "package_main").returncode == 0


@pytest.mark.slow
def test_fit_finds_a_scripts_batch_in_few_runs(cli, tmp_path, monkeypatch):
    runs = Mock(wraps=memplan.programs.launch.run_guarded)
    monkeypatch.setattr(memplan.programs.launch, "run_guarded", runs)
    script = write(
        tmp_path,
        """
        import sys
        for _ in range(5):
            step(torch.empty(int(sys.argv[1].removeprefix("-b=")), 1024, device="cuda"))
        """,
    )
    done = cli("fit --gpu t4 --json --", sys.executable, script, "-b={batch}")
    found = json.loads(done.stdout)
    assert done.returncode == 0 and runs.call_count <= 5
    # A sample has its input and three tensors as wide as the hidden layer. Fragmentation can cost a fourth.
    assert 4 * (1024 + 3 * 4096) < 14.4 * GIB / found["max_batch_size"] < 4 * (1024 + 4.1 * 4096)


@pytest.mark.slow
def test_a_function_that_returns_its_step_is_asserted_to_fit():
    def training(batch_size):
        import torch

        model = torch.nn.DataParallel(torch.nn.Linear(4096, 4096).cuda())
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            optimizer.zero_grad()
            model(torch.empty(batch_size, 4096, device="cuda")).sum().backward()
            optimizer.step()

        return step

    found = assert_fits(memplan.Command(training, gpus=4), "t4", batch_size=2**16)
    assert found.reach.optimizer_steps == 3 and any("DataParallel over 4" in note for note in found.assumptions)
    with pytest.raises(AssertionError, match="DOES NOT FIT on t4"):
        assert_fits(training, "t4", batch_size=2**19)


def test_one_step_of_an_optimizer_is_not_enough_to_tell():
    def one_step():
        import torch

        model = torch.nn.Linear(8, 8).cuda()
        model(torch.ones(8, device="cuda")).sum().backward()
        torch.optim.Adam(model.parameters()).step()

    found = memplan.run(one_step, "t4")
    assert found.verdict == "unknown" and "second step" in found.reason


def test_a_call_that_torch_has_dropped_fails_here_too(cli, tmp_path):
    code, _, errors = run(cli, write(tmp_path, "step(iter(loader(8, 2)).next()[0])"))
    assert code == 2 and "no attribute 'next'" in errors
