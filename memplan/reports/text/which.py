"""The report of `memplan which`."""

from dataclasses import replace

from memplan.findings import doubts_among
from memplan.records.offers import Offer, Offers
from memplan.records.results import Verdict
from memplan.reports.text.layout import describe_workload, paragraph, sections, size, table, titled_list
from memplan.reports.wording import sentence, sentences


def worded_offers(found: Offers) -> Offers:
    notes = dict.fromkeys(sentence(finding) for finding in found.findings if not finding.is_doubt)
    return replace(found, reason=sentences(doubts_among(found.findings)), assumptions=tuple(notes))


def render_offers(found: Offers) -> str:
    """It must have been worded."""
    has_prices = any(offer.price is not None for offer in found.cards)
    headers = ["GPUs", "Card", "Memory", "Verdict", *["Per hour"] * has_prices, "Instances"]
    rows = [_row(offer, has_prices) for offer in found.cards]
    return sections(
        paragraph(describe_workload(found.workload, found.sample, f"batch {found.batch_size} per GPU")),
        paragraph(_conclusion(found)),
        table(rows, headers, f"rlrl{'r' * has_prices}l") if rows else "",
        titled_list("Assumptions", found.assumptions),
    )


def _conclusion(found: Offers) -> str:
    if found.verdict is Verdict.OOM:
        return "It fits no catalogued card. `memplan advise` looks for changes that would make it fit."
    if found.verdict is not Verdict.FITS:
        return f"No card is shown to fit. {found.reason}"
    best = found.cards[0]
    shards = " Where there are several GPUs, they run FSDP." * any(o.gpus > found.workload.gpus for o in found.cards)
    sentence = f"The {'smallest' if best.price is None else 'cheapest'} that fits is {best.gpus} x {best.gpu}."
    return f"{sentence}{shards * (not found.workload.command)} {found.reason}"


def _row(offer: Offer, has_prices: bool) -> list[object]:
    nodes = ((-(-offer.gpus // instance.gpus), instance.name) for instance in offer.instances)
    instances = ", ".join(name if count == 1 else f"{count} x {name}" for count, name in nodes)
    price = "-" if offer.price is None else f"{offer.price:,.2f}"
    return [offer.gpus, offer.gpu, size(offer.capacity_bytes), offer.verdict.value, *[price] * has_prices, instances]
