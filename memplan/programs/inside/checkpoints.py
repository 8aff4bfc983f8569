"""Guards for the ways of saving and publishing a model that the overlay on Python's own files cannot see."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from memplan.programs.inside.overlay import Overlay
from memplan.virtual.patching import when_imported, wrap

# These write text beside the weights. That alone would spoil a checkpoint of the user's, or pass for a newer one.
_DROPPED = {
    "transformers.trainer": ("Trainer", "_save_checkpoint save_model save_state push_to_hub init_hf_repo"),
    "transformers.modeling_utils": ("PreTrainedModel", "save_pretrained push_to_hub"),
    "peft.peft_model": ("PeftModel", "save_pretrained push_to_hub"),
    "diffusers.models.modeling_utils": ("ModelMixin", "save_pretrained push_to_hub"),
    "diffusers.pipelines.pipeline_utils": ("DiffusionPipeline", "save_pretrained push_to_hub"),
    "accelerate.accelerator": ("Accelerator", "save_state save_model"),
    "torch.onnx": ("", "export"),
    "torch.export": ("", "save"),
    "torch.jit": ("", "save"),
}
_HUB_WRITES = """
    create_repo create_commit create_branch create_tag upload_file upload_folder upload_large_folder delete_file
    delete_folder delete_repo preupload_lfs_files
"""


def guard_checkpoints(overlay: Overlay, on_dropped: Callable[[str], None]) -> None:
    def save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        overlay.holds_weights(f)
        original(obj, overlay.for_writing(f), *args, **kwargs)

    def load(original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        return original(overlay.for_reading(f), *args, **kwargs)

    def guard_safetensors(module: Any) -> None:
        wrap(module, "save_file", save_tensors)
        wrap(module, "load_file", lambda load, filename, *a, **k: load(overlay.for_reading(filename), *a, **k))

    def save_tensors(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if "filename" in kwargs:
            return original(*args, **{**kwargs, "filename": overlay.for_writing(kwargs["filename"])})
        return original(args[0], overlay.for_writing(args[1]), *args[2:], **kwargs)

    def drop(owner_name: str, names: str, module: Any) -> None:
        for name in names.split():
            label = f"{owner_name or module.__name__}.{name}"
            wrap(getattr(module, owner_name, module), name, partial(_dropped, partial(on_dropped, label)))

    def guard_hub(module: Any) -> None:
        for name in _HUB_WRITES.split():
            for owner in (module, module.HfApi):
                wrap(owner, name, partial(_dropped_upload, partial(on_dropped, "uploads to the Hugging Face Hub")))

    for owner in (torch, torch.serialization):
        wrap(owner, "save", save)
        wrap(owner, "load", load)
    for name in ("safetensors.torch", "safetensors.numpy"):
        when_imported(name, guard_safetensors)
    for name, (owner_name, names) in _DROPPED.items():
        when_imported(name, partial(drop, owner_name, names))
    when_imported("huggingface_hub.hf_api", guard_hub)


def _dropped(tell: Callable[[], None], original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    tell()


def _dropped_upload(tell: Callable[[], None], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tell()
    repo_id = kwargs.get("repo_id") or next((arg for arg in args if isinstance(arg, str)), "")
    return SimpleNamespace(repo_id=repo_id, url="", commit_url="", oid="", pr_url=None)
