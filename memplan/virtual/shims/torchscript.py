"""TorchScript. What would be scripted or traced runs as it is, and what would be saved stays in memory."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from memplan.findings import Caution
from memplan.patching import wrap
from memplan.virtual.skipping import skip
from memplan.virtual.state import found

_saved: dict[object, tuple[Any, Any]] = {}
"""For each file, a module with no weights behind it, and the device that it was on."""


def install() -> None:
    for name in ("script", "trace", "trace_module", "freeze", "optimize_for_inference"):
        wrap(torch.jit, name, _as_it_is)
    wrap(torch.jit, "load", _load)
    wrap(torch.jit, "save", lambda original, m, f, *args, **kwargs: _save(m, f))


def _as_it_is(original: Any, obj: Any = None, *args: Any, func: Any = None, mod: Any = None, **kwargs: Any) -> Any:
    given = next(one for one in (obj, func, mod) if one is not None)
    if not isinstance(given, nn.Module):
        return given
    found(Caution.EAGER_FOR_TORCHSCRIPT())
    scripted = copy.copy(given)  # shares its weights, and is free to have other methods
    methods = {"save": _save, "_save_for_lite_interpreter": _save, "code": "", "graph": "", "inlined_graph": ""}
    scripted.__class__ = type(type(given).__name__, (type(given),), methods)
    return scripted


def _save(module: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    skip("torch.jit.save")
    if isinstance(module, nn.Module):
        weights = [*module.parameters(), *module.buffers()]
        blanks = {id(weight): _blank(weight) for weight in weights}
        _saved[_key(f)] = copy.deepcopy(module, blanks), next((weight.device for weight in weights), "cpu")


def _blank(weight: torch.Tensor) -> torch.Tensor:
    blank = torch.empty_like(weight, device="meta")
    return nn.Parameter(blank, weight.requires_grad) if isinstance(weight, nn.Parameter) else blank


def _load(original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    if _key(f) in _saved:
        blank, device = _saved[_key(f)]
        return copy.deepcopy(blank).to_empty(device=map_location or device)
    found(Caution.EAGER_FOR_TORCHSCRIPT())
    return original(f, "cpu", *args, **kwargs).to(map_location or _saved_on(f))


def _saved_on(f: Any) -> str:
    if hasattr(f, "seek"):
        f.seek(0)
    return (
        "cuda"
        if b"cuda:" in torch._C.PyTorchFileReader(f if hasattr(f, "seek") else str(f)).get_record("data.pkl")
        else "cpu"
    )


def _key(f: Any) -> object:
    return Path(f).resolve() if isinstance(f, str | Path) else id(f)
