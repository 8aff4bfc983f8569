"""What other libraries do to a model so that it trains in less memory: peft's LoRA and Liger's kernels."""

from typing import Any

from torch import nn

from memplan.errors import BadInputError, did_you_mean
from memplan.findings import Note
from memplan.models.feeding import import_extra
from memplan.records.workload import Workload
from memplan.virtual.state import found


def with_lora(model: nn.Module, workload: Workload) -> Any:
    """The model must have its final dtype, since peft keeps adapters in fp32 whatever that is."""
    peft = import_extra("peft", extra="hf", needed_for="--lora-rank")
    names = [name for name, _ in model.named_modules()]
    for target in workload.lora_targets or ():  # peft passes over a wrong name as long as another is right
        if not any(f".{name}".endswith(f".{target}") for name in names):
            hint = did_you_mean(target, {name.rpartition(".")[2] for name in names})
            raise BadInputError(f"--lora-targets: {workload.name} has no module named {target!r}.{hint}")
    targets = list(workload.lora_targets) if workload.lora_targets else "all-linear"
    config = peft.LoraConfig(r=workload.lora_rank, target_modules=targets, lora_dropout=workload.lora_dropout)
    found(Note.LORA(rank=workload.lora_rank, targets=workload.lora_targets or ("every linear layer",)))
    return peft.get_peft_model(model, config)


def use_liger(model: Any, workload: Workload) -> None:
    liger = import_extra("liger_kernel.transformers.monkey_patch", extra="liger", needed_for="--liger")
    if getattr(getattr(model, "config", None), "model_type", None) not in liger.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise BadInputError(f"Liger has no kernels for {workload.name}. It knows language models such as Llama.")
    liger._apply_liger_kernel_to_instance(model=model)
