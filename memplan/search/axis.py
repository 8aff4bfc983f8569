"""One number of a job that a search can vary."""

from abc import ABC, abstractmethod

from gpu_catalog import Card
from memplan.jobs.job import Job
from memplan.records.trace import Trace
from memplan.tracing.traces import Traces


class Axis(ABC):
    """It knows the job at each value, and the law by which a trace at one follows from those at others."""

    def __init__(self, job: Job, traces: Traces) -> None:
        self.job = job
        self.traces = traces

    @abstractmethod
    def job_at(self, value: int) -> Job: ...

    @abstractmethod
    def guessed(self, card: Card, value: int) -> Trace:
        """Return the true trace if there is one, or else a scaled one."""

    def true(self, card: Card, value: int) -> Trace:
        return self.traces.true(self.job_at(value), card)
