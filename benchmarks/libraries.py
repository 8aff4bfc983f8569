"""Record the peaks of the small jobs on outside libraries on a real GPU, for the tests.

python -m benchmarks.libraries [--output FILE]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_TESTS = Path(__file__).parents[1] / "tests"
PROGRAMS = {path.stem: path for path in sorted((_TESTS / "libraries" / "programs").glob("on_*.py"))}
RECORDINGS = _TESTS / "data" / "libraries.json"


def _measure(program: Path) -> dict[str, int | str]:
    """For each job its peak of allocated bytes, or its error."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, program, peaks := Path(folder, "peaks.json")], check=False)
        return json.loads(peaks.read_text()) if peaks.exists() else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=RECORDINGS)
    with ThreadPoolExecutor(len(PROGRAMS)) as pool:
        peaks = dict(zip(PROGRAMS, pool.map(_measure, PROGRAMS.values()), strict=True))
    parser.parse_args().output.write_text(json.dumps(peaks, indent=2) + "\n")


if __name__ == "__main__":
    main()
