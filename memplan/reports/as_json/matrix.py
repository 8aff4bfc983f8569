"""The JSON of `memplan matrix`."""

from collections.abc import Sequence
from typing import Any

from memplan.records.results import SCHEMA
from memplan.reports.text.matrix import record_of
from memplan.suites.matrix import MatrixCell


def matrix_to_dict(cells: Sequence[MatrixCell]) -> dict[str, Any]:
    results = [record_of(cell) for cell in cells]
    findings = {tuple(finding.values()): finding for result in results for finding in result["findings"]}
    return {"schema": SCHEMA, "findings": list(findings.values()), "results": results}
