"""`memplan calibrate`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from gpu_catalog import user_catalog_path
from gpu_catalog.reader import read_text
from gpu_catalog.writer import with_card
from memplan.cli.options import Json
from memplan.cli.outputs import show
from memplan.cli.progress import progress
from memplan.errors import BadInputError
from memplan.files.writing import write_atomically
from memplan.questions.calibrate import calibrate
from memplan.reports.as_json.calibration import calibration_to_dict
from memplan.reports.text.calibration import render_calibration


def command(
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="The catalog to save in. The default is your own.")
    ] = None,
    card_id: Annotated[str | None, Option("--id", metavar="NAME", help="What to call the card.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Measure, and save nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Measure the local GPU. It is saved as a card that machines with no GPU can size for."""
    path = output or user_catalog_path()
    if card_id is not None and card_id.strip().lower() in ("", "format"):
        raise BadInputError(f"--id cannot be {card_id!r}.")
    if output and not output.parent.is_dir():
        raise BadInputError(f"--output needs a file in a folder that exists, not {output}.")
    text = read_text(path) if path.exists() else ""
    with progress("Calibrating") as on_activity:
        found = calibrate(card_id, on_activity)
    if not dry_run:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, with_card(text, found.card).encode())
    saved = None if dry_run else path
    show(calibration_to_dict(found, saved) if as_json else render_calibration(found, saved))
