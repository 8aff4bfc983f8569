"""How many of these cards does a sharded job need?"""

from dataclasses import replace
from functools import cache
from typing import Any

from gpu_catalog import Card
from memplan.cards.targets import NO_CARD_NAMED
from memplan.errors import BadInputError
from memplan.planning.estimate import estimate
from memplan.planning.search import largest_passing
from memplan.records.results import Estimate, Verdict
from memplan.records.workload import Workload

GPUS_IN_A_NODE = 8
MOST_GPUS = 1024
_WORLD_SIZES = (*range(1, GPUS_IN_A_NODE), *range(GPUS_IN_A_NODE, MOST_GPUS + 1, GPUS_IN_A_NODE))


def fewest_gpus(workload: Workload, batch_size: int, gpu: str | Card | None = None, **options: Any) -> Estimate:
    """The estimate for the smallest FSDP world in which this batch per GPU fits. Its size is `workload.gpus` there.

    Past one node, worlds are whole nodes of 8. If none fits, the estimate is for the largest that was tried.
    The other options are those of `estimate`.
    """
    if workload.strategy == "ddp" or workload.command:
        raise BadInputError("More GPUs lower the need of each only for a named model under --strategy fsdp.")

    @cache
    def judged(rank: int) -> Estimate:
        sharded = replace(workload, strategy="fsdp", gpus=_WORLD_SIZES[rank - 1])
        return estimate(sharded, batch_size, gpu, **{**options, "probe": False})

    one_node = judged(_WORLD_SIZES.index(GPUS_IN_A_NODE) + 1)
    if one_node.verdict is None:
        raise BadInputError(NO_CARD_NAMED)
    if one_node.verdict is Verdict.UNKNOWN:
        return one_node
    guess = next((rank for rank, size in enumerate(_WORLD_SIZES) if size >= _guess(one_node)), len(_WORLD_SIZES))
    too_few = largest_passing(lambda rank: not judged(rank).fits, guess, len(_WORLD_SIZES))
    found = judged(min(too_few + 1, len(_WORLD_SIZES)))
    wants_probe = found.fits and options.get("probe", False) is not False
    return estimate(found.workload, batch_size, gpu, **options) if wants_probe else found


def _guess(found: Estimate) -> float:
    """Weights, gradients and optimizer state shrink with the world, and the rest does not."""
    assert found.breakdown and found.needed_bytes and found.available_bytes
    parts = found.breakdown
    sharded_bytes = parts.parameters_bytes + parts.gradients_bytes + parts.optimizer_state_bytes
    room_bytes = found.available_bytes * (1 - (found.margin or 0)) - (found.needed_bytes - sharded_bytes)
    return GPUS_IN_A_NODE * sharded_bytes / room_bytes if room_bytes > 0 else MOST_GPUS
