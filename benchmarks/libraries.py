"""Record the peaks of the small jobs on outside libraries on a real GPU, for the tests.

python -m benchmarks.libraries [--output FILE]
"""

import argparse
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_TESTS = Path(__file__).parents[1] / "tests"
PROGRAMS = {path.stem: path for path in sorted((_TESTS / "libraries" / "programs").glob("on_*.py"))}
RECORDINGS = _TESTS / "data" / "libraries.json"


def peaks_in(output: str) -> dict[str, int | str]:
    """For each job its peak of allocated bytes, or its error."""
    return {name: json.loads(outcome) for name, outcome in re.findall(r"^peak of (\w+): (.*)$", output, re.MULTILINE)}


def _measure(program: Path) -> dict[str, int | str]:
    return peaks_in(subprocess.run([sys.executable, program], stdout=subprocess.PIPE, text=True, check=False).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=RECORDINGS)
    with ThreadPoolExecutor(len(PROGRAMS)) as pool:
        peaks = dict(zip(PROGRAMS, pool.map(_measure, PROGRAMS.values()), strict=True))
    parser.parse_args().output.write_text(json.dumps(peaks, indent=2) + "\n")


if __name__ == "__main__":
    main()
