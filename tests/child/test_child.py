"""Child processes: their answers, their failures, and that none is left behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from memplan import BadInputError
from memplan.child import pool
from memplan.child.blame import describe_exception
from memplan.child.process import Child, ChildDiedError
from tests.support.waiting import is_running, wait_until


def test_a_child_serves_calls_in_the_callers_folder(tmp_path, monkeypatch):
    with Child({}) as child:
        assert child.call("builtins:print", "noise on stdout", timeout_s=60) is None
        monkeypatch.chdir(tmp_path)
        assert Path(child.call("os:getcwd", timeout_s=60)) == tmp_path.resolve()
    assert not child.is_alive


def test_progress_arrives_before_the_result():
    seen = []
    with Child({}) as child:
        child.call("memplan.child.server:report_progress", 7, timeout_s=60, on_progress=seen.append)
    assert seen == [7]


def test_bad_input_crosses_back_and_the_child_lives_on():
    with Child({}) as child:
        with pytest.raises(BadInputError, match="whole number"):
            child.call("memplan.records.workload:checked_count", "--flag", 0, timeout_s=60)
        assert child.call("math:sqrt", 9, timeout_s=60) == 3


def test_a_time_limit_ends_the_child():
    child = Child({})
    with pytest.raises(TimeoutError):
        child.call("time:sleep", 600, timeout_s=0.5)
    assert not is_running(child.pid)


def test_a_killed_child_is_reported_with_its_signal():
    with pytest.raises(ChildDiedError, match=r"killed by SIGKILL.*host runs out of memory"):
        Child({}).call("signal:raise_signal", signal.SIGKILL, timeout_s=60)


def test_a_crash_is_reported_with_its_last_words():
    with pytest.raises(ChildDiedError, match=r"exited with code 1.*ZeroDivisionError"):
        Child({}).call("operator:truediv", 1, 0, timeout_s=60)


def test_closing_ends_the_childs_own_children():
    with Child({}) as child:
        grandchild = child.call("os:spawnlp", os.P_NOWAIT, "sleep", "sleep", "600", timeout_s=60)
        assert is_running(grandchild)
    assert wait_until(lambda: not is_running(grandchild))


def test_closing_removes_the_childs_temporary_files():
    with Child({}) as child:
        folder = child.call("memplan.virtual.weights.headers:stand_ins", timeout_s=60).parent
        assert folder.exists()
    assert not folder.parent.exists()


def test_a_child_removes_its_temporary_files_if_its_parent_is_killed(tmp_path):
    program = """
import os
from memplan.child.process import Child
print(Child({}).call("memplan.virtual.weights.headers:stand_ins", timeout_s=60), flush=True)
os.kill(os.getpid(), 9)
"""
    (tmp_path / "users-own").touch()
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.startswith(str(tmp_path))
    assert wait_until(lambda: list(tmp_path.iterdir()) == [tmp_path / "users-own"])


@pytest.mark.parametrize(("stop", "exit_code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_stopping_the_command_leaves_no_child(tmp_path, stop, exit_code):
    command = subprocess.Popen(
        [sys.executable, "-m", "memplan", "fit", "tests/factories.py:hangs", "--gpu", "t4"],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell ignores it in background jobs
    )
    assert wait_until(lambda: list(tmp_path.glob("*/run/tmp/hanging")))
    family = psutil.Process(command.pid).children(recursive=True)
    command.send_signal(stop)
    assert b"Traceback" not in command.communicate()[1]
    assert command.returncode == exit_code
    assert family and wait_until(lambda: not any(is_running(process.pid) for process in family))


def test_a_child_started_ahead_has_done_its_imports_and_serves_only_its_own_environment(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    monkeypatch.setattr(pool, "KEPT_FOR_S", 2)
    has_imported = "'colorsys' in __import__('sys').modules"
    pool.start_ahead({"SETTING": "1"}, None, "builtins:exec", "import colorsys")
    with pool.borrowed({"SETTING": "1"}, once=True) as first, pool.borrowed({"SETTING": "2"}, once=True) as other:
        assert first.call("builtins:eval", has_imported, timeout_s=60)
        assert not other.call("builtins:eval", has_imported, timeout_s=60)
    assert not first.is_alive
    (replacement,) = (idle.child for idle in pool._idle if idle.preloaded)
    assert wait_until(lambda: not is_running(replacement.pid))


def test_a_child_is_reused_in_todays_environment_unless_a_library_would_have_read_it(monkeypatch):
    def borrow():
        with pool.borrowed({"SETTING": "3"}) as child:
            return child.pid, child.call("os:getenv", "WIDTH", timeout_s=60)

    first, _ = borrow()
    monkeypatch.setenv("WIDTH", "7")
    assert borrow() == (first, "7")
    monkeypatch.setenv("TIMM_FUSED_ATTN", "0")
    assert borrow()[0] != first and not is_running(first)


def test_an_error_is_described_without_its_colours():
    assert describe_exception(ValueError("\x1b[31;1mno\x1b[0m  data")) == "ValueError: no data"
