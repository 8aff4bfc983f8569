"""One program for each thing that a long run must get right, beside the turns that it leaves out."""

import random
import re
import sys

import pytest
import torch

from gpu_catalog import GIB
from memplan.following.data.kinds import kind_of
from memplan.following.data.reshuffling import most_growth, summed_axes
from memplan.virtual.values.branches import only_prints_memory
from tests.support.scripts import HEAD, run, said, write

pytestmark = pytest.mark.slow


def test_a_script_that_halves_its_batch_is_judged_by_what_it_settles_on(cli, tmp_path):
    body = """
        rows = 3 * 2**18
        while True:
            try:
                step(torch.empty(rows, 1024, device="cuda"))
                break
            except torch.OutOfMemoryError:
                rows //= 2
        for _ in range(3):
            step(torch.empty(rows, 1024, device="cuda"))
        assert rows == 3 * 2**16, rows
        """
    code, found, errors = run(cli, write(tmp_path, body))
    assert code == 0, errors + said(found)
    assert 9 * GIB < found["peak_allocated_bytes"] < 11 * GIB


def test_a_script_that_swallows_running_out_does_not_fit(cli, tmp_path):
    body = """
        for _ in range(3):
            try:
                step(torch.empty(2**20, 1024, device="cuda"))
            except Exception as error:
                print(error)
        """
    assert run(cli, write(tmp_path, body))[0] == 1


def test_a_swallowed_crash_that_an_invented_value_caused_never_fits(cli, tmp_path):
    body = """
        names = {}
        for _ in range(3):
            loss = step(torch.ones(8, 1024)).item()
            try:
                print(names[round(loss, 2)])
                step(torch.empty(2**20, 1024, device="cuda"))
            except KeyError:
                pass
        """
    code, found, _ = run(cli, write(tmp_path, body))
    assert code == 3 and "invented value" in found["reason"] and "train.py:" in found["reason"]


def test_exhaustive_settles_what_a_refusal_names(cli, tmp_path):
    body = """
        import zlib
        for number in range(1500):
            step(torch.ones(8, 1024))
            if zlib.crc32(str(number).encode()) == zlib.crc32(b"1400"):
                torch.empty(2**33, device="cuda")
        """
    script = write(tmp_path, body)
    code, found, _ = run(cli, script, "--gpu t4 --follow 0.5")
    assert code == 3
    assert re.search(r"train.py:18, which hangs on `number`.*--exhaustive", found["reason"]), found["reason"]
    code, found, _ = run(cli, script, "--gpu t4 --follow 0.5 --exhaustive")
    assert code == 1 and found["reach"]["optimizer_steps"] == 1500 and not found["reach"]["shortened"]


def test_a_checkpoint_that_is_loaded_back_takes_memory(cli, tmp_path):
    body = """
        table = torch.empty(2**31, device="cuda")
        torch.save({"table": table}, "checkpoint.pt")
        loaded = torch.load("checkpoint.pt", map_location="cuda")
        """
    code, found, _ = run(cli, write(tmp_path, body))
    assert code == 1 and found["peak_allocated_bytes"] > 16 * GIB


def test_experts_that_share_out_the_rows_keep_each_row_once(cli, tmp_path):
    body = """
        class Mixture(nn.Module):
            def __init__(self):
                super().__init__()
                self.gate = nn.Linear(1024, 16)
                self.experts = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(16))
            def forward(self, x):
                choices, mixed = self.gate(x).argmax(-1), torch.zeros_like(x)
                for number, expert in enumerate(self.experts):
                    is_chosen = choices == number
                    mixed[is_chosen] = expert(x[is_chosen])
                return mixed
        model.insert(0, Mixture().cuda())
        for _ in range(3):
            step(torch.empty(2**17, 1024, device="cuda"))
        """
    code, found, _ = run(cli, write(tmp_path, body))
    assert code == 0 and found["peak_allocated_bytes"] < 10 * GIB


def test_a_handler_of_the_exit_counts_even_if_it_came_before_torch(cli, tmp_path):
    head = 'import atexit\natexit.register(lambda: torch.empty(2**33, device="cuda"))\n' + HEAD
    assert run(cli, write(tmp_path, "", head=head))[0] == 1


