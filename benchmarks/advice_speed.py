"""The time of `memplan advise`, against a bare import of torch. Run: python -m benchmarks.advice_speed"""

import subprocess
import sys
import time

_COMMANDS = {
    "import torch, torchvision": ["-c", "import torch, torchvision"],
    "advise resnet101": ["-m", "memplan", "advise", "resnet101", "--batch-size", "128", "--gpu", "v100-16gb"],
}


def _seconds(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], capture_output=True, check=False)
    return time.perf_counter() - started


def main() -> None:
    best = {name: min(_seconds(arguments) for _ in range(3)) for name, arguments in _COMMANDS.items()}
    for name, seconds in best.items():
        print(f"{name}: {seconds:.1f} s, {seconds / min(best.values()):.1f} times the import")


if __name__ == "__main__":
    main()
