"""diffusers' models and pipelines are loaded and saved as transformers' models are."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from memplan.findings import Note
from memplan.patching import aid, wrap
from memplan.virtual.gpu import process
from memplan.virtual.skipping import skip_saves
from memplan.virtual.state import found
from memplan.virtual.weights import checkpoint, hub
from memplan.virtual.weights.checkpoint import Checkpoint

_MODELS = "diffusers.models.modeling_utils"


def install() -> None:
    skip_saves(f"{_MODELS}:ModelMixin", "save_pretrained push_to_hub")
    skip_saves("diffusers.pipelines.pipeline_utils:DiffusionPipeline", "save_pretrained push_to_hub")


def skip_weights() -> None:
    aid(_MODELS, "_get_model_file _get_checkpoint_shard_files ModelMixin._load_pretrained_model", _skip_weights)


def _skip_weights(module: Any) -> None:
    wrap(module, "_get_model_file", _find_file)
    wrap(module, "_get_checkpoint_shard_files", _find_shards)
    wrap(module.ModelMixin, "_load_pretrained_model", _load)


def _find_file(original: Callable[..., str], name: Any, **options: Any) -> str:
    hub.skips_any_format.append(True)
    try:
        with suppress(OSError):  # it got this far, so the config is there
            if not checkpoint.are_missing([file := original(name, **options)]):
                return file
    finally:
        hub.skips_any_format.pop()
    return _from_config(name)


def _find_shards(original: Callable[..., Any], name: Any, *args: Any, **options: Any) -> Any:
    with suppress(OSError):
        files, shards = original(name, *args, **options)
        if not checkpoint.are_missing(files):
            return files, shards
    return [_from_config(name)], {"all_checkpoint_keys": []}


def _from_config(name: Any) -> str:
    found(Note.WEIGHTS_FROM_CONFIG(model=str(name)))
    return checkpoint.blank()


def _load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    if checkpoint.is_blank(file := given["resolved_model_file"][0]):
        checkpoint.describe(file, given["model"].state_dict())
        weights = Checkpoint.open(file)
        assert weights is not None
        given.update(state_dict=weights.get_tensors(), loaded_keys=weights.keys())
    with process.gpu.weightless():
        return original(*call.args, **call.kwargs)
