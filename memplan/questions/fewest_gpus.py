"""How many of these cards does a sharded job need?"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from memplan.cards.targets import NO_CARD_NAMED
from memplan.errors import BadInputError
from memplan.records.results import Estimate, Verdict
from memplan.records.workload import Workload
from memplan.search.bisection import first_passing

GPUS_IN_A_NODE = 8
MOST_GPUS = 1024
# Below this share of the card, all that more GPUs do is split the batch, which accumulation does on one.
LEAST_SHARE_TO_SHARD = 0.2
WORLD_SIZES = (*range(1, GPUS_IN_A_NODE), *range(GPUS_IN_A_NODE, MOST_GPUS + 1, GPUS_IN_A_NODE))
"""Past one node, worlds are whole nodes."""


def smallest_world(workload: Workload, predict: Callable[[Workload], Estimate]) -> Estimate:
    """If none fits, the estimate is for the largest."""
    if workload.command or (workload.ranks and not workload.spread.shards):
        raise BadInputError("More GPUs lower the need of each only for a named model under --strategy fsdp.")
    in_world = cache(lambda gpus: predict(replace(workload, strategy="fsdp", gpus=gpus)))
    one_node = in_world(GPUS_IN_A_NODE)
    if one_node.verdict is None:
        raise BadInputError(NO_CARD_NAMED)
    if one_node.verdict is Verdict.UNKNOWN:
        return one_node
    return in_world(
        first_passing(WORLD_SIZES, lambda gpus: in_world(gpus).fits, bisect_left(WORLD_SIZES, _guess(one_node)))
    )


def _guess(found: Estimate) -> float:
    """Weights, gradients and optimizer state shrink with the world, and the rest does not."""
    assert found.breakdown and found.needed_bytes and found.available_bytes
    parts = found.breakdown
    sharded_bytes = parts.parameters_bytes + parts.gradients_bytes + parts.optimizer_state_bytes
    room_bytes = found.available_bytes * (1 - (found.margin or 0)) - (found.needed_bytes - sharded_bytes)
    return GPUS_IN_A_NODE * sharded_bytes / room_bytes if room_bytes > 0 else MOST_GPUS
