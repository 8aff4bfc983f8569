"""Spreads predictions over processes. Most of their time goes on replays in pure Python, which threads cannot share."""

import math
import threading
from collections.abc import Callable, Sequence

from memplan.child import Child, ChildDiedError
from memplan.child.server import report_progress
from memplan.errors import CouldNotTellError
from memplan.suites.questions import Question, Reply
from memplan.tracing.traces import Traces


class Lanes:
    """One thread at a time works in this process. Any other gets a helper process, which has its own worker."""

    def __init__(self) -> None:
        self._here = threading.Lock()
        self._helpers: list[Child] = []
        self._idle: list[Child] = []

    def ask(self, questions: Sequence[Question], traces: Traces, on_reply: Callable[[Reply], None]) -> Traces:
        """Passes on each reply in order, and returns the traces with those that were added."""
        if self._here.acquire(blocking=False):
            try:
                return ask_in_turn(questions, traces, on_reply)
            finally:
                self._here.release()
        helper = self._helper()
        try:  # each trace has a time limit of its own
            traces = helper.call(f"{__name__}:ask_in_turn", questions, traces, timeout_s=math.inf, on_progress=on_reply)
        except ChildDiedError as error:
            raise CouldNotTellError(f"The process that planned {traces.workload.name} {error}") from None
        self._idle.append(helper)
        return traces

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()

    def _helper(self) -> Child:
        try:
            return self._idle.pop()
        except IndexError:
            self._helpers.append(helper := Child({}))
            return helper


def ask_in_turn(
    questions: Sequence[Question], traces: Traces, on_reply: Callable[[Reply], None] = report_progress
) -> Traces:
    for question in questions:
        on_reply(question.ask(traces))
    return traces
