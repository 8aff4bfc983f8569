"""The program's side of the relay: it trusts the relay's certificate, and says when it uses a made-up answer."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from memplan.guard import layout
from memplan.patching import patch, wrap

_MADE_UP_START = f'{{"{layout.MADE_UP_KEY}":'


def install(folder: str) -> None:
    patch("ssl:SSLContext", "load_verify_locations", partial(_trust_relay_too, folder))
    wrap(json.JSONDecoder, "decode", partial(_notice_made_up_answer, folder))


def _trust_relay_too(
    folder: str, load: Callable[..., None], context: Any, cafile: Any = None, capath: Any = None, cadata: Any = None
) -> None:
    """Code that names its own certificates, as that of certifi's users does, ignores the variables that memplan set."""
    load(context, cafile, capath, cadata)
    authority = os.path.join(folder, layout.AUTHORITY)
    if cafile != authority:
        load(context, authority)
        for path in filter(None, (cafile, capath)):
            layout.log(folder, layout.TRUSTED, os.path.abspath(os.fsdecode(path)))


def _notice_made_up_answer(folder: str, decode: Callable[..., Any], decoder: Any, s: str, *args: Any) -> Any:
    """The program may go on with a default where the server would have told it something else."""
    decoded = decode(decoder, s, *args)
    if s.startswith(_MADE_UP_START):
        layout.log(folder, layout.UNANSWERED, s[len(_MADE_UP_START) :].strip(' "}'))
    return decoded
