"""The JSON of `memplan calibrate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from memplan.questions.calibrate import Calibration
from memplan.records.results import SCHEMA, plain
from memplan.reports.wording import worded


def calibration_to_dict(found: Calibration, path: Path | None) -> dict[str, Any]:
    references = [
        {"predicted": worded(estimate).to_dict(), "measured": plain(run.probe), "context_bytes": run.context_bytes}
        for estimate, run in found.comparisons
    ]
    card = {**asdict(found.card), "architecture": found.card.architecture.name}
    return {"schema": SCHEMA, "gpu": card, "file": path and str(path), "findings": [], "references": references}
