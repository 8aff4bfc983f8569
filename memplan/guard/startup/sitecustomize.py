"""Python runs this at start-up when its folder is on PYTHONPATH. It installs the guard's part in that interpreter.

It must be quick, and valid in any Python, even 2.7: the interpreter may belong to another venv, with no memplan in it.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_OLDEST = (3, 8)


def _install():
    # type: () -> None
    # An empty package stands in for memplan, whose own imports are slow and need a recent Python.
    stand_in = sys.modules["memplan"] = type(sys)("memplan")
    stand_in.__path__ = [_PACKAGE]
    try:
        from memplan.guard.python.start import install

        install()
        if os.environ.get("MEMPLAN_HOOKS"):
            __import__(os.environ["MEMPLAN_HOOKS"], fromlist=["install"]).install()
    finally:
        del sys.modules["memplan"]


def _run_the_one_that_this_hides():
    # type: () -> None
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError:
        pass
    finally:
        sys.modules["sitecustomize"] = own


def _refuse(why):
    # type: (str) -> None
    """Python would only warn, and run the program unguarded."""
    sys.stderr.write("memplan cannot guard " + sys.executable + ": " + why + "\n")
    with open(os.path.join(os.environ["MEMPLAN_RUN_FOLDER"], "refused"), "a") as log:
        log.write(__import__("json").dumps("starting " + sys.executable + " (" + why + ")") + "\n")
    os._exit(1)


if os.path.isdir(os.environ.get("MEMPLAN_RUN_FOLDER", "")):
    if sys.version_info[:2] >= _OLDEST:
        try:
            _install()
        except Exception as error:
            _refuse(repr(error))
    elif os.environ["MEMPLAN_GUARD"] == "Python":
        _refuse("Python's guard needs Python 3.8 or later")
sys.path[:] = [entry for entry in sys.path if entry != _HERE]
_run_the_one_that_this_hides()
