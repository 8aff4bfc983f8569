"""How much memory to hold back: a share for each thing about the job or the card that memplan cannot be sure of.

With half a percent less, no measured limit was overshot either. Fragmentation has none of its own, because
`judging.is_safe` tries it out.
"""

from typing import NamedTuple

from gpu_catalog import Card, Evidence
from memplan.records.trace import Usage


class Risk(NamedTuple):
    share: float
    cause: str


def risks_of(card: Card, usage: Usage) -> list[Risk]:
    is_amd, name = card.architecture.is_amd, card.architecture.name
    candidates = {
        Risk(0.02, "any job"): True,
        Risk(0.005, "cuDNN's choice of plans"): usage.cudnn,
        Risk(0.01, "the plans that cuDNN's benchmark finds fastest"): usage.cudnn and usage.cudnn_benchmark,
        # The rules come from Hopper, and were checked against limits measured on Ada, which is much like Ampere.
        Risk(0.005, "kernels measured on a neighbouring architecture"): name.startswith("sm_8"),
        Risk(0.015, "kernels measured on another architecture"): not (is_amd or name.startswith(("sm_8", "sm_90"))),
        Risk(0.055, "AMD's kernels, which were not measured"): is_amd,
        Risk(0.01, "a capacity that is only assumed"): card.capacity_evidence is Evidence.ASSUMED
        and card.id != "generic",
        Risk(0.08, "what the compiler fuses"): usage.compiled,
        Risk(0.02, "branches on invented values"): usage.invented,
    }
    return [risk for risk, applies in candidates.items() if applies]