def test_a_slow_machine_gets_the_same_answer(cli, tmp_path):
    body = """
        import select, sys, time
        for epoch in range(36):
            began = time.time()
            for number in range(10_000):
                loss = step(torch.ones(8, 1024))
            select.select([], [], [], float(sys.argv[1]))
            print(loss.item(), time.time() - began)
        """
    script = write(tmp_path, body)
    quick, slow = (run(cli, script, "--gpu t4 --follow 3", pause)[1] for pause in ("0", "1"))
    assert quick["verdict"] == "fits" and quick["reach"]["optimizer_steps"] == 360_000
    assert all(quick[key] == slow[key] for key in ("verdict", "reach", "peak_allocated_bytes", "peak_reserved_bytes"))


@pytest.mark.parametrize(
    ("source", "only_prints"),
    [
        ("print(memory_allocated() / 2**20)", True),
        ("if on:\n    print(text.format(\n        str(meters), peak=max_memory_allocated() / MB))", True),
        ("if memory_allocated() > 5: print('full')", False),
        ("if (memory_allocated()\n  > max_memory_allocated()): print('full')", False),
        ("print(grow(memory_allocated()))", False),
        ("print(held := memory_allocated())", False),
        ("print(1); held = memory_allocated()", False),
        ("print(memory_allocated() > 5 and grow())", False),
    ],
)
def test_memory_that_is_asked_for_decides_nothing_only_if_it_goes_straight_into_a_message(
    tmp_path, source, only_prints
):
    (tmp_path / "job.py").write_text(source)
    assert only_prints_memory(str(tmp_path / "job.py"), source.count("\n") + 1) is only_prints


def test_the_allocators_figures_hold_a_spike_that_comes_after_many_allocations(cli, tmp_path):
    body = """
        for _ in range(90_000):
            torch.empty(8, device="cuda")
        torch.empty(2**28, device="cuda")
        step(torch.ones(8, 1024))
        assert 2**30 < torch.cuda.max_memory_allocated() <= torch.cuda.memory_reserved() < 2**31
        """
    code, found, errors = run(cli, write(tmp_path, body), "--gpu t4 --exhaustive")
    assert code == 0, errors + said(found)


@pytest.mark.parametrize(
    "logging",
    [
        "peak = torch.cuda.max_memory_allocated()",
        "if number % 50 == 0: peak = torch.cuda.max_memory_allocated(); torch.cuda.reset_peak_memory_stats()",
        "if number % 1000 == 0 and torch.cuda.memory_reserved() > 2**33: torch.cuda.empty_cache()",
    ],
)
def test_a_long_script_that_keeps_an_eye_on_its_memory_fits(cli, tmp_path, logging):
    body = f"""
        for number in range(100_000):
            step(torch.ones(8, 1024))
            {logging}
        """
    code, found, errors = run(cli, write(tmp_path, body), "--gpu t4 --follow 5")
    assert code == 0, errors + said(found)


def test_a_size_that_hangs_on_a_peak_in_turns_that_were_left_out_is_unknown_and_named(cli, tmp_path):
    body = """
        for _ in range(100_000):
            step(torch.ones(8, 1024))
        step(torch.ones(torch.cuda.max_memory_allocated() // 2**20, 1024))
        """
    done = cli("run --gpu t4 --follow 5 --", sys.executable, write(tmp_path, body))
    assert done.returncode == 3
    assert re.search(
        r"allocator's figures that it reads at \S*train.py:\d+ are invented", " ".join(done.stdout.split())
    )


def test_another_shuffle_can_enlarge_joined_batches_and_those_padded_on_two_axes():
    draw = random.Random(0).randint

    def growth(sample, collate):
        summed = summed_axes(kind_of(collate([one := sample()])), kind_of(collate([one, one])))
        return most_growth([kind_of(collate([sample() for _ in range(8)])) for _ in range(50)], summed)

    def rows():
        return torch.empty(draw(10, 500), 3)

    assert growth(rows, torch.nn.utils.rnn.pad_sequence) == 1
    assert 1.1 < growth(rows, torch.cat) < 1.6
    upright, flat = kind_of(torch.empty(2, 3, 640, 480)), kind_of(torch.empty(2, 3, 480, 640))
    assert most_growth([upright, flat], ()) == 640 / 480
