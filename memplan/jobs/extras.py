"""Optional dependencies."""

import importlib
from typing import Any

from memplan.errors import BadInputError


def import_extra(module: str, *, extra: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise BadInputError(
            f"{needed_for} needs {error.name or module}, which is not installed. "
            f"Install memplan with its `{extra}` extra, or run: pip install {module}"
        ) from None
