"""How much memory to hold back: a share for each thing about the job or the card that memplan cannot be sure of.

The shares are the smallest with which no measured limit was overshot. Fragmentation has none of its own, because
`judging.is_safe` tries it out.
"""

from typing import NamedTuple

from gpu_catalog import Card, Evidence
from memplan.trace import Usage


class Risk(NamedTuple):
    share: float
    cause: str


def risks_of(card: Card, usage: Usage) -> list[Risk]:
    is_amd, is_measured = card.architecture.is_amd, card.architecture.name == "sm_90"
    candidates = {
        Risk(0.015, "any job"): True,
        Risk(0.005, "cuDNN's choice of plans"): usage.cudnn,
        Risk(0.01, "the plans that cuDNN's benchmark finds fastest"): usage.cudnn and usage.cudnn_benchmark,
        Risk(0.01, "kernels that were measured on another architecture"): not is_measured and not is_amd,
        Risk(0.06, "AMD's kernels, which were not measured"): is_amd,
        Risk(0.01, "a capacity that is only assumed"): card.capacity_evidence is Evidence.ASSUMED
        and card.id != "generic",
        Risk(0.08, "what the compiler fuses"): usage.compiled,
        Risk(0.02, "branches on invented values"): usage.invented,
    }
    return [risk for risk, applies in candidates.items() if applies]
