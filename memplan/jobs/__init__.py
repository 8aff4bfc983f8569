"""A workload's model name becomes a module, a batch and a loss. Imports torch, so only child processes load it."""

from memplan.jobs.checkpointing import enable_checkpointing
from memplan.jobs.extras import import_extra
from memplan.jobs.factories import factory_job, load_factory
from memplan.jobs.huggingface import huggingface_job
from memplan.jobs.job import Job
from memplan.jobs.vision import timm_job, torchvision_job
from memplan.records.workload import Workload

__all__ = ["Job", "build_job"]


def build_job(workload: Workload) -> Job:
    """Build the workload's model on the host, with random weights."""
    job = _base_job(workload)
    if workload.checkpointing and workload.is_training:
        job.notes.append(enable_checkpointing(job.model))
    if workload.lora_rank:
        peft = import_extra("peft", extra="hf", needed_for="--lora-rank")
        job.model = peft.get_peft_model(job.model, peft.LoraConfig(r=workload.lora_rank, target_modules="all-linear"))
        job.notes.append(f"LoRA adapters of rank {workload.lora_rank} train on every linear layer; the rest is frozen.")
    return job


def _base_job(workload: Workload) -> Job:
    if callable(workload.model):
        return factory_job(workload.model, workload)
    name = workload.name.strip()
    if name.startswith("timm:"):
        return timm_job(name.removeprefix("timm:"), workload)
    if name.startswith("hf:"):
        return huggingface_job(name.removeprefix("hf:"), workload)
    if ":" in name or name.endswith(".py"):
        return factory_job(load_factory(name), workload)
    return torchvision_job(name, workload)
