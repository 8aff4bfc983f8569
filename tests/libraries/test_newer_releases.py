"""memplan with transformers 5.27, against what an H200 did with that release. `scripts/test-slow` installs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.accuracy.rows import FOLDER
from gpu_catalog import GIB, MIB

PACKAGES = Path(__file__).parents[2] / ".venv" / "newer" / "site-packages"
MIXTURE = f"hf:{FOLDER / 'configs' / 'moe-small.json'}"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PACKAGES.exists(), reason="needs the newer transformers")]


def answer(command, flags):
    """In a process of its own, since a worker that is kept has imported the usual release."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(PACKAGES), os.environ["PYTHONPATH"]])}
    words = [sys.executable, "-m", "memplan", command, MIXTURE, "--precision", "bf16-true", "--json", *flags.split()]
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_a_fast_card_copies_its_experts_for_more_tokens_than_a_slow_one():
    flags = "--mode generate --seq-len 16 --new-tokens 16 -b 8"
    fast = answer("estimate", f"{flags} --gpu h200")
    assert fast["peak_allocated_bytes"] == pytest.approx(1.88 * GIB, abs=6 * MIB)
    assert answer("estimate", f"{flags} --gpu l4")["peak_allocated_bytes"] < GIB


def test_the_copies_of_the_experts_set_the_limit():
    found = answer("fit", "--mode infer --seq-len 1 --gpu h200 --allocator-cap 1GiB")
    assert found["max_batch_size"] == 26


def test_a_mixture_is_trained_on_a_card_with_no_grouped_kernel():
    found = answer("estimate", "--seq-len 64 -b 2 --gpu t4 --precision fp16")
    assert found["breakdown"]["gradients_bytes"] > 0 and found["verdict"] == "fits"
