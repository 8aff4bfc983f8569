"""Everything whose allocations are recorded on a real GPU and compared with the virtual one's."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from benchmarks.kernels import operator_cases, rare_operator_cases
from memplan import Workload
from memplan.models.step import Loop, build_model

OPERATOR_CASES = operator_cases.CASES | rare_operator_cases.CASES
_CONFIGS = "hf:tests/data/configs"
WORKLOAD_CASES = {
    "resnet50-fp32": (Workload("resnet50", optimizer="sgd"), 24),
    "resnet50-fp16": (Workload("resnet50", precision="fp16"), 24),
    "resnet50-checkpointing": (Workload("resnet50", precision="fp16", checkpointing=True, optimizer="rmsprop"), 24),
    "efficientnet-channels-last": (
        Workload("efficientnet_b0", precision="bf16", channels_last=True, optimizer="adamw-fused"),
        18,
    ),
    "convnext": (Workload("convnext_tiny", precision="fp16", optimizer="adam"), 18),
    "vit": (Workload("vit_b_32", precision="fp16"), 24),
    "vit-infer": (Workload("vit_b_32", precision="fp16-true", mode="infer"), 24),
    "swin": (Workload("swin_t", precision="bf16-true", optimizer="sgd-plain"), 12),
    "segmentation": (Workload("fcn_resnet50", optimizer="sgd"), 2),
    "video": (Workload("r3d_18", precision="fp16", optimizer="sgd"), 2),
    "timm-mixer": (Workload("timm:mixer_s16_224", precision="bf16"), 12),
    "llama": (Workload(f"{_CONFIGS}/llama", precision="bf16", seq_len=512, accumulate=2), 4),
    "llama-lora": (Workload(f"{_CONFIGS}/llama", precision="bf16-true", seq_len=512, lora_rank=8), 4),
    "llama-checkpointing": (Workload(f"{_CONFIGS}/llama", seq_len=512, checkpointing=True), 4),
    "bert": (Workload(f"{_CONFIGS}/bert", precision="fp16", seq_len=256), 8),
    "t5": (Workload(f"{_CONFIGS}/t5", precision="bf16", seq_len=128), 8),
    "hf-vit": (Workload(f"{_CONFIGS}/vit", precision="bf16"), 16),
    "whisper": (Workload(f"{_CONFIGS}/whisper", precision="fp16"), 4),
}
NAMES = [*OPERATOR_CASES, *WORKLOAD_CASES]


def _parse(name: str) -> tuple[Workload, int]:
    """Such as `timm:convnext_tiny,precision=fp16,channels_last=1,batch_size=8`."""
    model, *pairs = name.split(",")
    fields: dict[str, Any] = {
        key: int(value) if value.isdecimal() else value for key, _, value in (pair.partition("=") for pair in pairs)
    }
    batch_size = fields.pop("batch_size", 8)
    return Workload(model, **fields), batch_size


def prepare(name: str, while_building: AbstractContextManager[None] | None = None) -> Callable[[], object]:
    """Do what the case needs on the host, and return the part that uses the GPU."""
    if name in OPERATOR_CASES:
        return OPERATOR_CASES[name]
    workload, batch_size = WORKLOAD_CASES.get(name) or _parse(name)
    with while_building or nullcontext():
        job = build_model(workload)

    def two_steps() -> Loop:
        loop = Loop(job, workload, batch_size)
        loop.step()
        loop.step()
        return loop

    return two_steps
