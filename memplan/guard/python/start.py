"""Installs in this interpreter what the guard in force needs there."""

from __future__ import annotations

import os
import sys

from memplan.guard import layout
from memplan.guard.python import answers, smoothing


def install() -> None:
    folder = os.environ[layout.FOLDER_VARIABLE]
    guard = os.environ[layout.GUARD_VARIABLE]
    relay = os.environ.get(layout.RELAY_VARIABLE)
    if relay:
        answers.install(folder)
    if sys.platform == "linux":
        smoothing.for_long_paths()
    if guard == layout.NAMESPACE:
        smoothing.for_overlays()
    elif guard == layout.LANDLOCK:
        smoothing.for_supervisor()
    else:
        from memplan.guard.python import files, sockets

        files.install(folder, notes_reads=guard == layout.PYTHON)
        if relay:
            sockets.install(folder, relay)
