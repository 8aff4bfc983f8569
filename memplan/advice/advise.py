"""What would make this job fit?"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from memplan.advice.bounds import is_hopeless
from memplan.advice.combinations import least_disruptive_first
from memplan.advice.options import Advice, Change, Option
from memplan.advice.programs import advise_program
from memplan.advice.remedies import Remedy, remedies_for
from memplan.advice.scenarios import Scenario, Traits, larger_cards
from memplan.cards.targets import CardChoice
from memplan.errors import BadInputError, CouldNotTellError
from memplan.questions.estimate import estimate_on
from memplan.questions.run import batch_size_for, without_batch
from memplan.records.activity import Activity, OnActivity
from memplan.records.counts import checked_count
from memplan.records.results import Estimate, Verdict
from memplan.records.workload import Workload
from memplan.search.bisection import first_passing
from memplan.tracing.traces import Traces
from memplan.verdict.judge import judge
from memplan.verdict.trial import adapted, doubts_about, grounds_of, replay_on, standing_of

DEFAULT_TOP = 4
_STRONGEST = -1


def advise_on(
    workload: Workload, batch_size: int | None, card: CardChoice, top: int, on_activity: OnActivity
) -> Advice:
    asked, top = Scenario(workload, batch_size_for(workload, batch_size), card), checked_count("--top", top)
    traces = Traces(workload, with_layers=not workload.command)
    found = replace(estimate_on(asked.hardware, traces, asked.batch_size), layers=())
    if found.fits or found.breakdown is None:
        return Advice(without_batch(found), doubts=found.reasons)
    if workload.command:
        return replace(advise_program(asked, found, traces), estimate=without_batch(found))
    cards = [target.card for target in asked.hardware.targets]
    trace = traces.traced(cards[0], asked.batch_size)
    if doubts := doubts_about(trace, workload):
        return Advice(found, doubts=doubts)
    search = _FixSearch(asked, found, Traits.of(found, trace, cards), traces, on_activity)
    return Advice(
        found, (*islice(search.fixes(), top), *islice(search.larger_cards(), 1)), unproven=search.not_installed
    )


class _FixSearch:
    def __init__(
        self, asked: Scenario, found: Estimate, traits: Traits, traces: Traces, on_activity: OnActivity
    ) -> None:
        self._asked, self._found, self._traits = asked, found, traits
        self._traces = {replace(asked.workload, alloc_conf=None): traces}
        remedies = remedies_for(asked, traits)
        self._remedies = [remedy for remedy in remedies if remedy.is_installed]
        self.not_installed = tuple(Change(remedy.name) for remedy in remedies if not remedy.is_installed)
        self._on_activity = on_activity

    def fixes(self) -> Iterator[Option]:
        enough = least_disruptive_first(self._remedies, lambda chosen: self._fits(dict.fromkeys(chosen, _STRONGEST)))
        for combination in enough:
            remedies = sorted(combination, key=lambda remedy: -remedy.disruption)
            if option := self._proven(self._mildest(remedies), [remedy.name for remedy in remedies]):
                yield option

    def larger_cards(self) -> Iterator[Option]:
        for scenario in larger_cards(self._asked, self._found, self._traits):
            if self._simulate(scenario) and (option := self._proven(scenario, ["larger_card"])):
                yield option

    def _mildest(self, remedies: list[Remedy]) -> Scenario:
        """Lower each dose as far as the others allow, starting with the remedy that changes most."""
        doses = dict.fromkeys(remedies, _STRONGEST)
        for remedy in remedies:
            trials = [doses | {remedy: dose} for dose in range(len(remedy.doses(self._asked, self._traits)))]
            doses = first_passing(trials, self._fits)
        return self._scenario(doses)

    def _scenario(self, doses: dict[Remedy, int]) -> Scenario:
        scenario = self._asked
        for remedy in self._remedies:
            if remedy in doses and (choices := remedy.doses(scenario, self._traits)):
                scenario = choices[min(doses[remedy], len(choices) - 1)]
        return scenario

    def _fits(self, doses: dict[Remedy, int]) -> bool | None:
        scenario = self._scenario(doses)
        if is_hopeless(self._found, scenario.workload, (remedy.least_shares for remedy in doses)):
            return False
        self._say(scenario)
        return self._simulate(scenario)

    def _proven(self, scenario: Scenario, remedies: list[str]) -> Option | None:
        self._say(scenario)
        estimate = replace(
            estimate_on(scenario.hardware, self._traces_of(scenario.workload), scenario.batch_size), layers=()
        )
        changes = tuple(map(Change, remedies))
        return Option(changes, estimate, self._asked, scenario, self._traits) if estimate.fits else None

    def _simulate(self, scenario: Scenario) -> bool | None:
        """Whether it fits, as `estimate` would say. None where the model refuses it, or memplan cannot follow it."""
        try:
            workload, traces = scenario.workload, self._traces_of(scenario.workload)
            for target in adapted(scenario.hardware, traces, scenario.batch_size).targets:
                replay = replay_on(target, traces.traced(target.card, scenario.batch_size), workload)
                if judge(grounds_of(replay, target, workload, standing_of(replay, target))) is not Verdict.FITS:
                    return False
        except (BadInputError, CouldNotTellError):
            return None
        return True

    def _traces_of(self, workload: Workload) -> Traces:
        """The allocator's options change the replay and not the trace, so they share one store of traces."""
        traces = copy.copy(self._traces.setdefault(replace(workload, alloc_conf=None), Traces(workload)))
        traces.workload = workload
        return traces

    def _say(self, scenario: Scenario) -> None:
        self._on_activity(Activity("Simulating fixes:", " ".join(scenario.flags_since(self._asked))))
