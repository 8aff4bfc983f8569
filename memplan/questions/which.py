"""Which cards does this job fit, and how many of them does it take?"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import astuple, replace
from functools import cache, partial
from itertools import groupby
from math import inf

from gpu_catalog import Card, Instance, instances_with, load_catalog
from memplan.cards.targets import CardChoice, Target
from memplan.errors import BadInputError, CouldNotTellError
from memplan.findings import Doubt, Finding, Note, doubts_among
from memplan.jobs.job import Job
from memplan.kernels import BlasWorkspace
from memplan.questions.default_length import default_length
from memplan.questions.prices import Prices
from memplan.questions.short_list import short_list, worth_naming
from memplan.records.offers import Offer, Offers
from memplan.records.results import Grounds, Timing, Verdict
from memplan.records.trace import Role, Trace
from memplan.replay.replay import Replay
from memplan.search.bisection import first_passing
from memplan.search.world_axis import GPUS_IN_A_NODE, LEAST_SHARE_TO_SHARD, MOST_GPUS, WorldAxis
from memplan.timing.timing import time_of
from memplan.tracing.traces import Traces
from memplan.verdict.assess import Assessment
from memplan.verdict.ends import cautions_in
from memplan.verdict.judge import WORST_FIRST, best_of, judge
from memplan.verdict.trial import Trial

_WORLDS = tuple(1 << power for power in range(1, MOST_GPUS.bit_length()))
# A job that asks its card's name or size needs a run for each card.
_MOST_COSTLY_TRACES = 6


def which_cards(
    job: Job, limits: CardChoice, prices: Mapping[str, float], traces: Traces, *, is_brief: bool = False
) -> Offers:
    """Those that fit come first: the cheapest if there are prices, then the fewest cards, then the smallest.

    A need takes several replays to find, so a brief answer has it only for the cards of a short list.
    """
    catalog = load_catalog()
    price_list = Prices(prices, catalog)
    cards = [card for card in catalog if not card.is_slice and job.workload.number_format in card.precisions]
    batch_size = job.batch_size if job.workload.takes_batch else None
    survey = _CardSurvey(job, limits, traces)
    try:
        offers = sorted(map(price_list.on, survey.offers(cards)), key=rank_of)
    except CouldNotTellError as error:
        verdict = judge(Grounds(error.findings))
        return Offers(workload=job.workload, batch_size=batch_size, verdict=verdict, grounds=error.findings)
    picks = short_list(worth_naming(offers))
    shown = astuple(picks) if is_brief and picks.smallest else [offer.gpu for offer in offers]
    return Offers(
        workload=job.workload,
        batch_size=batch_size,
        sample=survey.sample,
        verdict=best_of(offer.verdict for offer in offers),
        cards=tuple(survey.with_need(offer) if offer.gpu in shown else offer for offer in offers),
        short_list=picks,
        work=survey.work,
        grounds=tuple(survey.findings),
    )


def rank_of(offer: Offer) -> tuple[float, ...]:
    price = inf if offer.price is None else offer.price
    return -WORST_FIRST.index(offer.verdict), price, offer.gpus, offer.capacity_bytes


class _CardSurvey:
    def __init__(self, job: Job, limits: CardChoice, traces: Traces) -> None:
        self._job = job
        self._limits = limits
        self._traces = traces
        self._worlds = WorldAxis(job, self._traces)
        self._replays: dict[Hashable, Replay] = {}
        self._trials: dict[tuple[str, int], Trial] = {}
        self._trace_count = 0
        self._state_bytes = 0
        """The weights, gradients and optimizer state, where sharding could divide them."""
        self._least_bytes = 0
        """A card with less is ruled out with no trace of its own."""
        self.findings: dict[Finding, None] = {}
        self.sample = ""
        self.work = ""

    def offers(self, cards: list[Card]) -> list[Offer]:
        """Return one for each card on which the job is not shown to fail."""
        *smaller, largest = sorted(cards, key=lambda card: card.capacity_bytes)
        # The largest goes first, since its trace shows which others need none.
        alone = {card: self._as_asked(card) for card in (largest, *smaller)}
        one_is_enough = any(offer.verdict is Verdict.FITS for offer in filter(None, alone.values()))
        offers = []
        for card, offer in alone.items():
            if offer is None or offer.verdict is not Verdict.FITS:
                has_clusters = not one_is_enough and instances_with(card.id)
                offer = self._sharded(card, MOST_GPUS if has_clusters else GPUS_IN_A_NODE) or offer
            if offer:
                offers.append(offer)
        return offers

    def with_need(self, offer: Offer) -> Offer:
        trial = self._trials.get((offer.gpu, offer.gpus))
        if trial is None:
            return offer
        return replace(
            offer, needed_bytes=trial.needed_bytes, headroom_bytes=offer.available_bytes - trial.needed_bytes
        )

    def _as_asked(self, card: Card) -> Offer | None:
        target = self._target(card, self._job)
        if target is None or self._least_bytes > target.cap_bytes:
            return None
        if not self._traces.has(self._job, card):
            if self._job.is_costly and self._trace_count >= _MOST_COSTLY_TRACES:
                untried = Doubt.CARDS_UNTRIED(runs=self._trace_count)
                self._note([untried])
                return _offer(target, self._job, judge(Grounds((untried,))))
            self._trace_count += 1
        trace = self._traces.true(self._job, card)
        if self._trace_count == 1:
            self._learn_from_first(trace)
        trial = self._trial(self._job, target, trace, lambda: trace)
        return None if trial.target.lacks_bf16 else self._offer_from(Assessment(trial, self._traces))

    def _learn_from_first(self, trace: Trace) -> None:
        self.sample = str(trace.sample or "")
        if default := default_length(self._job.workload, trace.sample):
            self._note([default])
        if self._job.may_adapt or self._state_bytes:
            return
        self._state_bytes = _lasting_bytes(trace)
        if not cautions_in(trace):
            self._least_bytes = self._state_bytes

    def _sharded(self, card: Card, most_gpus: int) -> Offer | None:
        workload = self._job.workload
        is_worth_it = self._state_bytes > LEAST_SHARE_TO_SHARD * card.capacity_bytes
        if not (self._job.can_shard and workload.is_training and is_worth_it) or workload.strategy or card.is_laptop:
            return None
        worlds = [gpus for gpus in _WORLDS if gpus <= most_gpus]
        in_world = cache(partial(self._if_it_fits, card))
        try:
            assessment = in_world(first_passing(worlds, in_world))
        except (BadInputError, CouldNotTellError):  # FSDP does not take this job
            self._state_bytes = 0
            return None
        if assessment is None:
            return None
        self._note([Note.WORLDS_SCALED()])
        return self._offer_from(assessment)

    def _if_it_fits(self, card: Card, gpus: int) -> Assessment | None:
        job = self._worlds.job_at(gpus)
        target = self._target(card, job)
        if target is None or self._state_bytes // gpus >= target.cap_bytes:
            return None
        trial = self._trial(job, target, self._worlds.among_few(card), partial(self._worlds.guessed, card, gpus))
        if trial.replay.least_bytes > trial.target.safe_cap_bytes:  # which spares the replays
            return None
        assessment = Assessment(trial, self._traces)
        return assessment if assessment.fits else None

    def _trial(self, job: Job, target: Target, source: Trace, trace: Callable[[], Trace]) -> Trial:
        """Cards on which one true trace, the `source`, has the same workspaces share a replay."""
        architecture = target.card.architecture
        kernels = architecture if source.usage.cudnn else BlasWorkspace("blas").size_bytes(architecture)
        key = id(source), job.gpus, architecture.is_amd, kernels
        if key not in self._replays:
            self._replays[key] = Trial(job, trace(), target).replay
        replay = self._replays[key]
        return Trial(job, replay.trace, target, replay)

    def _offer_from(self, assessment: Assessment) -> Offer | None:
        trial = assessment.trial
        self._note(finding for finding in trial.trace.findings if not finding.is_doubt)
        if assessment.verdict is Verdict.OOM:
            return None
        findings = assessment.grounds.findings
        self._note([*doubts_among(findings), *(finding for finding in findings if finding.is_accepted)])
        outcome = trial.run()
        offer = _offer(trial.target, trial.job, assessment.verdict)
        if outcome.survived:
            offer = replace(offer, peak_allocated_bytes=outcome.peak_allocated_bytes)
        self._trials[offer.gpu, offer.gpus] = trial
        timing = time_of(trial.trace, trial.target.card, trial.job.workload)
        return self._timed(offer, timing) if timing else offer

    def _timed(self, offer: Offer, timing: Timing) -> Offer:
        """The first card that has a time decides which work all of them are compared on."""
        seconds_by_work = _seconds_by_work(timing, offer.gpus)
        self.work = self.work or next(iter(seconds_by_work), "")
        return replace(
            offer,
            step_seconds=timing.step_seconds,
            step_seconds_range=timing.step_seconds_range,
            run_seconds_range=timing.run_seconds_range,
            bound_by=timing.bound_by,
            work_seconds=seconds_by_work.get(self.work),
        )

    def _note(self, findings: Iterable[Finding]) -> None:
        self.findings |= dict.fromkeys(findings)

    def _target(self, card: Card, job: Job) -> Target | None:
        """Return None if the reserve leaves nothing of the card."""
        try:
            return replace(self._limits, gpu=card).hardware(job.workload).targets[0]
        except BadInputError:
            replace(self._limits, gpu_mem="1000000GiB").hardware(job.workload)  # raises if the limits are wrong
            return None


def _offer(target: Target, job: Job, verdict: Verdict) -> Offer:
    card = target.card
    gpus = max(job.gpus, target.usage.ranks)
    return Offer(
        gpu=card.id,
        gpu_name=card.name,
        gpus=gpus,
        verdict=verdict,
        capacity_bytes=card.capacity_bytes,
        available_bytes=target.available_bytes,
        instances=instances_for(card, gpus),
    )


def _seconds_by_work(timing: Timing, gpus: int) -> dict[str, float]:
    """Return the measures that can be had, the most telling first. A step on more GPUs takes in more samples."""
    seconds = {}
    if timing.run_seconds:
        seconds["the whole run"] = timing.run_seconds
    if timing.tokens_per_second:
        seconds["a billion tokens"] = 1e9 / (timing.tokens_per_second * gpus)
    if timing.samples_per_second:
        seconds["a million samples"] = 1e6 / (timing.samples_per_second * gpus)
    if timing.step_seconds:
        seconds["1,000 steps"] = 1000 * timing.step_seconds
    return seconds


def instances_for(card: Card, gpus: int) -> tuple[Instance, ...]:
    def misfit(instance: Instance) -> tuple[bool, int]:
        return instance.gpus < gpus, abs(instance.gpus - gpus)

    by_cloud = groupby(sorted(instances_with(card.id), key=lambda found: found.cloud), key=lambda found: found.cloud)
    return tuple(min(of_cloud, key=misfit) for _, of_cloud in by_cloud)


def _lasting_bytes(trace: Trace) -> int:
    """Return the weights, gradients and optimizer state that a step leaves behind. No card's kernels change them."""
    events = {*trace.warm_up, *trace.steady_step}
    alive = [number for number in events if number >= 0 and ~number not in events]
    state = Role.PARAMETERS, Role.GRADIENTS, Role.OPTIMIZER_STATE
    sizes = [trace.sizes[number] for number in alive if trace.roles[number] in state]
    return sum(size for size in sizes if isinstance(size, int))
