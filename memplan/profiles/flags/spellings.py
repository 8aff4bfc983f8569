"""How training scripts spell their flags. Every format is read with these tables."""

import re
from enum import Enum
from functools import lru_cache


class Meaning(Enum):
    """Each with the flags that have it. Dashes, underscores and case do not count, except in a flag of one letter."""

    MODEL = "a arch architecture network net model model-name model-name-or-path"
    BATCH_SIZE = (
        "b bs bsz batch batch-size train-batch-size mini-batch-size micro-batch-size batch-size-per-gpu "
        "per-gpu-batch-size per-gpu-train-batch-size per-device-batch-size per-device-train-batch-size"
    )
    VALIDATION_BATCH_SIZE = (
        "vb val-batch-size valid-batch-size validation-batch-size eval-batch-size test-batch-size "
        "per-device-eval-batch-size"
    )
    CLASSES = "num-classes n-classes nb-classes classes"
    PRECISION = "precision opt-level apex-opt-level dtype mixed-precision"
    HALF = "half fp16 float16 use-fp16"
    BFLOAT = "bf16 bfloat16 use-bf16"
    AMP = "amp use-amp with-amp native-amp apex-amp autocast"
    NO_AMP = "no-amp no-half no-fp16 no-bf16 fp32"
    AMP_DTYPE = "amp-dtype autocast-dtype"
    OPTIMIZER = "opt optim optimizer optimiser"
    INPUT_SHAPE = (
        "img-size image-size imgsz input-size input-shape crop-size train-crop-size resolution image-resolution"
    )
    VALIDATION_SHAPE = "val-crop-size val-img-size val-image-size eval-crop-size test-crop-size"
    SEQ_LEN = "seq-len seq-length sequence-length max-seq-len max-seq-length block-size"
    ACCUMULATE = (
        "accumulate accum-steps accum-iter accumulation-steps accumulate-grad-batches grad-accum grad-accum-steps "
        "gradient-accumulation-steps update-freq"
    )
    ALLOC_CONF = "alloc-conf pytorch-alloc-conf pytorch-cuda-alloc-conf pytorch-hip-alloc-conf"
    CHANNELS_LAST = "channels-last channel-last nhwc"
    CHECKPOINTING = "grad-checkpointing gradient-checkpointing activation-checkpointing"
    CUDNN_BENCHMARK = "cudnn-benchmark"
    CUDA_GRAPH = "cuda-graph cuda-graphs use-cuda-graph use-cuda-graphs"
    COMPILE = "compile torch-compile use-compile"
    FUSER = "torchscript fuser jit"
    INFER = "eval-only test-only inference"
    MODE = "mode"
    DISTRIBUTED = "ddp distributed multiprocessing-distributed multi-gpu data-parallel dist-url dist-backend"
    FSDP = "fsdp use-fsdp"
    STRATEGY = "strategy"
    GPUS = "gpus ngpu ngpus n-gpu num-gpu num-gpus world-size devices device-ids gpu-ids"
    DEVICE = "device accelerator"
    NO_GPU = "no-cuda no-gpu use-cpu"

    @property
    def field(self) -> str:
        """Those that set one field of a workload are named after it."""
        return self.name.lower()


SWITCHES = {
    Meaning.HALF,
    Meaning.BFLOAT,
    Meaning.AMP,
    Meaning.NO_AMP,
    Meaning.CHANNELS_LAST,
    Meaning.CHECKPOINTING,
    Meaning.CUDNN_BENCHMARK,
    Meaning.CUDA_GRAPH,
    Meaning.INFER,
    Meaning.NO_GPU,
}
"""Flags that need no value."""
TRUTHS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off", "none"), False)

# Half precision is always read as autocast, which keeps fp32 weights and so needs more than cast ones.
PRECISIONS = {
    spelling: precision
    for precision, spellings in {
        "fp32": "fp32 float32 float 32 32-true tf32 full no none false 0 o0",
        "fp16": "fp16 float16 half 16 16-mixed fp16-mixed tf32-fp16 mixed amp amp-fp16 true 1 o1 o2 o3",
        "bf16": "bf16 bfloat16 bf16-mixed tf32-bf16 amp-bf16 amp-bfloat16",
        "fp16-true": "16-true fp16-true",
        "bf16-true": "bf16-true",
    }.items()
    for spelling in spellings.split()
}
FP16_FOR_FP32 = {
    "fp32": "fp16",
    "float32": "float16",
    "32": "16",
    "32-true": "16-mixed",
    "tf32": "tf32-fp16",
    "no": "fp16",
    "O0": "O1",
}
"""The value that a script which takes the one will take for the other."""
ON_FOR_OFF = {"0": "1", "false": "true", "False": "True", "no": "yes", "off": "on"}

OPTIMIZERS = {
    **dict.fromkeys(("sgd", "momentum", "nesterov", "sgdnesterov", "sgdmomentum"), "sgd"),
    **dict.fromkeys(("adamw", "adamwtorch"), "adamw"),
    **dict.fromkeys(("adamwfused", "adamwtorchfused", "fusedadamw"), "adamw-fused"),
    "adam": "adam",
    "sgdplain": "sgd-plain",
    **dict.fromkeys(("adamw8bit", "adamwbnb8bit", "adam8bit"), "adamw-8bit"),
    "adafactor": "adafactor",
}
SIZED_AS_ADAMW = ("rmsprop", "rmsproptf", "adagrad", "adamax", "nadam", "radam", "lamb", "lars", "lion", "fusedadam")
"""These keep at most the two copies of the parameters that AdamW keeps. Scripts often give RMSprop momentum."""

_RISKY_WORDS = re.compile(
    r"ema|swa|teacher|distill\w*|kd|config|cfg|batch\w*|bs|res|resolution|img|image|crops?|views|splits|frames|len"
    r"|length|stride|dim|channels|features|classes|deepspeed|fsdp|lora|kwargs|args|opts|flags|extra|prefetch\w*|dali"
    r"|size|gpu|cuda|graphs?|compile|backbone|encoder|decoder|layers|depth|width|hidden|heads|type|dtype"
)
_UNRESOLVED = re.compile(r"[$`{]")


def squeeze(text: str) -> str:
    """A name without what people vary in it."""
    return re.sub(r"[\s_.-]", "", text.lower())


def _key(flag: str) -> str:
    """Of a dotted setting such as `train.batch_size`, the last part."""
    name = flag.strip().lstrip("-").rpartition(".")[2]
    return name if len(name) == 1 else squeeze(name)


_MEANINGS = {_key(flag): meaning for meaning in Meaning for flag in meaning.value.split()}
_SECTIONS = ("", "train", "trainer", "training", "data", "loader", "dataloader", "model")


@lru_cache(maxsize=4096)
def meaning_of(flag: str) -> Meaning | None:
    """`val.batch_size` and `teacher.arch` mean something else than their last parts do."""
    section = flag.strip().lstrip("-").rpartition(".")[0].lower()
    return _MEANINGS.get(_key(flag)) if section in _SECTIONS else None


def words_of(flag: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "-", flag).lower())


def is_risky(flag: str) -> bool:
    """Whether a flag that is not known to be harmless says by its name alone that it bears on memory."""
    return any(map(_RISKY_WORDS.fullmatch, words_of(flag)))


def is_unresolved(text: str) -> bool:
    """Whether it holds a variable or a template that only the run itself can fill in."""
    return bool(_UNRESOLVED.search(text))
