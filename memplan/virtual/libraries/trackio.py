"""Trackio has no switch. It is left to log into the scratch folder, and to nowhere else."""

import inspect
import os
from functools import cache, partial
from typing import Any

from memplan.patching import patch, when_imported, wrap
from memplan.virtual.skipping import skip

_DESTINATIONS = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")


@cache
def install() -> None:
    patch("trackio", "init", _init_locally)
    when_imported("trackio", _skip_publishing)


def _init_locally(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    for name in _DESTINATIONS:
        if any([call.arguments.pop(name, None), os.environ.pop(f"TRACKIO_{name.upper()}", None)]):
            skip(f"Logging to Trackio's {name}")
    return original(*call.args, **call.kwargs)


def _skip_publishing(trackio: Any) -> None:
    for name in {"sync", "freeze"} & vars(trackio).keys():  # older releases cannot publish in these ways
        wrap(trackio, name, partial(skip, f"trackio.{name}"))
