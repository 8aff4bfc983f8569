"""TorchScript. What would be scripted or traced runs as it is, and what would be saved stays in memory."""

import copy
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import nn

from memplan.findings import Caution
from memplan.patching import patch, wrap
from memplan.virtual.skipping import skip
from memplan.virtual.state import found

_saved: dict[object, tuple[Any, Any]] = {}
"""For each file, a module with no weights behind it, and the device that it was on."""


def install() -> None:
    wrap(torch.jit, "script", _script)
    for name in ("freeze", "optimize_for_inference"):
        wrap(torch.jit, name, _as_it_is)
    wrap(torch.jit, "trace", _trace)
    wrap(torch.jit, "trace_module", _trace_methods)
    patch("torch.utils.tensorboard.writer:SummaryWriter", "add_graph", _draw_graph)
    wrap(torch.jit, "load", _load)
    wrap(torch.jit, "save", lambda original, m, f, *args, **kwargs: _save(m, f))


def _script(original: Any, obj: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Forward-mode autograd compiles some of torch's own formulas, and needs their graphs."""
    if isinstance(obj, FunctionType) and str(obj.__module__).startswith("torch._"):
        return original(obj, *args, **kwargs)
    return _as_it_is(original, obj, *args, **kwargs)


def _trace(
    original: Any, func: Any, example_inputs: Any = None, *args: Any, example_kwarg_inputs: Any = None, **kwargs: Any
) -> Any:
    """To trace something is to run it."""
    if example_kwarg_inputs is not None:
        func(**example_kwarg_inputs)
    elif example_inputs is not None:
        func(*_as_arguments(example_inputs))
    return _as_it_is(original, func)


def _trace_methods(original: Any, mod: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    for name, example in inputs.items():
        method = mod if name == "forward" else getattr(mod, name)
        if kwargs.get("example_inputs_is_kwarg"):
            method(**example)
        else:
            method(*_as_arguments(example))
    return _as_it_is(original, mod)


def _draw_graph(original: Any, writer: Any, model: nn.Module, input_to_model: Any = None, *_: Any, **__: Any) -> None:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    model(*_as_arguments(input_to_model))
    for module, was_training in modes.items():
        module.training = was_training


def _as_arguments(example: Any) -> tuple[Any, ...]:
    return (example,) if isinstance(example, torch.Tensor | dict) else tuple(example)


def _as_it_is(original: Any, obj: Any = None, *args: Any, mod: Any = None, **kwargs: Any) -> Any:
    given = mod if obj is None else obj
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
    """Return the kind of device that the archive's weights were saved from."""
    if hasattr(f, "seek"):
        f.seek(0)
    archive = torch._C.PyTorchFileReader(f if hasattr(f, "seek") else str(f))
    return "cuda" if b"cuda:" in archive.get_record("data.pkl") else "cpu"


def _key(f: Any) -> object:
    return Path(f).resolve() if isinstance(f, str | Path) else id(f)
