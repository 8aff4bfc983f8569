"""safetensors opens its files in native code, past any guard on Python's own."""

from collections.abc import Callable
from typing import Any

from memplan.virtual.patching import patch


def redirect_files(for_reading: Callable[[Any], Any], for_writing: Callable[[Any], Any]) -> None:
    def save(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if "filename" in kwargs:
            return original(*args, **{**kwargs, "filename": for_writing(kwargs["filename"])})
        return original(args[0], for_writing(args[1]), *args[2:], **kwargs)

    for module in ("safetensors.torch", "safetensors.numpy"):
        patch(module, "save_file", save)
        patch(module, "load_file", lambda load, filename, *args, **kwargs: load(for_reading(filename), *args, **kwargs))
