"""What limits an answer, as records. Lower layers make them, `verdict/` weighs them, `reports/` words them.

A kind is called to make one: `Doubt.CUSTOM_OPERATOR(operator="mine.fused")`. Its class says which way it can move the
answer, and its sentence in `reports/sentences.py` says which figures it has.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Kind(Enum):
    def __call__(self, where: str = "", **figures: Any) -> "Finding":
        return Finding(self, where, tuple(figures.items()))


class Doubt(Kind):
    """The real job could be larger than its figures. While one is open, the verdict is never `fits`."""

    # The virtual GPU
    CUSTOM_OPERATOR = auto()
    OTHER_ALLOCATOR = auto()
    PATCH_MISSING = auto()
    RELEASE_UNTRIED = auto()
    SIZES_INVENTED = auto()
    STEP_GROWS = auto()
    OTHER_WAY_FAILED = auto()
    FAILS_IF_TAKEN = auto()
    FAILS_AT_BOUND = auto()
    # A program
    TOO_FEW_STEPS = auto()
    ONLY_ONE_STEP = auto()
    STOPPED = auto()
    BRANCH_UNREACHED = auto()
    BROKE_WHEN_HURRIED = auto()
    STALE_VALUE = auto()
    FILES_UNWRITTEN = auto()
    SWALLOWED = auto()
    RAN_OUT_AND_GAVE_UP = auto()
    RANKS_UNSEEN = auto()
    RANK_FAILED = auto()
    COMMUNICATION_HOOK = auto()
    LATE_ALLOCATOR_OPTIONS = auto()
    BATCHES_UNSEEN = auto()
    DATA_WAITS_FOR_A_COUNT = auto()
    VALUES_UNTRIED = auto()
    IMAGE_SIZE_INVENTED = auto()
    SEVERAL_PROCESSES = auto()
    LEAK = auto()
    # The guard
    GUARD_REFUSED = auto()
    UNANSWERED = auto()
    FAILED_BEHIND_GUARD = auto()
    # The card
    SIZE_LIMIT = auto()
    ALLOCATOR_OPTIONS = auto()
    LACKS_BF16 = auto()
    CARDS_UNTRIED = auto()
    # Real runs
    UNCONFIRMED = auto()
    PROBE_SIZE_LIMIT = auto()
    PROBE_CONTRADICTS = auto()
    LOG_CONTRADICTS = auto()
    # An entry of a profile
    REFUSED = auto()
    UNREAD_FLAGS = auto()
    UNREAD_VALUE = auto()
    NO_MODEL = auto()
    SEVERAL_MODELS = auto()
    MODEL_UNRESOLVED = auto()
    MODEL_UNKNOWN = auto()
    NO_BATCH_SIZE = auto()
    BATCH_SIZE_UNRESOLVED = auto()
    VALIDATION_BATCH = auto()
    COMMAND_MISSES_BATCH = auto()
    HERE_DOCUMENT = auto()
    DEEPSPEED = auto()
    JOBS_SHARE_A_GPU = auto()
    TASKS_PILE_UP = auto()
    ADDS_MEMORY = auto()
    IMAGE_SIZE_UNREAD = auto()
    ASSUMPTION_DECIDES = auto()
    UNREAD_DECIDES = auto()
    NO_OWN_COMMAND = auto()
    VARIABLE_UNSET = auto()
    NEEDS_A_SHELL = auto()
    LAUNCHER_LEFT_OUT = auto()
    OTHER_TRAINING = auto()
    OTHER_YAML = auto()
    HEAVIER_TRAINER = auto()
    UNSIZED_PROGRAM = auto()
    SHARES_WITH_UNKNOWN = auto()


class Obstacle(Kind):
    """A doubt that ends a trace. A probe needs no trace, so it can answer in spite of one."""

    NO_META_KERNEL = auto()
    SECOND_DERIVATIVE = auto()
    SPARSE_TENSOR = auto()
    SIZE_FROM_DATA = auto()
    BINCOUNT_WITHOUT_LENGTH = auto()
    BUILT_ON_RANDOM_VALUES = auto()
    GATED_MODEL = auto()
    TENSOR_HANDED_OVER = auto()
    CUDA_EXTENSION = auto()
    LIBRARY_MISSING = auto()
    BEYOND_VIRTUAL_GPU = auto()
    FAILS_ON_INVENTED = auto()
    REFUSES_INVENTED = auto()
    LIST_TOO_LONG = auto()
    MISSING_DATA = auto()
    NEVER_USED_GPU = auto()
    NO_TORCH = auto()
    BLACK_BOX = auto()
    UNGUARDED_PROCESS = auto()
    GUARD_IN_THE_WAY = auto()
    SCRATCH_FULL = auto()
    UNUSABLE_INTERPRETER = auto()
    PROCESS_DIED = auto()
    WORKER_TIMED_OUT = auto()
    PROGRAM_TIMED_OUT = auto()
    BATCH_HAS_NO_EFFECT = auto()
    SIZE_HAS_NO_EFFECT = auto()
    NOT_CALIBRATED = auto()
    NO_REFERENCE_FITS = auto()
    BUG = auto()


class Caution(Kind):
    """Something is taken at its largest, so the real job could be smaller than its figures."""

    SELECTION = auto()
    RAN_OUT_AND_WENT_ON = auto()
    COMPILER_GRAPHS = auto()
    EAGER_FOR_COMPILED = auto()
    EAGER_FOR_TORCHSCRIPT = auto()
    WEIGHTS_UNTIED = auto()
    QUANTIZATION_IGNORED = auto()
    GROUPED_FP32_ATTENTION = auto()
    PRECISION_UNRESOLVED = auto()
    PRECISIONS_DISAGREE = auto()
    NO_PRECISION = auto()
    HALF_AS_AUTOCAST = auto()
    OPTIMIZER_AS_ADAMW = auto()
    NO_OPTIMIZER = auto()
    WHOLE_BATCH_ON_EACH = auto()
    IMAGE_SIZE_ASSUMED = auto()
    NO_SEQUENCE_LENGTH = auto()
    WEIGHTS_AS_FP32 = auto()
    SAVINGS_IGNORED = auto()
    SECOND_LOSS = auto()
    EXPERTS_STAY_UNPACKED = auto()
    MOST_DOCUMENTS = auto()
    LORA_ON_ALL = auto()
    TRAINER_ASSUMED = auto()
    WHOLE_LOGITS = auto()
    IMAGES_ASSUMED = auto()
    GPUS_UNSAID = auto()
    ACCUMULATION_UNRESOLVED = auto()


class Note(Kind):
    """How the figures came about. It moves them neither way."""

    # The model
    OWN_CHECKPOINTING = auto()
    BLOCKS_CHECKPOINTED = auto()
    LORA = auto()
    QUANTIZED = auto()
    NO_PADDING = auto()
    NO_KV_CACHE = auto()
    SHARDED = auto()
    FSDP_CASTS = auto()
    FSDP_AUTOCASTS = auto()
    BOXES = auto()
    OTHER_HEAD = auto()
    TEXT_ONLY = auto()
    PACKED = auto()
    UNPACKED_AT_FIRST_USE = auto()
    DEQUANTIZED = auto()
    REAL_TRAINER = auto()
    OWN_STEP_OF_TEXT = auto()
    # The virtual GPU
    COMPILED = auto()
    DATA_PARALLEL = auto()
    OPERATORS_UNCHECKED = auto()
    BRANCHES_INVENTED = auto()
    BOTH_WAYS_TRIED = auto()
    WEIGHTS_FROM_CONFIG = auto()
    PAGED_STATE = auto()
    INT8_OUTLIERS = auto()
    FULL_LENGTH = auto()
    AID_MISSING = auto()
    RELEASE_UNTRIED = auto()
    # A program
    METRICS_INVENTED = auto()
    STATISTICS_INVENTED = auto()
    LOADERS_UNREAD = auto()
    TURNS_LEFT_OUT = auto()
    ENDLESS = auto()
    VALUES_SWEPT = auto()
    BATCHES_SAMPLED = auto()
    LARGEST_BATCH_STANDS_IN = auto()
    FULLEST_DEVICE = auto()
    FULLEST_RANK = auto()
    KERNEL_GUARD = auto()
    PYTHON_GUARD = auto()
    NETWORK_OPEN = auto()
    HELD_BACK = auto()
    UNREACHABLE = auto()
    FILES_LEFT = auto()
    FILES_READ_ONLY = auto()
    FILES_THINNED = auto()
    BACKUPS_LEFT = auto()
    FILES_DISCARDED = auto()
    FILES_SPARED = auto()
    SAVE_SKIPPED = auto()
    INSTALL_SKIPPED = auto()
    FAKE_DATA = auto()
    LARGEST_PROCESS = auto()
    OWN_ALLOCATOR_OPTIONS = auto()
    LEAK = auto()
    # The card
    GENERIC_CARD = auto()
    CARD_FIGURES = auto()
    AMD_UNMEASURED = auto()
    NCCL = auto()
    MARGIN = auto()
    SMALL_MARGIN = auto()
    CUDNN_BENCHMARK = auto()
    NEEDS_OLDER_BUILD = auto()
    EXTENT = auto()
    EVERY_CARD_OF_SIZE = auto()
    NO_CARD_OF_SIZE = auto()
    CARDS_WITHOUT_BF16 = auto()
    WARIEST_CARD = auto()
    WORLDS_SCALED = auto()
    NO_SAFE_MULTIPLE = auto()
    FRAGMENTATION_DECIDES = auto()
    # Real runs
    PROBE_CUT_SHORT = auto()
    STAND_IN = auto()
    BLACK_BOX_STAND_IN = auto()
    ONE_RANK_PROBED = auto()
    UNCONFIRMED = auto()
    # A log
    EVERY_LIKELY_CARD = auto()
    OTHER_PROCESSES_STAY = auto()
    CAP_STAYS = auto()
    VAGUE_ERROR = auto()
    ALLOCATOR_RETRIES = auto()
    KILLED_BY_ANYONE = auto()
    WHOSE_MEMORY = auto()
    # An entry of a profile
    RUNS_COMMAND = auto()
    FLAGS_OF_OWN_MODEL = auto()
    FUSER = auto()
    SHARDS_BY_BLOCK = auto()
    SYNTHETIC_LOADER = auto()
    NO_SHELL_ARGUMENTS = auto()
    SHELL_DEFAULT = auto()
    FULL_SEQUENCES = auto()
    ONE_GPU = auto()
    BETWEEN_BATCHES = auto()
    AS_IN_TRANSFORMERS = auto()
    HEAVIER_TRAINER_FITS = auto()
    SHARES_GPU = auto()


class Reason(Kind):
    """Why a verdict or a decision is what it is."""

    LEAK = auto()
    SIZE_LIMIT = auto()
    ONLY_SOME_STEPS = auto()
    NCCL_DECIDES = auto()
    SOME_CARDS_FAIL = auto()
    DEFAULT_LENGTH = auto()
    DEFAULT_LENGTH_DECIDES = auto()
    NO_LENGTH_FITS = auto()
    SMALLEST_IS_TIGHT = auto()
    SMALLEST_FAILS = auto()
    NO_SAFE_SIZE = auto()
    OWN_LIMIT = auto()
    OWN_STEP = auto()
    # Real runs
    PROBE_RAN_OUT = auto()
    PROBE_SIZE_LIMIT = auto()
    ONLY_ON_STAND_IN = auto()
    NO_PROBE_IS_SAFE = auto()
    NO_PROBE_RAN = auto()
    # A log
    HOST_RAN_OUT = auto()
    KERNEL_RAN_OUT = auto()
    OTHER_BACKEND = auto()
    CARD_NOT_IN_LOG = auto()
    # An entry of a profile
    SKIPPED = auto()
    NOT_ENABLED = auto()
    USES_NO_GPU = auto()
    NO_FP16_FLAG = auto()
    KEPT_UNREAD = auto()
    KEPT_UNSURE = auto()
    KEPT_IN_LIST = auto()
    NO_SAFE_BATCH = auto()
    BATCH_NOT_EDITABLE = auto()
    SHARES_BATCH = auto()


# These say that the job may be smaller than its figures, which fail.
_ABOUT_THE_LIGHTER_END = (Doubt.FAILS_IF_TAKEN, Doubt.FAILS_AT_BOUND, Doubt.ASSUMPTION_DECIDES, Doubt.UNREAD_DECIDES)
# These are failures that were seen, or runs that were asked for and never made. No judgement can close them.
_BEYOND_JUDGEMENT = (
    Doubt.SIZE_LIMIT,
    Doubt.PROBE_SIZE_LIMIT,
    Doubt.PROBE_CONTRADICTS,
    Doubt.LOG_CONTRADICTS,
    Doubt.REFUSED,
    Doubt.UNCONFIRMED,
    Doubt.CARDS_UNTRIED,
    Doubt.NO_BATCH_SIZE,
    Doubt.BATCH_SIZE_UNRESOLVED,
)


@dataclass(frozen=True)
class Finding:
    kind: Kind
    where: str = ""
    """The user's line at which it arose, if it has one."""
    figures: tuple[tuple[str, Any], ...] = ()
    id: str = ""
    """By which the user can accept it. `records/acceptance.py` gives it."""
    is_accepted: bool = False

    @property
    def is_doubt(self) -> bool:
        """Return whether it is a doubt that is still open."""
        return isinstance(self.kind, Doubt | Obstacle) and not self.is_accepted

    @property
    def can_be_accepted(self) -> bool:
        return isinstance(self.kind, Doubt) and self.kind not in (*_ABOUT_THE_LIGHTER_END, *_BEYOND_JUDGEMENT)

    @property
    def effect(self) -> str:
        """Return how the real job may differ from its figures: "larger", "smaller" or "none"."""
        if isinstance(self.kind, Caution) or self.kind in _ABOUT_THE_LIGHTER_END:
            return "smaller"
        return "larger" if isinstance(self.kind, Doubt | Obstacle) else "none"

    def __getitem__(self, name: str) -> Any:
        return dict(self.figures)[name]


Findings = tuple[Finding, ...]


def doubts_among(findings: Iterable[Finding]) -> Findings:
    return tuple(finding for finding in findings if finding.is_doubt)
