"""The published figures are worked out correctly from rows that all load."""

from benchmarks.accuracy.rows import ROOT, Row, load_rows
from benchmarks.accuracy.scores import Score, limits_table, rival_bytes, score

SEARCH = Row("limits", {"model": "resnet18", "cap_bytes": 2**30, "batch_fits": 100, "batch_fails": 104})


def test_every_row_is_a_workload_with_a_name_of_its_own():
    rows = load_rows()
    assert len({(row.set, row.name, row.workload) for row in rows}) == len(rows) > 200
    assert len(rival_bytes()) >= 91 and rival_bytes().keys() <= {row.name for row in rows if row.is_plain}


def test_every_script_that_a_row_names_is_there():
    scripts = [ROOT / row["command"][0] for row in load_rows() if "command" in row.figures]
    assert len(scripts) >= 9 and all(script.is_file() for script in scripts)


def test_a_limit_within_the_bracket_has_no_error():
    errors = [Score(SEARCH, {"max_batch_size": limit}).error("limit") for limit in (90, 100, 103, 206)]
    assert errors == [-10, 0, 0, 100]


def test_unsafe_and_untold_searches_are_counted():
    scores = [Score(SEARCH, {"max_batch_size": 110, "batch_size": size}) for size in (95, 104)] + [Score(SEARCH, {})]
    cells = [cell.strip() for cell in limits_table(scores).splitlines()[-1].split("|")]
    assert cells[2:4] == ["3, 1 untold", "1"] and cells[5] == "95.0%, 95.0%"


def test_a_measured_row_is_predicted_closely():
    row = next(row for row in load_rows() if row.set == "peaks" and row["model"] == "resnet18")
    assert abs(score(row).error("allocated")) < 0.5
