"""Activation checkpointing: the model's own switch where it has one, else block by block."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from memplan.errors import BadInputError
from memplan.findings import Finding, Note


def enable_checkpointing(model: Any) -> Finding:
    """Switch checkpointing on, and say how, so that the user can do the same."""
    if getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return Note.OWN_CHECKPOINTING(call='gradient_checkpointing_enable({"use_reentrant": False})')
    if hasattr(model, "set_grad_checkpointing"):
        with suppress(AssertionError, NotImplementedError):  # how timm models say that they lack it
            model.set_grad_checkpointing(True)
            return Note.OWN_CHECKPOINTING(call="set_grad_checkpointing()")
    wrapped = Counter(_wrap_blocks(model, largest_block=_layer_count(model) // 3))
    if not wrapped:
        raise BadInputError("--checkpointing found no blocks to wrap in this model. Call checkpoint() in its forward.")
    return Note.BLOCKS_CHECKPOINTED(blocks=tuple(wrapped.most_common()))


def _wrap_blocks(module: nn.Module, largest_block: int) -> Iterator[str]:
    """Wrap the outermost blocks of at most `largest_block` layers, and yield their names."""
    if _is_chain_of_layers(module):
        segments = _segments(list(module.children()))
        module.forward = partial(_run_segments, segments)
        yield from ["run of layers"] * len(segments)
        return
    for child in module.children():
        if _layer_count(child) == 1:
            continue
        if _layer_count(child) > largest_block or _is_list_of_blocks(child):
            yield from _wrap_blocks(child, largest_block)
        elif not _overwrites_input(child):
            child.forward = partial(_run_checkpointed, child.forward)
            yield type(child).__name__


def _layer_count(module: nn.Module) -> int:
    return sum(map(_layer_count, module.children())) or 1


def _is_chain_of_layers(module: nn.Module) -> bool:
    is_plain = type(module).forward is nn.Sequential.forward
    return is_plain and all(_layer_count(child) == 1 for child in module.children())


def _is_list_of_blocks(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return True
    return isinstance(module, nn.Sequential) and not _is_chain_of_layers(module)


def _overwrites_input(module: nn.Module) -> bool:
    """A checkpoint recomputes from its input, which an in-place first layer would have destroyed."""
    first = next(module.children(), None)
    return _overwrites_input(first) if first is not None else bool(getattr(module, "inplace", False))


def _segments(layers: list[nn.Module]) -> list[nn.Sequential]:
    """About sqrt(n) runs of sqrt(n) layers, the split that keeps least."""
    segments = [nn.Sequential()]
    for layer in layers:
        if len(segments[-1]) >= math.sqrt(len(layers)) and list(layer.parameters()):
            segments.append(nn.Sequential())
        segments[-1].append(layer)
    return segments


def _run_segments(segments: list[nn.Sequential], value: Any) -> Any:
    for segment in segments:
        value = segment(value) if _overwrites_input(segment) else _run_checkpointed(segment, value)
    return value


def _run_checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def run(*args: Any) -> Any:
        return forward(*map(_unshared, args), **{name: _unshared(value) for name, value in frozen_kwargs.items()})

    frozen_kwargs = {name: _unshared(value) for name, value in kwargs.items()}
    return checkpoint(run, *map(_unshared, args), use_reentrant=False)


def _unshared(value: Any) -> Any:
    """Models append to lists that they pass on or are given, but a recomputation must see the list as it was."""
    return list(value) if isinstance(value, list) else value
