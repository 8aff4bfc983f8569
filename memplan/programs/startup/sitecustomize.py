"""Python runs this at start-up when its folder is on PYTHONPATH. It guards files, and starts memplan with torch.

It must be quick, and valid in any Python 3: the interpreter may belong to another venv, with no memplan in it.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_FOLDER = os.environ.get("MEMPLAN_RUN_FOLDER", "")


class _OwnPackages:
    """Finds the parent's memplan, and nothing else of the parent's venv, whose torch must not shadow this one's."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_PACKAGES]) if name in ("memplan", "gpu_catalog") else None


def _start(torch: ModuleType) -> None:
    try:
        if sys.version_info < (3, 11):  # noqa: UP036
            raise RuntimeError("it needs Python 3.11 or later")
        from memplan.programs.inside.start import start

        start(_FOLDER)
    except Exception as error:  # the script must not go on without its guards
        with open(os.path.join(_FOLDER, f"{os.getpid()}.failed"), "w", encoding="utf-8") as file:
            file.write(f"{sys.executable}\n{torch.__version__}\n{error}")
        os._exit(1)


def _run_the_one_that_this_hides() -> None:
    spec = PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        module = ModuleType(spec.name)
        module.__file__ = spec.origin
        spec.loader.exec_module(module)


def _load(name: str) -> Any:
    """One module of memplan, without the packages around it, which need a recent Python."""
    module = sys.modules[name] = ModuleType(name)
    SourceFileLoader(name, os.path.join(_PACKAGES, *name.split(".")) + ".py").exec_module(module)
    return module


def _stop_uploads(library: ModuleType) -> None:
    if sys.version_info >= (3, 11):  # noqa: UP036
        import_module(f"memplan.virtual.libraries.{library.__name__}").install()


def _skip_weights(library: ModuleType) -> None:
    import_module("memplan.virtual.weights.hub").install()


def _follow_cells(library: ModuleType) -> None:
    import_module("memplan.programs.inside.cells").install()


if os.path.isdir(_FOLDER):
    try:
        _when_imported = _load("memplan.patching").when_imported
        _load("memplan.programs.guard.layout")
        _load("memplan.programs.guard.in_python").install(_FOLDER, _when_imported)
    except Exception as error:  # Python would only warn, and run the script unguarded
        sys.stderr.write(f"memplan cannot guard files in {sys.executable}: {error!r}\n")
        os._exit(1)
    open(os.path.join(_FOLDER, f"{os.getpid()}.started"), "w").close()
    sys.meta_path.insert(0, _OwnPackages)
    _when_imported("huggingface_hub", _stop_uploads)
    _when_imported("trackio", _stop_uploads)
    if os.path.exists(os.path.join(_FOLDER, "request")):  # a black box has none
        _when_imported("torch", _start)
    if os.environ.get("MEMPLAN_REWRITE") and sys.version_info >= (3, 11):
        __import__("memplan.programs.inside.rewriting", fromlist=["install"]).install()
        _when_imported("huggingface_hub", _skip_weights)
        _when_imported("IPython", _follow_cells)
sys.path[:] = [entry for entry in sys.path if entry != _HERE]
_run_the_one_that_this_hides()
