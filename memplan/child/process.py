"""The parent's side: start a child, call functions in it, and make sure that it goes away."""

import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from memplan.errors import BadInputError
from memplan.findings import Findings
from memplan.records.permissions import Permissions

_PACKAGE_ROOT = str(Path(__file__).parents[2])
PRELOAD_VARIABLE = "MEMPLAN_PRELOAD"
"""In a guarded child's environment, it names a module of memplan's own that may be imported before the guard closes."""
_OUTPUT_TAIL_BYTES = 600
OnMessage = Callable[[Any], float | None]
"""It may return a new time limit, counted from now."""


def describe_exit(exit_code: int) -> str:
    how = f"was killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited with code {exit_code}"
    return how + (", as happens when the host runs out of memory" if exit_code == -9 else "")


def pickled(value: object) -> bytes:
    from memplan.child import pickling  # cloudpickle would slow down every answer

    try:
        return pickling.dumps(value)
    except Exception as error:  # pickling runs the user's own code
        raise BadInputError(f"The function cannot be sent to a child process: {error}") from None


def words_to_call(call: str) -> list[str]:
    """Return the command line that makes this call of a function in `server`."""
    # Appended, so that the package is found even where only this process's sys.path has it, and shadows nothing.
    start = f"import sys; sys.path.append(sys.argv.pop(1)); from memplan.child import server; server.{call}"
    return [sys.executable, "-P", "-c", start, _PACKAGE_ROOT]


class ChildDiedError(Exception):
    def __init__(self, exit_code: int, last_output: str) -> None:
        super().__init__(describe_exit(exit_code) + (f". Its last output: {last_output}" if last_output else ""))


class Child:
    """A Python process that runs `module:function` on request. What it prints is kept only to explain a crash."""

    permissions: Permissions | None = None
    """None unless it is behind the guard."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the child)
        self._process = self._start()
        self._replies: queue.Queue[tuple[str, Any]] = queue.Queue()
        self._unwanted_replies = 0
        threading.Thread(target=self._read_replies, daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def preload(self, function: str, *args: Any) -> None:
        """Have the child run this while the caller does something else. Whatever comes of it is ignored."""
        self._send(function, pickled(args))
        self._unwanted_replies += 1

    def call(self, function: str, *args: Any, timeout_s: float, on_progress: OnMessage | None = None) -> Any:
        """Return what the function returns, or raise the memplan error that it raises.

        TimeoutError, ChildDiedError and an interrupt all leave the child closed.
        """
        payload = pickled(args)
        try:
            self._send(function, payload)
            kind, value = self._await_reply(time.monotonic() + timeout_s, on_progress)
        except BaseException:
            self.close()
            raise
        if kind == "error":
            raise value
        return value

    def aftermath(self) -> Findings:
        """Return what its guard has to say about the last job, and get it ready for the next."""
        return ()

    def close(self) -> None:
        if not self._output.closed:
            self._stop()
            self._output.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self._scratch = tempfile.mkdtemp(prefix="memplan-child-")
        return subprocess.Popen(
            words_to_call(f"serve_in({self._scratch!r})"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=self._variables(),
            start_new_session=True,  # Ctrl-C then reaches the parent alone, which ends the child's whole group
        )

    def _variables(self) -> dict[str, str]:
        return {**os.environ, **self.environment}

    def _exit_code(self) -> int:
        return self._process.wait()

    def _stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if hasattr(os, "killpg"):
                os.killpg(self.pid, signal.SIGKILL)
            else:
                self._process.kill()
        self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)
        with suppress(OSError):
            self._process.stdin.close()  # type: ignore[union-attr]

    def _send(self, function: str, payload: bytes) -> None:
        assert self._process.stdin is not None
        request = function, payload, str(Path.cwd()), sys.path, self._variables()
        with suppress(OSError):  # a dead child is reported when its reply does not come
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()

    def _await_reply(self, deadline: float, on_progress: OnMessage | None) -> tuple[str, Any]:
        while time.monotonic() < deadline:
            try:
                kind, value = self._replies.get(timeout=0.25)
            except queue.Empty:
                if self.is_alive:
                    continue
                kind = "closed"  # a process that it forked still holds the pipe
            if kind == "closed":
                raise ChildDiedError(self._exit_code(), self._last_output())
            if self._unwanted_replies:
                self._unwanted_replies -= 1
                continue
            if kind != "progress":
                return kind, value
            if on_progress and (new_timeout_s := on_progress(value)) is not None:
                deadline = time.monotonic() + new_timeout_s
        raise TimeoutError

    def _read_replies(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as replies, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(replies))
        self._replies.put(("closed", None))

    def _last_output(self) -> str:
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
        return " ".join(self._output.read().decode(errors="replace").strip().splitlines()[-2:])
