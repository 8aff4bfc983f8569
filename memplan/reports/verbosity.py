"""How much the text reports say, and which assumptions are worth a reader's time. The JSON always has them all."""

from contextvars import ContextVar
from enum import Enum, auto

from memplan.findings import Caution, Finding, Note
from memplan.records.results import Verdict


class Verbosity(Enum):
    QUIET = auto()
    USUAL = auto()
    VERBOSE = auto()


verbosity = ContextVar("verbosity", default=Verbosity.USUAL)

_WIDE_MARGIN = 0.1
# These tell how the figures came about. The reader can do nothing about them, or the margin covers them.
_ROUTINE = frozenset(
    {
        *(Note.OWN_CHECKPOINTING, Note.BLOCKS_CHECKPOINTED, Note.LORA, Note.QUANTIZED, Note.NO_PADDING, Note.SHARDED),
        *(Note.FSDP_CASTS, Note.FSDP_AUTOCASTS, Note.REAL_TRAINER, Note.COMPILED),
        *(Note.BRANCHES_INVENTED, Note.BOTH_WAYS_TRIED, Note.WEIGHTS_FROM_CONFIG, Note.AID_MISSING),
        *(Note.TURNS_LEFT_OUT, Note.VALUES_SWEPT, Note.LARGEST_BATCH_STANDS_IN),
        *(Note.KERNEL_GUARD, Note.FILES_THINNED, Note.FILES_DISCARDED),
        *(Note.FILES_SPARED, Note.SAVE_SKIPPED, Note.CARD_FIGURES, Note.EXTENT, Note.NCCL),
        *(Note.EVERY_CARD_OF_SIZE, Note.WARIEST_CARD, Note.WORLDS_SCALED, Note.RUNS_COMMAND, Note.FULL_SEQUENCES),
    }
)
# These say where a job that does not fit is fullest.
_PLACES = frozenset({Note.FULLEST_DEVICE, Note.FULLEST_RANK, Note.LARGEST_PROCESS, Note.DATA_PARALLEL})
# By these the real job could only be larger, so they cannot save one that does not fit.
_ONLY_LARGER = frozenset(
    {
        *(Note.NO_KV_CACHE, Note.BOXES, Note.TEXT_ONLY, Note.OPERATORS_UNCHECKED, Note.LOADERS_UNREAD),
        *(Note.BATCHES_SAMPLED, Note.ENDLESS, Note.SMALL_MARGIN, Note.CUDNN_BENCHMARK, Note.NEEDS_OLDER_BUILD),
    }
)


def is_verbose() -> bool:
    return verbosity.get() is Verbosity.VERBOSE


def is_worth_showing(finding: Finding, verdict: Verdict | None, *, is_a_limit: bool = False) -> bool:
    """Return whether it could change this answer. A limit, unlike a verdict, can move either way."""
    if is_verbose() or finding.is_accepted:
        return True
    if finding.kind is Note.MARGIN:
        return verdict is not Verdict.OOM and sum(dict(finding["shares"]).values()) >= _WIDE_MARGIN
    if isinstance(finding.kind, Caution):
        return is_a_limit or verdict is not Verdict.FITS
    if finding.kind is Note.STAND_IN:  # a limit's report names the stand-in beside its probes
        return not is_a_limit
    if finding.kind is Note.STATISTICS_INVENTED:
        return verdict is Verdict.UNKNOWN
    if finding.kind in _PLACES:
        return verdict is not Verdict.FITS
    if finding.kind in _ONLY_LARGER:
        return verdict is not Verdict.OOM
    return finding.kind not in _ROUTINE
