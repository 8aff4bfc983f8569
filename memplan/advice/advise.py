"""What would make this job fit?"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from gpu_catalog import load_catalog
from memplan.advice.bounds import is_hopeless
from memplan.advice.combinations import Combination, least_disruptive_first
from memplan.advice.options import Advice, Change, Fix, Option
from memplan.advice.plans import Plan, Traits
from memplan.advice.remedies import Remedy, remedies_for
from memplan.advice.simulator import Simulator
from memplan.cards.targets import CardChoice
from memplan.errors import BadInputError
from memplan.planning.replays import doubts_about
from memplan.planning.search import first_passing
from memplan.records.activity import Activity, OnActivity
from memplan.records.counts import checked_count
from memplan.records.results import Estimate
from memplan.records.workload import Workload
from memplan.tracing.traces import Traces

DEFAULT_TOP = 4
_STRONGEST = -1


def advise_on(workload: Workload, batch_size: int, card: CardChoice, top: int, on_activity: OnActivity) -> Advice:
    if workload.command:
        raise BadInputError(
            "advise cannot change a program. Give it a model, or let `fit` find the program's batch size."
        )
    asked, top = Plan(workload, checked_count("--batch-size", batch_size), card), checked_count("--top", top)
    traces = Traces(workload, with_layers=True)
    simulator = Simulator(traces)
    found = replace(simulator.estimate(asked), layers=())
    if found.fits or found.breakdown is None:
        return Advice(found, doubts=found.reasons)
    cards = [target.card for target in asked.hardware.targets]
    trace = traces.traced(cards[0], asked.batch_size)
    if doubts := doubts_about(trace, workload):
        return Advice(found, doubts=doubts)
    search = _FixSearch(asked, found, Traits.of(found, trace, cards), simulator, on_activity)
    return Advice(found, (*islice(search.fixes(), top), *islice(search.larger_cards(), 1)))


class _FixSearch:
    def __init__(
        self, asked: Plan, found: Estimate, traits: Traits, simulator: Simulator, on_activity: OnActivity
    ) -> None:
        self._asked, self._found, self._traits, self._simulator = asked, found, traits, simulator
        self._remedies = remedies_for(asked, traits)
        self._on_activity = on_activity

    def fixes(self) -> Iterator[Option]:
        for combination in least_disruptive_first(self._remedies, self._trial):
            remedies = sorted(combination, key=lambda remedy: -remedy.disruption)
            if option := self._proven(self._mildest(remedies), [remedy.name for remedy in remedies]):
                yield option

    def larger_cards(self) -> Iterator[Option]:
        """Of the same maker, whose software the job is known to run on."""
        capacity_bytes = self._found.capacity_bytes or 0
        for card in sorted(load_catalog(), key=lambda card: card.capacity_bytes):
            plan = replace(self._asked, card=replace(self._asked.card, gpu=card.id, gpu_mem=None))
            is_candidate = card.capacity_bytes > capacity_bytes and card.architecture.is_amd == self._traits.is_amd
            if is_candidate and self._simulator.fits(plan) and (option := self._proven(plan, ["larger_card"])):
                yield option

    def _trial(self, combination: Combination) -> bool | None:
        return self._fits(dict.fromkeys(combination, _STRONGEST))

    def _mildest(self, remedies: list[Remedy]) -> Plan:
        """Lower each dose as far as the others allow, starting with the remedy that changes most."""
        doses = dict.fromkeys(remedies, _STRONGEST)
        for remedy in remedies:
            trials = [doses | {remedy: dose} for dose in range(len(remedy.doses(self._asked, self._traits)))]
            doses = first_passing(trials, self._fits)
        return self._plan(doses)

    def _plan(self, doses: dict[Remedy, int]) -> Plan:
        plan = self._asked
        for remedy in self._remedies:
            if remedy in doses and (choices := remedy.doses(plan, self._traits)):
                plan = choices[min(doses[remedy], len(choices) - 1)]
        return plan

    def _fits(self, doses: dict[Remedy, int]) -> bool | None:
        plan = self._plan(doses)
        if is_hopeless(self._found, plan.workload, (remedy.least_shares for remedy in doses)):
            return False
        self._say(plan)
        return self._simulator.fits(plan)

    def _proven(self, plan: Plan, remedies: list[str]) -> Option | None:
        self._say(plan)
        estimate = replace(self._simulator.estimate(plan), layers=())
        if not estimate.fits:
            return None
        fix = Fix(self._asked, plan, self._traits, estimate)
        return Option(tuple(map(Change, remedies)), plan.flags_since(self._asked), estimate, fix)

    def _say(self, plan: Plan) -> None:
        self._on_activity(Activity("Simulating fixes:", " ".join(plan.flags_since(self._asked))))
