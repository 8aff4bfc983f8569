"""What would make this job fit?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from memplan.advice.bounds import is_hopeless
from memplan.advice.combinations import least_disruptive_first
from memplan.advice.options import Advice, Change, Option
from memplan.advice.programs import advise_program, mildest_program_fix
from memplan.advice.remedies import MILD, Remedy, remedies_for
from memplan.advice.scenarios import Scenario, Traits, larger_cards
from memplan.cards.targets import CardChoice
from memplan.errors import BadInputError, CouldNotTellError
from memplan.findings import Doubt
from memplan.jobs.job import Job
from memplan.jobs.kinds import job_as_asked
from memplan.jobs.program import ProgramJob
from memplan.questions.default_length import with_length_that_fits
from memplan.questions.estimate import estimate_on, without_batch
from memplan.records.activity import Activity, OnActivity
from memplan.records.counts import checked_count
from memplan.records.results import Estimate
from memplan.records.trace import Detail
from memplan.records.workload import Workload
from memplan.search.bisection import first_passing
from memplan.tracing.traces import Traces
from memplan.verdict.assess import as_used, assess

DEFAULT_TOP = 4
_STRONGEST = -1


def advise_on(
    workload: Workload, batch_size: int | None, card: CardChoice, top: int, on_activity: OnActivity
) -> Advice:
    job = job_as_asked(workload, batch_size)
    top = checked_count("--top", top)
    asked = Scenario(workload, job.batch_size, card)
    traces = Traces(detail_for_advice(job))
    found = replace(estimate_on(job, asked.hardware, traces), layers=())
    if found.fits or found.breakdown is None:
        return Advice(without_batch(found), doubts=found.reasons)
    if isinstance(job, ProgramJob):
        return replace(advise_program(asked, found, traces, top, on_activity), estimate=without_batch(found))
    asked = _with_its_likely_trainer(asked)
    trial = assess(asked.job, asked.hardware.target_of(found.gpu), traces).trial
    if trial.lasting_doubts:
        return Advice(found, doubts=trial.lasting_doubts)
    traits = Traits.of(found, trial.trace, [target.card for target in asked.hardware.targets])
    traces.detail = Detail.NONE
    search = _FixSearch(asked, found, traits, traces, on_activity)
    options = *islice(search.fixes(), top), *islice(search.larger_cards(), 1)
    found = with_length_that_fits(found, asked.hardware, traces, job.batch_size)
    return Advice(found, options, unproven=search.not_installed)


def detail_for_advice(job: Job) -> Detail:
    """Return what its trace must record to show which remedies apply."""
    return Detail.PLACES if isinstance(job, ProgramJob) else Detail.LAYERS


def mildest_fix(asked: Scenario, found: Estimate, traces: Traces, on_activity: OnActivity) -> Option | None:
    """Return the first single remedy that is enough, of those that leave what is trained as it is."""
    if isinstance(asked.job, ProgramJob):
        return mildest_program_fix(asked, found, traces, on_activity)
    asked = _with_its_likely_trainer(asked)
    trial = assess(asked.job, asked.hardware.target_of(found.gpu), traces).trial
    if trial.lasting_doubts:
        return None
    traits = Traits.of(found, trial.trace, [trial.target.card])
    return next(_FixSearch(asked, found, traits, traces, on_activity).mild_fixes(), None)


def _with_its_likely_trainer(asked: Scenario) -> Scenario:
    """A file that does not name its trainer gets the fixes for the one that it is shown with."""
    recipe = asked.workload.recipe
    if recipe is None or recipe.read_from is None:
        return asked
    findings = tuple(each for each in recipe.read_from.findings if each.kind is not Doubt.HEAVIER_TRAINER)
    return asked.changed(recipe=replace(recipe, read_from=replace(recipe.read_from, findings=findings)))


class _FixSearch:
    def __init__(
        self, asked: Scenario, found: Estimate, traits: Traits, traces: Traces, on_activity: OnActivity
    ) -> None:
        self._asked = asked
        self._found = found
        self._traits = traits
        self._traces = traces
        self._on_activity = on_activity
        remedies = remedies_for(asked, traits)
        self._remedies = [remedy for remedy in remedies if remedy.is_installed]
        self.not_installed = tuple(Change(remedy.name) for remedy in remedies if not remedy.is_installed)

    def fixes(self) -> Iterator[Option]:
        enough = least_disruptive_first(self._remedies, lambda chosen: self._fits(dict.fromkeys(chosen, _STRONGEST)))
        for combination in enough:
            remedies = sorted(combination, key=lambda remedy: -remedy.disruption)
            if option := self._proven(self._mildest(remedies), [remedy.name for remedy in remedies]):
                yield option

    def mild_fixes(self) -> Iterator[Option]:
        for remedy in sorted(self._remedies, key=lambda remedy: remedy.disruption):
            is_enough = remedy.disruption <= MILD and self._fits({remedy: _STRONGEST})
            if is_enough and (option := self._proven(self._mildest([remedy]), [remedy.name])):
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
        estimate = estimate_on(scenario.job, scenario.hardware, self._traces)
        changes = tuple(map(Change, remedies))
        option = Option(changes, estimate, self._asked, scenario, self._traits)
        return option.timed_against(self._found) if estimate.fits else None

    def _simulate(self, scenario: Scenario) -> bool | None:
        """Return whether it fits, or None where the model refuses it or memplan cannot follow it."""
        try:
            job = scenario.job
            hardware = as_used(scenario.hardware, partial(self._traces.true, job))
            return all(assess(job, target, self._traces).fits for target in hardware.targets)
        except (BadInputError, CouldNotTellError):
            return None

    def _say(self, scenario: Scenario) -> None:
        self._on_activity(Activity("Simulating fixes:", " ".join(scenario.flags_since(self._asked))))
