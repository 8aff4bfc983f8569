"""Many questions at once: each is answered once, each workload is traced once, and all run side by side."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gpu_catalog import parse_sold_size
from memplan.errors import BadInputError
from memplan.planning.estimate import estimate_on
from memplan.planning.fit import fit_on
from memplan.planning.parallel import default_jobs, run_all
from memplan.planning.targets import Hardware, resolve_hardware
from memplan.planning.traces import Traces
from memplan.probe.runner import Prober
from memplan.probe.stations import Stations
from memplan.results import Estimate, Fit, Verdict
from memplan.workload import Workload

OnCount = Callable[[int, int, str], None]
"""Receives how many questions are answered, how many there are, and a line that says what is being done."""
_ANY_WORKLOAD = Workload("any")


@dataclass(frozen=True)
class CardChoice:
    """A card by name, or a size, or with neither the local GPU; and how much of it a job may use."""

    name: str | None = None
    size: str | None = None
    allocator_cap: str | None = None
    reserve: str = "0"
    margin: float | None = None

    def hardware(self, workload: Workload = _ANY_WORKLOAD) -> Hardware:
        found = resolve_hardware(workload, self.name, self.size, self.allocator_cap, self.reserve, self.margin)
        if found is None:
            raise BadInputError("This machine has no GPU to size for. Name one with --gpu or --gpu-mem.")
        return found

    @property
    def label(self) -> str:
        """The same however the card or size was spelled."""
        if self.size is None:
            return self.hardware().targets[0].card.id
        gigabytes = parse_sold_size(self.size)
        return self.size.replace(" ", "") if gigabytes is None else f"{gigabytes:g}GB"


class Question(NamedTuple):
    workload: Workload
    hardware: Hardware
    batch_size: int | None = None
    """None asks for the largest."""
    multiple_of: int = 1


class Survey:
    """With stations, `probed=True` also runs a question on a real GPU. Without them it changes nothing."""

    def __init__(
        self, jobs: int | None = None, stations: Stations | None = None, on_count: OnCount | None = None
    ) -> None:
        self._jobs, self._stations, self._on_count = jobs or default_jobs(), stations, on_count
        self._traces: dict[Workload, Traces] = {}
        self._predicted: dict[Question, Estimate | Fit | BadInputError] = {}
        self._confirmed: dict[Question, Estimate | Fit | BadInputError] = {}
        self._total = 0

    def prepare(self, questions: Iterable[Question], *, probed: bool = False) -> None:
        """Answer these in parallel, for `estimate` and `fit` to find."""
        questions = list(dict.fromkeys(questions))
        by_workload: dict[Workload, list[Question]] = {}
        for question in questions:
            if question not in self._predicted:
                by_workload.setdefault(question.workload, []).append(question)
        unconfirmed = [q for q in questions if q not in self._confirmed] if probed and self._stations else []
        self._total += sum(map(len, by_workload.values())) + len(unconfirmed)
        # Training takes longest, so it starts first and the lanes end together.
        groups = sorted(by_workload.values(), key=lambda group: not group[0].workload.is_training)
        run_all([partial(self._predict, group) for group in groups], self._jobs)
        if self._stations:
            # More lanes than GPUs, so that a question which waits for one kind does not keep another kind idle.
            run_all([partial(self._confirm, question) for question in unconfirmed], 4 * self._stations.slots)

    def estimate(self, question: Question, *, probed: bool = False) -> Estimate:
        answer = self._answer(question, probed)
        assert isinstance(answer, Estimate)
        return answer

    def fit(self, question: Question, *, probed: bool = False) -> Fit:
        answer = self._answer(question, probed)
        assert isinstance(answer, Fit)
        return answer

    def _answer(self, question: Question, probed: bool) -> Estimate | Fit:
        answers = self._confirmed if probed and self._stations else self._predicted
        if question not in answers:
            self.prepare([question], probed=probed)
        if isinstance(answer := answers[question], BadInputError):
            raise answer
        return answer

    def _predict(self, questions: list[Question]) -> None:
        # The largest card goes first: a trace that shows sizes to be linear up to its limit serves the smaller ones.
        for question in sorted(questions, key=lambda question: -question.hardware.targets[0].cap_bytes):
            self._say(f"Tracing {question.workload.name}")
            self._predicted[question] = self._ask(question, None)

    def _confirm(self, question: Question) -> None:
        assert self._stations is not None
        predicted = self._predicted[question]
        if isinstance(predicted, BadInputError) or _is_hopeless(predicted):
            self._confirmed[question] = predicted
            return
        target = next(target for target in question.hardware.targets if target.card.id == predicted.gpu)
        name = question.workload.name
        with self._stations.lend(question.workload, target, lambda line: self._say(f"{name}: {line}")) as prober:
            self._confirmed[question] = _unknown_if_cut_short(self._ask(question, prober))

    def _ask(self, question: Question, prober: Prober | None) -> Estimate | Fit | BadInputError:
        workload, hardware, batch_size, multiple_of = question
        traces = self._traces.setdefault(workload, Traces(workload))
        try:
            if batch_size is None:
                return fit_on(hardware, traces, multiple_of, prober)
            return estimate_on(hardware, traces, batch_size, prober)
        except BadInputError as error:
            return error

    def _say(self, line: str) -> None:
        if self._on_count:
            self._on_count(len(self._predicted) + len(self._confirmed), self._total, line)


def _is_hopeless(predicted: Estimate | Fit) -> bool:
    """A probe builds the real weights on the host, which a model far too large for the card may bring down."""
    breakdown = predicted.breakdown if isinstance(predicted, Estimate) else None
    return breakdown is not None and breakdown.parameters_bytes > (predicted.available_bytes or 0)


def _unknown_if_cut_short(answer: Estimate | Fit | BadInputError) -> Estimate | Fit | BadInputError:
    """A probe that failed or was pre-empted is evidence of nothing, not even of the OOM that was predicted."""
    if isinstance(answer, BadInputError) or answer.verdict is Verdict.UNKNOWN:
        return answer
    failed = next((probe for probe in answer.probes if not probe.is_conclusive), None)
    if failed is None:
        return answer
    reason = f"The answer is unconfirmed: the probe of batch {failed.batch_size} {failed.detail.rstrip('.')}."
    return replace(answer, verdict=Verdict.UNKNOWN, reason=reason)
