"""Which cards does this job fit, and how many of them does it take?"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import inf

from gpu_catalog import Card, Instance, instances_with, load_catalog
from memplan.cards.targets import CardChoice, Target
from memplan.errors import BadInputError, CouldNotTellError
from memplan.findings import Doubt, Finding, Note, doubts_among
from memplan.kernels import BlasWorkspace
from memplan.questions.fewest_gpus import GPUS_IN_A_NODE, LEAST_SHARE_TO_SHARD, MOST_GPUS
from memplan.questions.prices import Prices
from memplan.questions.run import batch_size_for
from memplan.records.offers import Offer, Offers
from memplan.records.results import Verdict
from memplan.records.trace import Role, Trace
from memplan.records.workload import Workload
from memplan.replay.replay import Replay
from memplan.tracing.traces import Traces
from memplan.tracing.world_traces import WorldTraces
from memplan.verdict.judge import judge
from memplan.verdict.trial import doubts_about, grounds_of, replay_on, standing_of

_BEST_FIRST = (Verdict.FITS, Verdict.TIGHT, Verdict.UNKNOWN, Verdict.OOM)
_WORLDS = tuple(1 << power for power in range(1, MOST_GPUS.bit_length()))
# A job that asks its card's name or size needs a run for each card.
_MOST_RUNS_OF_A_PROGRAM = 6


def which_cards(workload: Workload, batch_size: int | None, limits: CardChoice, prices: Mapping[str, float]) -> Offers:
    """Those that fit come first: the cheapest if there are prices, then the fewest cards, then the smallest."""
    catalog = load_catalog()
    price_list = Prices(prices, catalog)
    cards = [card for card in catalog if not card.is_slice and workload.number_format in card.precisions]
    survey = _Survey(workload, batch_size_for(workload, batch_size), limits)
    offers = [price_list.on(offer) for offer in survey.offers(cards)]
    offers.sort(
        key=lambda o: (_BEST_FIRST.index(o.verdict), inf if o.price is None else o.price, o.gpus, o.capacity_bytes)
    )
    verdict = offers[0].verdict if offers else Verdict.UNKNOWN if doubts_among(survey.findings) else Verdict.OOM
    found = Offers(workload=workload, batch_size=batch_size, sample=survey.sample, verdict=verdict, cards=tuple(offers))
    return replace(found, findings=tuple(survey.findings))


class _Survey:
    def __init__(self, workload: Workload, batch_size: int, limits: CardChoice) -> None:
        self._workload, self._batch_size, self._limits = workload, batch_size, limits
        self._traces, self._worlds = Traces(workload), WorldTraces(workload, batch_size)
        self._replays: dict[Hashable, Replay] = {}
        self._runs = self._state_bytes = 0
        self.findings: dict[Finding, None] = {}
        self.sample = ""

    def offers(self, cards: list[Card]) -> list[Offer]:
        """The largest card goes first, since its trace shows which others need none."""
        cards = sorted(cards, key=lambda card: card.capacity_bytes)
        try:
            alone = {card: self._as_asked(card) for card in (*cards[-1:], *cards[:-1])}
        except CouldNotTellError as error:
            self.findings = dict.fromkeys(error.findings)
            return []
        is_needed = not any(offer and offer.verdict is Verdict.FITS for offer in alone.values())
        offers = []
        for card, offer in alone.items():
            most_gpus = MOST_GPUS if is_needed and instances_with(card.id) else GPUS_IN_A_NODE
            has_answer = offer and offer.verdict is not Verdict.TIGHT
            offers.append(offer if has_answer else self._sharded(card, most_gpus) or offer)
        return list(filter(None, offers))

    def _as_asked(self, card: Card) -> Offer | None:
        target = self._target(card, self._workload)
        if target is None or self._state_bytes > target.cap_bytes:
            return None
        is_new = self._batch_size not in self._traces.sizes_traced(card)
        if is_new and self._workload.command and self._runs >= _MOST_RUNS_OF_A_PROGRAM:
            self.findings[Doubt.CARDS_UNTRIED(runs=self._runs)] = None
            return _offer(target, self._workload, Verdict.UNKNOWN)
        self._runs += is_new
        trace = self._traces.traced(card, self._batch_size)
        if is_new and self._runs == 1:
            self.sample = str(trace.sample or "")
            self._state_bytes = 0 if self._workload.command else _lasting_bytes(trace)  # a script may adapt to its card
        return self._judged(target, self._workload, trace, partial(self._traces.traced, card, self._batch_size))

    def _sharded(self, card: Card, most_gpus: int) -> Offer | None:
        workload, is_worth_it = self._workload, self._state_bytes > LEAST_SHARE_TO_SHARD * card.capacity_bytes
        if workload.command or workload.strategy or not workload.is_training or card.is_laptop or not is_worth_it:
            return None
        try:
            for gpus in (gpus for gpus in _WORLDS if gpus <= most_gpus):
                sharded = self._worlds.workload_on(gpus)
                target = self._target(card, sharded)
                if target and self._state_bytes // gpus < target.cap_bytes:
                    few = self._worlds.among_few(card)
                    offer = self._judged(target, sharded, few, partial(self._worlds.guessed, card, gpus))
                    if offer and offer.verdict is Verdict.FITS:
                        self.findings[Note.WORLDS_SCALED()] = None
                        return offer
        except (BadInputError, CouldNotTellError):  # FSDP does not take this job
            self._state_bytes = 0
        return None

    def _judged(self, target: Target, workload: Workload, source: Trace, trace: Callable[[], Trace]) -> Offer | None:
        """Cards on which the same trace has the same workspaces share one replay."""
        architecture = target.card.architecture
        kernels = architecture if source.usage.cudnn else BlasWorkspace("blas").size_bytes(architecture)
        if (key := (id(source), workload.gpus, architecture.is_amd, kernels)) not in self._replays:
            self._replays[key] = replay_on(target, trace(), workload)
            self._replays[key].serves_many_cards = True
        replay = self._replays[key]
        target = target.running(replay.trace.usage)
        if any(doubt.kind is Doubt.LACKS_BF16 for doubt in doubts_about(replay.trace, workload, target)):
            return None
        if workload.gpus > self._workload.gpus and replay.least_bytes > target.safe_cap_bytes:
            return None  # more GPUs will be tried, so it does not matter whether these would be tight
        grounds = grounds_of(replay, target, workload, standing_of(replay, target))
        if (verdict := judge(grounds)) is Verdict.OOM:
            self.findings |= dict.fromkeys(f for f in replay.trace.findings if not f.is_doubt)
            return None
        self.findings |= dict.fromkeys((*replay.trace.findings, *doubts_among(grounds.findings)))
        return _offer(target, workload, verdict, replay.run(target.cap_bytes).peak_allocated_bytes)

    def _target(self, card: Card, workload: Workload) -> Target | None:
        """None if the reserve leaves nothing of it."""
        try:
            return replace(self._limits, gpu=card).hardware(workload).targets[0]
        except BadInputError:
            replace(self._limits, gpu_mem="1000000GiB").hardware(workload)  # raises if the limits themselves are wrong
            return None


def _offer(target: Target, workload: Workload, verdict: Verdict, peak_allocated_bytes: int | None = None) -> Offer:
    card, gpus = target.card, max(workload.gpus, target.usage.ranks, workload.command.gpus if workload.command else 1)
    return Offer(
        gpu=card.id,
        gpu_name=card.name,
        gpus=gpus,
        verdict=verdict,
        capacity_bytes=card.capacity_bytes,
        available_bytes=target.available_bytes,
        peak_allocated_bytes=peak_allocated_bytes,
        instances=_instances(card, gpus),
    )


def _instances(card: Card, gpus: int) -> tuple[Instance, ...]:
    by_cloud = groupby(sorted(instances_with(card.id), key=lambda found: found.cloud), key=lambda found: found.cloud)
    return tuple(min(of_cloud, key=lambda i: (i.gpus < gpus, abs(i.gpus - gpus))) for _, of_cloud in by_cloud)


def _lasting_bytes(trace: Trace) -> int:
    """The weights, gradients and optimizer state that a step leaves behind. No card's kernels change them."""
    events = {*trace.warm_up, *trace.steady_step}
    alive = (event for event in events if event >= 0 and ~event not in events)
    state = Role.PARAMETERS, Role.GRADIENTS, Role.OPTIMIZER_STATE
    return sum(size for n in alive if trace.roles[n] in state and isinstance(size := trace.sizes[n], int))
