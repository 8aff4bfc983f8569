"""Run each program at a size that fits a T4 and at one that does not, and count the verdicts.

python -m benchmarks.following [PATTERN] [--follow SECONDS]
"""

import argparse
import re
import sys
from collections import Counter

from benchmarks.following.outcomes import outcomes_of
from benchmarks.following.programs import PROGRAMS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--follow", type=float, default=60)
    arguments = parser.parse_args()
    outcomes = Counter(outcomes_of(filter(re.compile(arguments.pattern).search, PROGRAMS), arguments.follow))
    print(dict(outcomes))
    sys.exit(bool(outcomes["wrong"]))


if __name__ == "__main__":
    main()
