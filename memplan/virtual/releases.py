"""The releases of the libraries that memplan was tried with. A program's environment may have any other."""

import re
import sys
from collections.abc import Iterator

from memplan.findings import Doubt, Finding, Kind, Note

# The rules for kernels are torch's own, so another torch could need more. Of transformers, the very code is run.
_TRIED: dict[str, tuple[tuple[int, int], tuple[int, int], Kind]] = {
    "torch": ((2, 6), (2, 14), Doubt.RELEASE_UNTRIED),
    "transformers": ((4, 50), (5, 27), Note.RELEASE_UNTRIED),
}


def untried_releases() -> Iterator[Finding]:
    for library, (first, last, kind) in _TRIED.items():
        release = str(getattr(sys.modules.get(library), "__version__", ""))
        number = tuple(map(int, re.findall(r"\d+", release)[:2]))
        if number and not first <= number <= last:
            yield kind(library=library, release=release, first="{}.{}".format(*first), last="{}.{}".format(*last))
