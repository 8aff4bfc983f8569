"""What would make this job fit?"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from gpu_catalog import Card, load_catalog
from memplan.advice.bounds import is_hopeless
from memplan.advice.combinations import Combination, least_disruptive_first
from memplan.advice.options import Advice, Option
from memplan.advice.plans import Plan, Traits
from memplan.advice.remedies import Remedy, remedies_for
from memplan.advice.simulator import Simulator
from memplan.cards.targets import NO_CARD_NAMED, Hardware, Size, resolve_hardware
from memplan.errors import BadInputError
from memplan.measuring.prober import OnProgress
from memplan.planning.replays import reason_for_doubt
from memplan.planning.search import largest_passing
from memplan.records.counts import checked_count
from memplan.records.results import Estimate
from memplan.records.workload import Workload
from memplan.reports.remedies import Case, describe
from memplan.tracing.traces import Traces

DEFAULT_TOP = 4
_STRONGEST = -1


def advise(
    workload: Workload,
    batch_size: int,
    gpu: str | Card | None = None,
    *,
    gpu_mem: str | float | None = None,
    allocator_cap: Size | None = None,
    reserve: Size = 0,
    margin: float | None = None,
    top: int = DEFAULT_TOP,
    on_progress: OnProgress | None = None,
) -> Advice:
    """Judge one batch size and, unless it fits, find up to `top` fixes and the smallest card that would do.

    With neither `gpu` nor `gpu_mem` the card is the local one.
    Raises BadInputError for a question that makes no sense, or a model that fails.
    """

    def find_hardware(workload: Workload, card: Card | None) -> Hardware:
        hardware = resolve_hardware(workload, card or gpu, None if card else gpu_mem, allocator_cap, reserve, margin)
        if hardware is None:
            raise BadInputError(NO_CARD_NAMED)
        return hardware

    if workload.command:
        raise BadInputError(
            "advise cannot change a program. Give it a model, or let `fit` find the program's batch size."
        )
    asked, top = Plan(workload, checked_count("--batch-size", batch_size)), checked_count("--top", top)
    traces = Traces(workload, with_layers=True)
    simulator = Simulator(traces, find_hardware)
    found = replace(simulator.estimate(asked), layers=())
    if found.fits or found.breakdown is None:
        return Advice(found, obstacle=found.reason)
    cards = [target.card for target in find_hardware(workload, None).targets]
    trace = traces.traced(cards[0], asked.batch_size)
    if doubt := reason_for_doubt(trace, workload):
        return Advice(found, obstacle=doubt)
    search = _Search(asked, found, Traits.of(found, trace, cards), simulator, on_progress)
    return Advice(found, (*islice(search.fixes(), top), *islice(search.larger_cards(), 1)))


class _Search:
    def __init__(
        self, asked: Plan, found: Estimate, traits: Traits, simulator: Simulator, on_progress: OnProgress | None
    ) -> None:
        self._asked, self._found, self._traits, self._simulator = asked, found, traits, simulator
        self._remedies = remedies_for(asked, traits)
        self._on_progress = on_progress

    def fixes(self) -> Iterator[Option]:
        for combination in least_disruptive_first(self._remedies, self._trial):
            remedies = sorted(combination, key=lambda remedy: -remedy.disruption)
            if option := self._proven(self._mildest(remedies), [remedy.name for remedy in remedies]):
                yield option

    def larger_cards(self) -> Iterator[Option]:
        """Of the same maker, whose software the job is known to run on."""
        capacity_bytes = self._found.capacity_bytes or 0
        for card in sorted(load_catalog(), key=lambda card: card.capacity_bytes):
            plan = replace(self._asked, card=card)
            is_candidate = card.capacity_bytes > capacity_bytes and card.architecture.is_amd == self._traits.is_amd
            if is_candidate and self._simulator.fits(plan) and (option := self._proven(plan, ["larger_card"])):
                yield option

    def _trial(self, combination: Combination) -> bool | None:
        return self._seems_to_fit(dict.fromkeys(combination, _STRONGEST))

    def _mildest(self, remedies: list[Remedy]) -> Plan:
        """Lower each dose as far as the others allow, starting with the remedy that changes most."""
        doses = dict.fromkeys(remedies, _STRONGEST)
        for remedy in remedies:

            def is_too_mild(count: int, remedy: Remedy = remedy) -> bool:
                return not self._seems_to_fit(doses | {remedy: count - 1})

            doses[remedy] = largest_passing(is_too_mild, 1, len(remedy.doses(self._asked, self._traits)) - 1)
        return self._plan(doses)

    def _plan(self, doses: dict[Remedy, int]) -> Plan:
        plan = self._asked
        for remedy in self._remedies:
            if remedy in doses and (choices := remedy.doses(plan, self._traits)):
                plan = choices[min(doses[remedy], len(choices) - 1)]
        return plan

    def _seems_to_fit(self, doses: dict[Remedy, int]) -> bool | None:
        """Each batch of a step after the second repeats it, so the search saves their time. `_proven` does not."""
        plan = self._plan(doses)
        if is_hopeless(self._found, plan.workload, (remedy.least_shares for remedy in doses)):
            return False
        self._say(plan)
        return self._simulator.fits(plan.changed(accumulate=min(plan.workload.accumulate, 2)))

    def _proven(self, plan: Plan, remedies: list[str]) -> Option | None:
        self._say(plan)
        estimate = replace(self._simulator.estimate(plan), layers=())
        if not estimate.fits:
            return None
        case = Case(self._asked, plan, self._traits, estimate)
        return Option(tuple(describe(name, case) for name in remedies), plan.flags_since(self._asked), estimate)

    def _say(self, plan: Plan) -> None:
        if self._on_progress:
            self._on_progress(f"Simulating fixes: {' '.join(plan.flags_since(self._asked))}")
