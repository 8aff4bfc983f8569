"""Puts findings into words."""

from collections.abc import Iterable
from dataclasses import replace
from string import Formatter
from typing import Any, TypeVar

from gpu_catalog import format_bytes
from memplan.findings import Finding, Obstacle
from memplan.records.activity import Activity
from memplan.records.results import Answer
from memplan.reports.sentences import PROBE_CAN_TELL, SENTENCES, USE_A_PROBE

_Answer = TypeVar("_Answer", bound=Answer)


def few(items: Iterable[str], most: int = 4) -> str:
    unique = list(dict.fromkeys(items))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most:,} more" if len(unique) > most else "")


class _Figures(Formatter):
    def format_field(self, value: Any, spec: str) -> Any:
        own: dict[str, Any] = {"size": format_bytes, "list": ", ".join, "either": " or ".join, "few": few}
        own["many"] = lambda items: few(items, 20)
        return own[spec](value) if spec in own else super().format_field(value, spec)


def sentence(finding: Finding) -> str:
    words = SENTENCES[finding.kind]
    if callable(words):
        return words(finding)
    return _Figures().format(words, where=finding.where, **dict(finding.figures)).strip()


def sentences(findings: Iterable[Finding | None]) -> str:
    found = list(filter(None, findings))
    advice = [USE_A_PROBE] * any(finding.kind in PROBE_CAN_TELL for finding in found)
    return " ".join([*dict.fromkeys(map(sentence, found)), *advice])


def worded(answer: _Answer) -> _Answer:
    """With `reason` and `assumptions` filled in. An obstacle that a probe has overcome is no longer worth a word."""
    others = (f for f in answer.grounds.findings if f not in answer.reasons and not isinstance(f.kind, Obstacle))
    return replace(answer, reason=sentences(answer.reasons), assumptions=tuple(dict.fromkeys(map(sentence, others))))


def activity_line(activity: Activity) -> str:
    on_gpu = f" on {activity.gpu}" if activity.gpu else ""
    step = f": step {activity.step} of {activity.steps}" if activity.step else ""
    return f"{activity.doing} {activity.subject}{on_gpu}{step}"
