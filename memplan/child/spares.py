"""Fresh children, started ahead of need. Importing torch takes longer than most probes do."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass

from memplan.child.process import Child

KEPT_FOR_S = 60.0
_MOST = 2


@dataclass(frozen=True)
class _Spare:
    child: Child
    environment: dict[str, str]
    modules: tuple[str, ...]


_lock = threading.RLock()
_spares: list[_Spare] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spares.clear)  # a forked copy of this process must not share their pipes


def start_spares(environment: Mapping[str, str], *modules: str) -> None:
    """They only import, which takes nothing from a GPU. With few cores they would slow the real work, so none start."""
    with _lock:
        for _ in range(min(_MOST, (os.cpu_count() or 1) - 2) - len(_spares)):
            spare = _Spare(Child(environment), {**os.environ, **environment}, modules)
            spare.child.preload(*modules)
            _spares.append(spare)
            expiry = threading.Timer(KEPT_FOR_S, _dismiss, [spare])
            expiry.daemon = True
            expiry.start()


def fresh_child(environment: Mapping[str, str]) -> Child:
    """A child that has served no call: a spare, which is then replaced, or else a new one."""
    with _lock:
        for spare in _spares:
            if spare.environment == {**os.environ, **environment} and spare.child.is_alive:
                _spares.remove(spare)
                start_spares(environment, *spare.modules)
                return spare.child
    return Child(environment)


def _dismiss(spare: _Spare) -> None:
    with _lock:
        if spare in _spares:
            _spares.remove(spare)
            spare.child.close()
