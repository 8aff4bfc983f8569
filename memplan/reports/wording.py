"""Puts findings into words."""

from collections.abc import Iterable
from dataclasses import replace
from string import Formatter
from typing import Any, TypeVar

from gpu_catalog import format_bytes
from memplan.findings import Finding, Obstacle, doubts_among
from memplan.records.acceptance import Acceptance
from memplan.records.activity import Activity
from memplan.records.offers import Offers
from memplan.records.results import Answer, Fit, ReportedFinding
from memplan.reports.sentences import PROBE_CAN_TELL, SENTENCES, USE_A_PROBE
from memplan.reports.verbosity import is_worth_showing

_Answer = TypeVar("_Answer", bound=Answer)
_Offers = TypeVar("_Offers", bound=Offers)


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
    text = words(finding) if callable(words) else _Figures().format(words, where=finding.where, **dict(finding.figures))
    return f"Accepted ({finding.id}): {text.strip()}" if finding.is_accepted else text.strip()


def sentences(findings: Iterable[Finding | None]) -> str:
    found = list(filter(None, findings))
    texts = list(dict.fromkeys(map(sentence, found)))
    if any(finding.kind in PROBE_CAN_TELL for finding in found):
        texts.append(USE_A_PROBE)
    return " ".join(texts)


def reported(findings: Iterable[Finding], acceptance: Acceptance, where: str = "") -> tuple[ReportedFinding, ...]:
    """`where` is the place of those that have none of their own."""
    return tuple(
        ReportedFinding(
            id=finding.id,
            kind=finding.kind.name.lower(),
            effect=finding.effect,
            where=finding.where or ", ".join(dict(finding.figures).get("lines", ())) or where,
            message=sentence(replace(finding, is_accepted=False)),
            accepted=finding.is_accepted,
        )
        for finding in acceptance.named(findings)
    )


def how_to_accept(findings: Iterable[Finding]) -> str:
    flags = dict.fromkeys(f"--accept={finding.id}" for finding in doubts_among(findings) if finding.can_be_accepted)
    return f"If you have judged that it needs no more, add {' '.join(flags)}" if flags else ""


def assumptions_to_show(answer: Answer) -> list[str]:
    is_a_limit = isinstance(answer, Fit)
    return [
        sentence(each) for each in _assumed(answer) if is_worth_showing(each, answer.verdict, is_a_limit=is_a_limit)
    ]


def _assumed(answer: Answer) -> list[Finding]:
    """An obstacle that a probe has overcome is no longer worth a word."""
    reasons = answer.reasons
    return [each for each in answer.grounds.findings if each not in reasons and not isinstance(each.kind, Obstacle)]


def worded(answer: _Answer) -> _Answer:
    """Fill in `reason`, `assumptions` and `findings`."""
    reasons = answer.reasons
    others = _assumed(answer)
    return replace(
        answer,
        reason=sentences(reasons),
        assumptions=tuple(dict.fromkeys(map(sentence, others))),
        findings=reported([*reasons, *others], Acceptance.of(answer.workload)),
    )


def worded_offers(found: _Offers) -> _Offers:
    notes = [finding for finding in found.grounds if finding not in found.reasons]
    return replace(
        found,
        reason=sentences(found.reasons),
        assumptions=tuple(dict.fromkeys(map(sentence, notes))),
        findings=reported(found.grounds, Acceptance.of(found.workload)),
    )


def activity_line(activity: Activity) -> str:
    on_gpu = f" on {activity.gpu}" if activity.gpu else ""
    step = f": step {activity.step} of {activity.steps}" if activity.step else ""
    return f"{activity.doing} {activity.subject}{on_gpu}{step}"
