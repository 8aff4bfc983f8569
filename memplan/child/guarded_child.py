"""A child behind the guard, for a model that the user's own code builds."""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from memplan.child.process import PRELOAD_VARIABLE, Child, words_to_call
from memplan.findings import Findings, Note
from memplan.guard.enclosure import Enclosure, Launch
from memplan.guard.question import when_answered
from memplan.records.permissions import Permissions


class GuardedChild(Child):
    def __init__(self, environment: Mapping[str, str], permissions: Permissions) -> None:
        self.permissions = permissions
        self._enclosure = Enclosure(permissions)
        try:
            super().__init__(environment)
        except BaseException:
            self._enclosure.close()
            raise

    def aftermath(self) -> Findings:
        enclosure = self._enclosure
        # Most factories touch nothing, and a report that said so each time would only be longer.
        findings = tuple(finding for finding in enclosure.aftermath() if finding.kind is not Note.KERNEL_GUARD)
        if enclosure.has_mounts and enclosure.has_changed_files():
            self.close()
            return findings
        enclosure.start_afresh()
        if enclosure.has_mounts:
            when_answered(self.close)
        return findings

    def _start(self) -> subprocess.Popen[bytes]:
        launch = Launch(
            words=words_to_call("serve()"),
            directory=str(Path.cwd()),
            environment=self._variables(),
            stdout=subprocess.PIPE,
            stderr=self._output,
            is_worker=True,
            own_keeper=self._own_keeper(),
        )
        self._enclosure.start(launch)
        return self._enclosure.keeper

    def _own_keeper(self) -> list[str] | None:
        module = self.environment.get(PRELOAD_VARIABLE)
        search_path = list(map(str, sys.path))
        return words_to_call(f"serve_guarded({module!r}, {search_path!r}, sys.argv.pop())") if module else None

    def _variables(self) -> dict[str, str]:
        return {**super()._variables(), **self._enclosure.variables}

    def _exit_code(self) -> int:
        self._process.wait()
        return self._enclosure.exit_code()

    def _stop(self) -> None:
        self._enclosure.close()
