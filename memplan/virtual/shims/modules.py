"""Modules and optimizers: which tensors are whose, and the wrappers that need real GPUs."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from memplan.findings import Note
from memplan.patching import patch, replace, wrap, wrap_static
from memplan.records.trace import Role
from memplan.virtual.gpu import process
from memplan.virtual.state import found, map_leaves, tensors_in


def install() -> None:
    wrap(nn.Module, "_apply", _label_weights)
    wrap_static(nn.Parameter, "__new__", _label_weights)
    register_module_buffer_registration_hook(lambda module, name, buffer: _label(tensors_in([buffer])))
    wrap(nn.DataParallel, "forward", _as_the_first_replica)
    wrap(nn.DataParallel, "__init__", _without_comparing_gpus)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    patch("torch.nn.parameter:UninitializedTensorMixin", "materialize", _label_lazy_weight)
    # The fused kernels of SyncBatchNorm keep what those of plain batch norm do.
    replace(nn.SyncBatchNorm, forward=nn.modules.batchnorm._BatchNorm.forward)
    if torch.version.cuda is None:
        replace(torch.version, cuda="13.0")
    replace(torch.backends.cuda, is_built=lambda: True)
    replace(torch.backends.cudnn.m, is_available=lambda: True, version=lambda: 91900)  # type: ignore[attr-defined]


def _label_weights(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    made = original(*args, **kwargs)
    is_module = isinstance(made, nn.Module)
    weights = [*made.parameters(recurse=False), *made.buffers(recurse=False)] if is_module else [made]
    _label(weights)
    return made


def _label_lazy_weight(materialize: Callable[..., None], weight: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    materialize(weight, *args, **kwargs)
    _label([weight])


def _label(weights: list[torch.Tensor]) -> None:
    process.gpu.recorder.label(weights, Role.PARAMETERS)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    process.gpu.recorder.after_step(optimizer)
    process.gpu.work.end_step(id(optimizer))


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """A closure runs the forward and backward passes within the step."""
    recorder = process.gpu.recorder
    recorder.role = Role.WORKSPACE

    def as_before_the_step(closure: Any) -> Any:
        def run() -> Any:
            recorder.role = Role.ACTIVATIONS
            loss = closure()
            recorder.role = Role.WORKSPACE
            return loss

        return run if callable(closure) else closure

    return (args[0], *map(as_before_the_step, args[1:])), {name: as_before_the_step(v) for name, v in kwargs.items()}


def _without_comparing_gpus(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    vars(sys.modules[nn.DataParallel.__module__])["_check_balance"] = lambda device_ids: None
    original(*args, **kwargs)


class _GradientsArrive(torch.autograd.Function):
    """Once every replica's backward is done, their gradients are summed on the first GPU into a second copy."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(parameter.view_as(parameter) for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        sums = tuple(gradient.clone() for gradient in gradients)
        torch.empty_like(max(gradients, key=torch.numel))  # another replica's, on its way in
        return sums


def _as_the_first_replica(original: Callable[..., Any], parallel: Any, *args: Any, **kwargs: Any) -> Any:
    """It is the fullest: it has the whole input, its share of the work, and the gathered output."""
    replicas = len(parallel.device_ids)
    if replicas > 1:
        found(Note.DATA_PARALLEL(replicas=replicas))
    args, kwargs = map_leaves(torch.Tensor, lambda t: (t.chunk(replicas)[0] if t.dim() else t).cuda(), (args, kwargs))
    if replicas == 1:
        return parallel.module(*args, **kwargs)
    trained = {name: weight for name, weight in parallel.module.named_parameters() if weight.requires_grad}
    shared = dict(zip(trained, _GradientsArrive.apply(*trained.values()), strict=True)) if trained else {}
    output = torch.func.functional_call(parallel.module, shared, args, kwargs)
    return tree_map_only(torch.Tensor, lambda part: torch.cat([torch.atleast_1d(part)] * replicas), output)
