"""A job as asked or as changed, and what is known of its model."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Self

from gpu_catalog import Card
from memplan.advice.bounds import state_share
from memplan.cards.targets import CardChoice, Hardware
from memplan.kernels import ConvolutionWorkspace
from memplan.records.flags import flag, workload_flags
from memplan.records.results import Estimate
from memplan.records.trace import Sample, Trace
from memplan.records.workload import Workload


@dataclass(frozen=True)
class Scenario:
    workload: Workload
    batch_size: int
    card: CardChoice

    @property
    def hardware(self) -> Hardware:
        return self.card.hardware(self.workload)

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.workload.accumulate * self.workload.gpus

    def changed(self, batch_size: int | None = None, **fields: Any) -> Self:
        return replace(self, workload=replace(self.workload, **fields), batch_size=batch_size or self.batch_size)

    def flags_since(self, asked: "Scenario") -> tuple[str, ...]:
        """Appended to the command that describes `asked`, these make it describe this scenario."""
        batch_size = None if self.batch_size == asked.batch_size else self.batch_size
        gpu = None if self.card == asked.card else self.card.gpu
        return *flag("batch_size", batch_size), *workload_flags(self.workload, asked.workload), *flag("gpu", gpu)


@dataclass(frozen=True)
class Traits:
    """What decides whether a remedy applies."""

    has_batch_norm: bool
    """That takes statistics over the batch, as it does in training."""
    has_convolutions: bool
    takes_lora: bool
    sample_rank: int
    number_formats: frozenset[str]
    """Those that every card in question supports."""
    is_amd: bool
    state_share: float

    @classmethod
    def of(cls, found: Estimate, trace: Trace, cards: list[Card]) -> Self:
        """The trace must have its layers."""
        kinds, sample = {layer.type for layer in trace.layers}, trace.sample or Sample()
        # A Task says nothing of its samples, but a transformers model in it shows by its name.
        is_language_model = bool(sample.tokens) or any(kind.endswith(("LM", "LMHeadModel")) for kind in kinds)
        return cls(
            has_batch_norm=found.workload.is_training
            and any("BatchNorm" in kind and "Frozen" not in kind for kind in kinds),
            has_convolutions=any(isinstance(size, ConvolutionWorkspace) for size in trace.sizes),
            takes_lora=is_language_model and find_spec("peft") is not None,
            sample_rank=len(sample.shape),
            number_formats=frozenset.intersection(*(frozenset(card.precisions) for card in cards)),
            is_amd=any(card.architecture.is_amd for card in cards),
            state_share=state_share(found),
        )
