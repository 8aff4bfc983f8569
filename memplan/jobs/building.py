"""A workload's model name becomes a module, a batch and a loss."""

from memplan.findings import Note
from memplan.jobs.checkpointing import enable_checkpointing
from memplan.jobs.factories import factory_job, load_factory
from memplan.jobs.huggingface import huggingface_job
from memplan.jobs.job import Job, import_extra
from memplan.jobs.vision import timm_job, torchvision_job
from memplan.records.model_reference import ModelKind
from memplan.records.workload import Workload
from memplan.virtual.state import found


def build_job(workload: Workload) -> Job:
    """Build the workload's model on the host, with random weights."""
    job = _base_job(workload)
    if workload.checkpointing and workload.is_training:
        found(enable_checkpointing(job.model))
    if workload.lora_rank:
        peft = import_extra("peft", extra="hf", needed_for="--lora-rank")
        job.model = peft.get_peft_model(job.model, peft.LoraConfig(r=workload.lora_rank, target_modules="all-linear"))
        found(Note.LORA(rank=workload.lora_rank))
    return job


def _base_job(workload: Workload) -> Job:
    if callable(workload.model):
        return factory_job(workload.model, workload)
    by_name = {
        ModelKind.TORCHVISION: torchvision_job,
        ModelKind.TIMM: timm_job,
        ModelKind.HUGGING_FACE: huggingface_job,
    }
    if (model := workload.reference).kind in by_name:
        return by_name[model.kind](model.name, workload)
    return factory_job(load_factory(workload), workload)
