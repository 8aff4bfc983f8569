"""No shortcut changes an answer. The benchmarks fork, so each runs in a process of its own."""

import ast
import subprocess
import sys

import pytest


def benchmark(name, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("count", [8, pytest.param(32, marks=pytest.mark.slow)])
def test_generated_programs_get_the_answer_of_an_exhaustive_run(count):
    outcomes = ast.literal_eval(benchmark("following.attack", count, count)[-1])
    assert "wrong" not in outcomes and outcomes.get("undecided", 0) <= 0.15 * count


@pytest.mark.slow
def test_a_generated_program_whose_known_turns_come_back_at_a_higher_level_is_not_wrong():
    assert "wrong" not in ast.literal_eval(benchmark("following.attack", 5262, 1)[-1])


@pytest.mark.slow
def test_no_trap_is_said_to_fit():
    verdicts = [line.split()[-1] for line in benchmark("following.traps")]
    assert set(verdicts) == {"oom", "unknown"}


@pytest.mark.slow
def test_programs_that_peak_late_get_no_wrong_verdict_and_mostly_get_one():
    outcomes = ast.literal_eval(benchmark("following", "--follow", 8)[-1])
    assert "wrong" not in outcomes and outcomes["right"] >= 0.8 * sum(outcomes.values()), outcomes
