"""Time and host memory of cold commands, against a bare import of torch and torchvision in the same run.

python -m benchmarks.speed
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

_ROUNDS = 5
_MEMPLAN = [sys.executable, "-m", "memplan"]
_BARE_IMPORT = [sys.executable, "-c", "import torch, torchvision"]
_COMMANDS = (
    "fit resnet101 --gpu v100-16gb --fp16 --no-probe",
    "fit resnet101 --gpu-mem 16GB --fp16 --no-probe",
    "estimate resnet101 --gpu v100-32gb --batch-size 128",
    "gpus",
    "--help",
)
_SEVEN_BILLION = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 11008}


def _seconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def _compare_times() -> str:
    commands = {"(bare import)": _BARE_IMPORT} | {text: [*_MEMPLAN, *text.split()] for text in _COMMANDS}
    _seconds(_BARE_IMPORT)  # fills the disk cache
    rounds = [{name: _seconds(command) for name, command in commands.items()} for _ in range(_ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in commands}
    rows = [(name, seconds, seconds / medians["(bare import)"]) for name, seconds in medians.items()]
    return tabulate(rows, ["Command", "Seconds", "Ratio"], floatfmt=".2f")


def _large_model() -> str:
    """wait4 reports the largest process among the command and the children that it waited for."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_SEVEN_BILLION))
        arguments = f"estimate hf:{folder} --batch-size 1 --seq-len 2048 --precision bf16-true --gpu h100-80gb"
        started = time.perf_counter()
        process = subprocess.Popen([*_MEMPLAN, *arguments.split()], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the estimate of the 7B model failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"A 7B Llama: {time.perf_counter() - started:.1f} s, {peak_bytes / 2**30:.2f} GiB of host memory"


if __name__ == "__main__":
    print(_compare_times(), _large_model(), sep="\n\n")
