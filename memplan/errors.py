"""The two ways in which a question goes unanswered."""

import difflib
from collections.abc import Iterable

from memplan.findings import Findings


class BadInputError(ValueError):
    """The question is wrong, and the message says how to mend it. Commands exit with 2."""


class CouldNotTellError(Exception):
    """The question is fine, but memplan cannot follow the workload. It becomes the verdict `unknown`."""

    @property
    def findings(self) -> Findings:
        return self.args


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing if none is near."""
    near = difflib.get_close_matches(name.lower(), list(known), n=3)
    return f" Did you mean {', '.join(near)}?" if near else ""
