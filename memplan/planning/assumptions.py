"""What an answer rests on, in sentences."""

from collections.abc import Iterator

from gpu_catalog import Card, Evidence, format_bytes
from memplan.allocator import UNLIMITED
from memplan.cards.margin import risks_of
from memplan.cards.targets import Target
from memplan.records.trace import Trace
from memplan.records.workload import Workload
from memplan.replay.replay import SURVIVAL_STEPS


def assumptions(trace: Trace, target: Target, workload: Workload) -> tuple[str, ...]:
    return (*trace.notes, *_of_card(target.card), *_of_memory(trace, target), _of_run(target, workload))


def _of_card(card: Card) -> Iterator[str]:
    if card.id == "generic":
        yield (
            f"The card is a generic recent one ({card.architecture.name}), "
            f"with a cautious {format_bytes(card.overhead_bytes)} for the CUDA context."
        )
    elif {card.capacity_evidence, card.overhead_evidence} != {Evidence.MEASURED}:
        capacity = f"{format_bytes(card.capacity_bytes)} ({card.capacity_evidence})"
        context = f"{format_bytes(card.overhead_bytes)} ({card.overhead_evidence})"
        yield f"{card.id} has {capacity}, of which the CUDA context takes {context}. {card.note}".strip()
    if card.architecture.is_amd:
        yield "No AMD card was measured: its kernels are taken to need what NVIDIA's do."


def _of_memory(trace: Trace, target: Target) -> Iterator[str]:
    if trace.usage.ranks:
        evidence = "assumed: only one rank alone was measured" if trace.usage.ranks > 1 else "measured on one H100"
        yield f"The CUDA context includes {format_bytes(target.communication_bytes)} for NCCL ({evidence})."
    if target.chosen_margin is None and target.cap_bytes < UNLIMITED // 2:
        shares = (f"{risk.share:.1%} for {risk.cause}" for risk in risks_of(target.card, target.usage))
        is_measured = target.card.overhead_evidence is Evidence.MEASURED
        for_context = "" if is_measured else ", and room for a larger CUDA context"
        yield f"The safety margin holds back {', '.join(shares)}{for_context}."
    if trace.usage.alloc_conf:
        yield f"The allocator runs with the program's own settings: {trace.usage.alloc_conf}."
    if target.usage.cudnn_benchmark:
        yield "cuDNN's benchmark briefly borrows whatever memory is free; the peaks leave that out."


def _of_run(target: Target, workload: Workload) -> str:
    run = f"{SURVIVAL_STEPS} training steps" if workload.is_training else "inference under no_grad"
    if workload.command:
        run = f"the program as far as it ran, with its steady step taken {SURVIVAL_STEPS} times"
    return f"The job is {run}{'' if target.reserve_bytes else ', with no other process on the card'}."
