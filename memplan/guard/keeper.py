"""The process between memplan and the program. It sets up the guard, and outlives memplan to end the program.

It tells `ready` once it has tried the canary, and waits for "!" on its input. It then runs the program until that ends,
SIGTERM comes or the input stirs again, and tells `ending`. A killed memplan closes the input, which counts too.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from memplan.guard import canary, layout
from memplan.guard.backups import rescue_backups
from memplan.guard.plan import Plan, tell, told
from memplan.guard.thinning import thin

if sys.platform == "linux":
    from memplan.guard.linux import family, landlock
    from memplan.guard.linux.entry import enter_guard


def keep(folder: str, prepare: Callable[[], Callable[[], object]] | None = None) -> None:
    """`prepare` loads a worker's own code, and returns its main function, which then runs in place of the words.

    Under Landlock every look at a file is supervised, and an import of torch takes ten thousand.
    """
    plan = Plan(**told(folder, "plan"))
    try:
        main = None
        if prepare and sys.platform == "linux":
            landlock.version()  # so that a refusal comes before the wait
            main = prepare()
        read_only = _enter(plan)
    except OSError as error:
        tell(folder, "ready", {"refusal": str(error)})
        return
    tell(folder, "ready", {"read_only": read_only})
    if os.read(0, 1) != b"!":
        return
    try:
        program = _fork(main) if main else _start(plan)
    except OSError as error:
        tell(folder, "ending", {"error": error.strerror})
        return
    tell(folder, "ending", _run_to_the_end(program, plan))
    os._exit(0)  # unloading torch would take half a second


def _start(plan: Plan) -> subprocess.Popen[bytes]:
    own_input = plan.terminal or subprocess.DEVNULL
    return subprocess.Popen(plan.words, stdin=None if plan.shares_input else own_input, start_new_session=True)


def _fork(main: Callable[[], object]) -> Any:
    if pid := os.fork():
        return SimpleNamespace(pid=pid)  # on Linux, nothing else of it is used
    try:
        os.setsid()
        main()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)


def _enter(plan: Plan) -> list[str]:
    """Put this process behind the guard and try the canary. Return the paths that could only be made read-only."""
    read_only = []
    if sys.platform == "linux":
        if plan.guard != layout.PYTHON:
            read_only = enter_guard(plan)
        family.adopt_orphans()
    if plan.guard == layout.PYTHON:  # which is only in a Python that was started as the program's will be
        tried = subprocess.run([sys.executable, canary.__file__, *plan.canary], stdin=subprocess.DEVNULL)
        if tried.returncode:
            raise OSError("it did not start")
    else:
        canary.try_harm(*plan.canary)
    return read_only


def _run_to_the_end(program: subprocess.Popen[bytes], plan: Plan) -> dict[str, object]:
    signal.signal(signal.SIGTERM, lambda *_: _kill(program))
    thinned = threading.Event()
    threading.Thread(target=_keep_small, args=(plan, thinned), daemon=True).start()
    if not plan.shares_input:
        threading.Thread(target=_kill_when_told, args=(program,), daemon=True).start()
    if sys.platform == "linux":
        exit_code = family.wait_for(program.pid)
        family.kill_orphans()
    else:
        exit_code = program.wait()
        _kill(program)
    backups = rescue_backups(plan.folder)
    return {"exit_code": exit_code, "backups": backups, "was_thinned": thinned.is_set()}


def _keep_small(plan: Plan, thinned: threading.Event) -> None:
    trees = layout.layers(os.path.join(plan.folder, "layers"))
    caches = plan.caches
    if plan.guard != layout.NAMESPACE:  # the copies are changed where they lie, as no mount shows them
        trees = [(upper, upper) for upper, _ in trees]
        caches = [layout.mirrored(layout.redirected_tree(plan.folder), cache) for cache in caches]
    temporary = os.path.join(plan.folder, "tmp")
    trees.append((temporary, temporary))
    start = time.time() if plan.thins_at_once else None
    while True:
        began = time.thread_time()
        since = start or layout.model_time(plan.folder)
        if since and thin(plan.folder, trees, caches, since):
            thinned.set()
        time.sleep(0.2 + 10 * (time.thread_time() - began))


def _kill_when_told(program: subprocess.Popen[bytes]) -> None:
    os.read(0, 1)
    _kill(program)


def _kill(program: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(program.pid, signal.SIGKILL)
        else:
            program.kill()
