"""A question as plain data, which can be compared, kept and sent to another process."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from memplan.cards.targets import Hardware
from memplan.child.server import report_progress
from memplan.errors import BadInputError
from memplan.measuring.prober import Prober
from memplan.planning.estimate import estimate_on
from memplan.planning.fit import fit_on
from memplan.records.results import Estimate, Fit
from memplan.records.workload import Workload
from memplan.tracing.traces import Traces

Reply = Estimate | Fit | BadInputError


class Question(NamedTuple):
    workload: Workload
    hardware: Hardware
    batch_size: int | None = None
    """None asks for the largest."""
    multiple_of: int = 1

    def largest(self, multiple_of: int) -> "Question":
        return self._replace(batch_size=None, multiple_of=multiple_of)

    def at(self, batch_size: int) -> "Question":
        return Question(self.workload, self.hardware, batch_size)

    def ask(self, traces: Traces, prober: Prober | None = None) -> Reply:
        """Bad input is a reply too, since it need not spoil the other questions."""
        try:
            if self.batch_size is None:
                return fit_on(self.hardware, traces, self.multiple_of, prober)
            return estimate_on(self.hardware, traces, self.batch_size, prober)
        except BadInputError as error:
            return error


def ask_in_turn(
    questions: Sequence[Question], traces: Traces, on_reply: Callable[[Reply], None] = report_progress
) -> Traces:
    """Passes on each reply in order, and returns the traces with those that were added."""
    for question in questions:
        on_reply(question.ask(traces))
    return traces
