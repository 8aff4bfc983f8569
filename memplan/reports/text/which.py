"""The report of `memplan which`."""

import shlex
from collections import defaultdict
from dataclasses import asdict

from memplan.advice.near_misses import NearMiss, OffersAndMisses
from memplan.findings import Note
from memplan.records.offers import Offer, Offers
from memplan.records.results import Verdict
from memplan.reports.text.layout import describe_workload, paragraph, sections, size, titled_list
from memplan.reports.text.offers import (
    CARD,
    GPUS,
    INSTANCES,
    MEMORY,
    NOTHING,
    PER_HOUR,
    VERDICT,
    Column,
    instance_names,
    money,
    offer_table,
)
from memplan.reports.text.time import span_text
from memplan.reports.verbosity import is_worth_showing
from memplan.reports.wording import how_to_accept, sentence

_NEED = Column[Offer]("Need", "r", lambda offer: size(offer.needed_bytes))
_HEADROOM = Column[Offer]("Headroom", "r", lambda offer: size(offer.headroom_bytes))
_STEP = Column[Offer]("A step", "r", lambda offer: _span(offer.step_seconds_range))
_RUN = Column[Offer]("The run", "r", lambda offer: _span(offer.run_seconds_range))
_COST = Column[Offer]("Cost", "r", lambda offer: money(offer.work_price))


def render_offers(found: OffersAndMisses, *, shows_all: bool = False) -> str:
    """It must have been worded."""
    is_whole = shows_all or found.verdict is not Verdict.FITS
    return sections(
        paragraph(_conclusion(found)),
        paragraph(describe_workload(found.workload, found.sample, f"batch {found.batch_size} per GPU")),
        paragraph(how_to_accept(found.grounds)) if found.cards else "",
        _whole_table(found) if is_whole else _short_table(found),
        paragraph(_about_the_figures(found)),
        "" if is_whole else titled_list("To rent", _rentals(found)),
        titled_list("Near misses", map(_near_miss, found.near_misses)),
        paragraph(_what_next(found, is_whole)),
        titled_list("Assumptions", _assumptions(found)),
    )


def _conclusion(found: Offers) -> str:
    if found.verdict is Verdict.OOM:
        parts = ["It fits no catalogued card.", found.reason, "`memplan advise` looks for changes that make it fit."]
        return " ".join(filter(None, parts))
    if found.verdict is not Verdict.FITS:
        return f"No card is shown to fit. {found.reason}"
    best, merits = next(iter(_picks(found).items()))
    parts = [f"The {merits[0]} that fits is {best.gpus} x {best.gpu}."]
    if any(finding.kind is Note.WORLDS_SCALED for finding in found.grounds):
        parts.append("Where there are several GPUs, they run FSDP.")
    return " ".join([*parts, found.reason])


def _assumptions(found: Offers) -> list[str]:
    notes = [finding for finding in found.grounds if finding not in found.reasons]
    return list(dict.fromkeys(sentence(note) for note in notes if is_worth_showing(note, found.verdict)))


def _picks(found: Offers) -> dict[Offer, list[str]]:
    """Return the cards of the short list, each with what it is best at. The cheapest leads, if there is one."""
    offers = {offer.gpu: offer for offer in found.cards}
    picks = defaultdict(list)
    for merit in ("cheapest", "smallest", "fastest"):
        if gpu := asdict(found.short_list)[merit]:
            picks[offers[gpu]].append(merit)
    return picks


def _short_table(found: Offers) -> str:
    picks = _picks(found)
    merits = Column[Offer]("", "l", lambda offer: ", ".join(picks[offer]).capitalize())
    cards = Column[Offer]("Card", "l", lambda offer: f"{offer.gpus} x {offer.gpu}" if offer.gpus > 1 else offer.gpu)
    time = _RUN if any(offer.run_seconds_range for offer in picks) else _STEP
    return offer_table(list(picks), [merits, cards, _NEED, _HEADROOM, time, _COST])


def _whole_table(found: Offers) -> str:
    columns = [GPUS, CARD, MEMORY, VERDICT, _NEED, _HEADROOM, _STEP, _RUN, PER_HOUR, _COST, INSTANCES]
    return offer_table(found.cards, columns)


def _span(ends: tuple[float, float] | None) -> str:
    return span_text(ends) if ends else NOTHING


def _about_the_figures(found: Offers) -> str:
    parts = []
    if any(offer.work_price is not None for offer in found.cards):
        parts.append(f"The cost is that of {found.work}, at your prices.")
    if any(offer.run_seconds_range for offer in found.cards):
        parts.append("Times leave out data loading.")
    if any(offer.bound_by == "host" and "fastest" in merits for offer, merits in _picks(found).items()):
        parts.append("On the fastest, launching kernels on the host sets the pace, so a larger card gains nothing.")
    return " ".join(parts)


def _rentals(found: Offers) -> list[str]:
    return [f"{offer.gpu}: {instance_names(offer)}" for offer in _picks(found) if offer.instances]


def _near_miss(miss: NearMiss) -> str:
    estimate = miss.estimate
    headroom_bytes = estimate.headroom_bytes or 0
    how = f"is {size(-headroom_bytes)} short" if headroom_bytes < 0 else "is too close to call"
    if miss.fix is None:
        return f"{estimate.gpu} {how}, and no single mild change is enough."
    flags = f": {shlex.join(miss.fix.flags)}" if miss.fix.flags else "."
    need = size(miss.fix.estimate.needed_bytes)
    return f"{estimate.gpu} {how}. It fits, needing {need}, with {miss.fix.title}{flags}"


def _what_next(found: OffersAndMisses, is_whole: bool) -> str:
    parts = []
    if found.near_misses:
        gpu = found.near_misses[0].estimate.gpu
        parts.append(f"For the lines to change, put `advise --gpu {gpu}` in place of `which`.")
    if not is_whole:
        fitting = sum(offer.verdict is Verdict.FITS for offer in found.cards)
        parts.append(f"--all lists the {fitting} cards that fit, of any maker." if fitting > 1 else "")
    return " ".join(parts)
