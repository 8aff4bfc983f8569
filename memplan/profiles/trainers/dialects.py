"""Tells whose settings a file or a launch line holds, and hands them to that library's reader."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from memplan.errors import BadInputError
from memplan.profiles.flags.model_names import find_model
from memplan.profiles.flags.spellings import squeeze
from memplan.profiles.invocation import Argument, Invocation
from memplan.profiles.trainers import axolotl, llama_factory, torchtune, trainer
from memplan.profiles.trainers.job import Job

_READERS = {"llama-factory": llama_factory.read, "axolotl": axolotl.read, "torchtune": torchtune.read}


def dialect_of(arguments: Iterable[Argument]) -> str:
    """Empty if they are of no library that is known here."""
    values = {squeeze(flag): value.text if value else "" for flag, value in arguments}

    def has(*keys: str) -> bool:
        return any(squeeze(key) in values for key in keys)

    if values.get("modelcomponent", "").startswith("torchtune."):
        return "torchtune"
    if has("base_model") and has("micro_batch_size", "sequence_len", "adapter"):
        return "axolotl"
    if has("model_name_or_path"):
        is_vision = _is_vision_model(values["modelnameorpath"])
        return "llama-factory" if has(*llama_factory.OWN_KEYS) else "" if is_vision else "trainer"
    names = (values.get(key, "") for key in ("model", "modelname"))
    return "trainer" if has("per_device_train_batch_size") and any("/" in name for name in names) else ""


def _is_vision_model(name: str) -> bool:
    with suppress(BadInputError):
        return "/" not in name and not name.startswith("hf:") and find_model(name) is not None
    return False


def translated(run: Invocation) -> Invocation:
    """A language-model job in the flags that every entry is read by. Any other stays as it is."""
    if run.library or not (dialect := dialect_of(run.arguments)):
        return run
    job = Job(replace(run, dialect=dialect))
    job.drop("sft|train|run" if dialect != "torchtune" else r"run|\w+_(single_device|distributed)")
    if dialect == "trainer":
        by_keys = any(squeeze(flag) in map(squeeze, trainer.TRL_KEYS) for flag, _ in run.arguments)
        trainer.read(
            job, is_trl=by_keys or "trl" in (*PurePosixPath(run.program).parts, *run.program.replace(".", " ").split())
        )
    else:
        _READERS[dialect](job)
    return job.finished()
