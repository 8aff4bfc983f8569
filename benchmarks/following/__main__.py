"""Run each program at a size that fits a T4 and at one that does not, and count the verdicts.

python -m benchmarks.following [PATTERN] [--follow SECONDS]
"""

import argparse
import re
import sys
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path

import memplan
from benchmarks.following.programs import FAILS_ON_A_T4, FITS_A_T4, HEAD, PROGRAMS


def _outcome(script: Path, rows: int, right: str, follow: float) -> str:
    began = time.monotonic()
    found = memplan.run(memplan.Command([sys.executable, script, str(rows)], follow=follow), "t4")
    outcome = "right" if found.verdict == right else "undecided" if found.verdict == "unknown" else "wrong"
    reason = "" if outcome == "right" else found.reason
    print(f"{script.stem:22}{rows:8} {outcome:10}{time.monotonic() - began:4.0f} s  {reason or ''}", flush=True)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--follow", type=float, default=60)
    arguments = parser.parse_args()
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(re.compile(arguments.pattern).search, PROGRAMS):
            script = Path(folder, f"{name}.py")
            script.write_text(HEAD + textwrap.dedent(PROGRAMS[name]))
            for rows, right in ((FITS_A_T4, "fits"), (FAILS_ON_A_T4, "oom")):
                outcomes[_outcome(script, rows, right, arguments.follow)] += 1
    print(dict(outcomes))
    sys.exit(bool(outcomes["wrong"]))


if __name__ == "__main__":
    main()
