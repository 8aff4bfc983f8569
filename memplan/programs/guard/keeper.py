"""The process between memplan and the program. It sets up the guard, and outlives memplan to end the program.

It writes `ready`, waits for "!" on its input, runs the program until it ends or the input stirs again, and writes
`ending`. A killed memplan closes that input, which counts too.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from memplan.programs.guard import layout
from memplan.programs.guard.leftovers import tidy_after_python
from memplan.programs.guard.thinning import thin

_SET_CHILD_SUBREAPER = 36


def keep(folder: str) -> None:
    plan, read_only = json.loads(Path(folder, "plan").read_text()), []
    if sys.platform == "linux":
        from memplan.programs.guard import mounts

        mounts.libc.prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a daemon that the program starts is then still found
        try:
            read_only = mounts.enter(folder, plan["places"]) if plan["guard"] == "kernel" else []
        except OSError as error:
            return _tell(folder, "ready", refusal=str(error))
    _tell(folder, "ready", read_only=read_only)
    if os.read(0, 1) != b"!":
        return None
    try:
        program = subprocess.Popen(plan["words"], stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        return _tell(folder, "ending", error=error.strerror)
    thinned = threading.Event()
    threading.Thread(target=_keep_small, args=(folder, plan, thinned), daemon=True).start()
    threading.Thread(target=_kill_when_told, args=(program,), daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: _kill(program))
    exit_code = _wait(program)
    _kill(program)
    _kill_orphans()
    backups = tidy_after_python(folder) if plan["guard"] == "python" else []
    return _tell(folder, "ending", exit_code=exit_code, backups=backups, was_thinned=thinned.is_set())


def _tell(folder: str, name: str, **facts: Any) -> None:
    Path(folder, "draft").write_text(json.dumps(facts))
    Path(folder, "draft").replace(Path(folder, name))


def _keep_small(folder: str, plan: dict[str, Any], thinned: threading.Event) -> None:
    trees, caches = [*layout.layers(os.path.join(folder, "layers")), (os.path.join(folder, "tmp"),) * 2], plan["caches"]
    if plan["guard"] == "python":  # here the real paths are the user's own files
        trees, caches = [(upper, upper) for upper, _ in trees], []
    start = time.time() if plan["is_black_box"] else None
    while True:
        began = time.thread_time()
        if (since := start or layout.model_time(folder)) and thin(folder, trees, caches, since):
            thinned.set()
        time.sleep(0.2 + 10 * (time.thread_time() - began))


def _wait(program: subprocess.Popen[bytes]) -> int:
    while sys.platform == "linux":
        pid, status = os.wait()  # orphans too
        if pid == program.pid:
            return os.waitstatus_to_exitcode(status)
    return program.wait()


def _kill_when_told(program: subprocess.Popen[bytes]) -> None:
    os.read(0, 1)
    _kill(program)


def _kill(program: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(program.pid, signal.SIGKILL) if hasattr(os, "killpg") else program.kill()


def _kill_orphans() -> None:
    with suppress(ChildProcessError):  # none is left
        while sys.platform == "linux":
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for file in Path("/proc").glob("[0-9]*"):
                    with suppress(OSError, IndexError):
                        if int((file / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                            os.kill(int(file.name), signal.SIGKILL)
                time.sleep(0.005)
