"""The JSON of `memplan profile trim`."""

from collections.abc import Sequence
from typing import Any

from memplan.records.results import SCHEMA
from memplan.reports.as_json.check import findings_in
from memplan.reports.text.check import verdict_word
from memplan.reports.text.profile import is_unchecked, why_changed
from memplan.reports.wording import sentences
from memplan.suites.decisions import Decision, Trim


def trims_to_dict(trims: Sequence[Trim], fates: Sequence[str]) -> dict[str, Any]:
    outputs = [
        {
            "profile": trim.profile.as_posix(),
            "output": trim.output.as_posix(),
            "gpu": trim.card_label,
            "status": fate,
            "entries": [_decision_to_dict(decision) for decision in trim.decisions],
        }
        for trim, fate in zip(trims, fates, strict=True)
    ]
    rows = [decision.current for trim in trims for decision in trim.decisions]
    return {"schema": SCHEMA, "findings": findings_in(rows), "outputs": outputs}


def _decision_to_dict(decision: Decision) -> dict[str, Any]:
    run = decision.entry.run
    return {
        "name": run.name,
        "variant": run.variant,
        "file": run.location.path.as_posix(),
        "line": run.location.line,
        "verdict": verdict_word(decision.before),
        "batch_size": decision.entry.batch_size,
        "new_batch_size": None if decision.is_dropped else decision.batch_size,
        "new_accumulate": decision.accumulate,
        "new_validation_batch_size": decision.validation_batch_size,
        "new_flag": decision.switch or None,
        "changed": decision.is_changed,
        "dropped": decision.is_dropped,
        "unchecked": is_unchecked(decision),
        "still_too_large": bool(decision.why_too_large),
        "findings": findings_in([decision.current]),
        "reason": sentences(decision.why_too_large)
        or (why_changed(decision) if decision.is_changed else sentences(decision.current.reasons)),
    }
