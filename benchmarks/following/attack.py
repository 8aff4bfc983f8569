"""Compares the answers for generated programs, given little work to spend, with those of `--exhaustive`.

python -m benchmarks.following.attack FIRST_SEED COUNT
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.following import forked
from benchmarks.following.generator import LIBRARY, generate
from memplan.records.results import Estimate, Verdict

# Rows of 16 KiB each: a peak that is easy to see, and one that no T4 holds.
_FITS_A_T4 = 2**15
_FAILS_ON_A_T4 = 2**20
# Enough to run a whole program, but so little that turns are left out from the first few on.
_FOLLOW_S = 0.6


def outcomes_of(seeds: Iterable[int]) -> Iterator[str]:
    """Yield "right", "right, run whole", "undecided" or "wrong" for each, and print all but the first."""
    with tempfile.TemporaryDirectory() as folder:
        libraries = Path(folder, "site-packages")
        libraries.mkdir()
        (libraries / "trainlib.py").write_text(LIBRARY)
        for seed in seeds:
            program = generate(seed)
            script = Path(folder, f"program_{seed}.py")
            script.write_text(program.source)
            rows = _FAILS_ON_A_T4 if seed % 2 else _FITS_A_T4
            reference = forked.estimate(script, rows, "reference", libraries=libraries, exhaustive=True)
            found = forked.estimate(script, rows, "as it is", libraries=libraries, follow=_FOLLOW_S)
            outcome = _compared(found, reference, is_exact=not program.hangs_on_the_unknown)
            if outcome != "right":
                peaks = f"{found.peak_allocated_bytes} for {reference.peak_allocated_bytes}"
                print(seed, outcome, program.kinds, found.verdict, reference.verdict, peaks, found.reason, flush=True)
            yield outcome


def _compared(found: Estimate, reference: Estimate, *, is_exact: bool) -> str:
    """What hangs on a loss may go otherwise than in the reference, and so may need more."""
    if found.verdict is Verdict.UNKNOWN:
        return "undecided"
    is_too_low = (found.peak_allocated_bytes or 0) < (reference.peak_allocated_bytes or 0)
    if reference.verdict is Verdict.UNKNOWN:  # a draw that it never made could still come
        return "wrong" if found.verdict is Verdict.FITS and is_too_low else "undecided"
    if found.verdict is not reference.verdict or (found.verdict is Verdict.FITS and is_too_low):
        return "wrong"
    assert found.reach and reference.reach
    if is_exact and found.reach.optimizer_steps != reference.reach.optimizer_steps:
        return "wrong"
    return "right" if found.reach.shortened else "right, run whole"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    arguments = parser.parse_args()
    outcomes = Counter(outcomes_of(range(arguments.first_seed, arguments.first_seed + arguments.count)))
    print(dict(outcomes))
    sys.exit(bool(outcomes["wrong"]))


if __name__ == "__main__":
    main()
