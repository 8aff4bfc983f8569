"""How many of these cards does a sharded job need?"""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache

from memplan.cards.targets import NO_CARD_NAMED
from memplan.errors import BadInputError
from memplan.jobs.job import Job
from memplan.records.results import Estimate, Verdict
from memplan.search.bisection import first_passing
from memplan.search.world_axis import GPUS_IN_A_NODE, MOST_GPUS, WORLD_SIZES, WorldAxis


def smallest_world(axis: WorldAxis, predict: Callable[[Job], Estimate]) -> Estimate:
    """Return the estimate for the fewest GPUs that fit or, if none do, for the most."""
    if not axis.job.can_shard:
        raise BadInputError("More GPUs lower the need of each only for a named model under --strategy fsdp.")
    in_world = cache(lambda gpus: predict(axis.job_at(gpus)))
    one_node = in_world(GPUS_IN_A_NODE)
    if one_node.verdict is None:
        raise BadInputError(NO_CARD_NAMED)
    if one_node.verdict is Verdict.UNKNOWN:
        return one_node
    guess = bisect_left(WORLD_SIZES, _guess_gpu_count(one_node))
    return in_world(first_passing(WORLD_SIZES, lambda gpus: in_world(gpus).fits, guess))


def _guess_gpu_count(one_node: Estimate) -> float:
    """Estimate how many GPUs the job needs. This only seeds the search, so an error costs only time."""
    assert one_node.breakdown and one_node.needed_bytes and one_node.available_bytes
    # need(n) = fixed + state / n, so the job fits from n = state / (usable - fixed).
    parts = one_node.breakdown
    shard_bytes = parts.parameters_bytes + parts.gradients_bytes + parts.optimizer_state_bytes
    fixed_bytes = one_node.needed_bytes - shard_bytes
    usable_bytes = one_node.available_bytes * (1 - (one_node.margin or 0))
    if usable_bytes <= fixed_bytes:
        return MOST_GPUS
    return GPUS_IN_A_NODE * shard_bytes / (usable_bytes - fixed_bytes)
