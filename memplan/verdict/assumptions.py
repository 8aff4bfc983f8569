"""What an answer takes for granted about the card and the run."""

from collections.abc import Iterator

from gpu_catalog import Card, Evidence
from memplan.allocator import UNLIMITED
from memplan.cards.margin import risks_of
from memplan.cards.targets import Target
from memplan.findings import Finding, Findings, Note
from memplan.records.workload import Workload
from memplan.replay.replay import SURVIVAL_STEPS


def assumptions(target: Target, workload: Workload) -> Findings:
    extent = Note.EXTENT(
        steps=SURVIVAL_STEPS, mode="program" if workload.command else workload.mode, is_alone=not target.reserve_bytes
    )
    return *_of_card(target.card), *_of_memory(target), extent


def _of_card(card: Card) -> Iterator[Finding]:
    if card.id == "generic":
        yield Note.GENERIC_CARD(architecture=card.architecture.name, context_bytes=card.overhead_bytes)
    elif {card.capacity_evidence, card.overhead_evidence} != {Evidence.MEASURED}:
        yield Note.CARD_FIGURES(
            card=card.id,
            capacity_bytes=card.capacity_bytes,
            capacity_evidence=card.capacity_evidence,
            context_bytes=card.overhead_bytes,
            context_evidence=card.overhead_evidence,
            remark=card.note,
        )
    if card.architecture.is_amd:
        yield Note.AMD_UNMEASURED()
    elif card.architecture.capability < (7, 5):
        yield Note.NEEDS_OLDER_BUILD(card=card.name)


def _of_memory(target: Target) -> Iterator[Finding]:
    usage = target.usage
    if usage.ranks:
        yield Note.NCCL(size_bytes=target.communication_bytes, ranks=usage.ranks)
    if target.chosen_margin is None and target.cap_bytes < UNLIMITED // 2:
        shares = tuple(risks_of(target.card, usage).items())
        yield Note.MARGIN(shares=shares, for_context=target.card.overhead_evidence is not Evidence.MEASURED)
    if target.chosen_margin is not None and target.chosen_margin < (
        usual := sum(risks_of(target.card, usage).values())
    ):
        yield Note.SMALL_MARGIN(usual=usual)
    if usage.alloc_conf:
        yield Note.OWN_ALLOCATOR_OPTIONS(options=usage.alloc_conf)
    if usage.cudnn_benchmark:
        yield Note.CUDNN_BENCHMARK()
