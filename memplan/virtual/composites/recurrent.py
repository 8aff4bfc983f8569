"""LSTM, GRU and plain recurrent layers as cuDNN runs them: one kernel for all time steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from gpu_catalog import MIB
from memplan.records.trace import Role
from memplan.virtual.gpu import process
from memplan.virtual.state import thread

aten = torch.ops.aten


@dataclass(frozen=True)
class _Cell:
    """Memory in units of one layer's output, from sweeps on an H100. The reserve is exact, the workspace a fit."""

    reserve_units: int
    training_workspace_units: int
    inference_workspace_units: int
    stepwise_units: int
    """What backward needs kept when cuDNN is switched off, and each time step is a cell of its own."""


_LSTM, _GRU, _PLAIN = _Cell(5, 6, 6, 14), _Cell(6, 5, 5, 12), _Cell(1, 14, 6, 2)
_WORKSPACE_BYTES_PER_LAYER = 12 * MIB


class _CudnnLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: _Cell, layers: int, states: int, keeps: bool, input: Tensor, *rest: Tensor) -> Any:
        hidden, weights = rest[:states], rest[states:]
        directions = len(hidden[0]) // layers
        dense = input.contiguous()
        output = dense.new_empty((*input.shape[:-1], directions * hidden[0].shape[-1]))
        final = [torch.empty_like(state) for state in hidden]
        # With projections the cell is wider than the output.
        unit_bytes = output.nbytes * hidden[-1].shape[-1] // hidden[0].shape[-1]
        ctx.workspace_bytes = (
            (cell.training_workspace_units if keeps else cell.inference_workspace_units) * unit_bytes
            + sum(weight.nbytes for weight in weights)
            + layers * directions * _WORKSPACE_BYTES_PER_LAYER
        )
        workspace = _workspace(input, ctx.workspace_bytes)
        reserve_bytes = (cell.reserve_units * layers + layers - 1) * unit_bytes if keeps else 0
        ctx.save_for_backward(output, input.new_empty(reserve_bytes, dtype=torch.uint8), input, *rest)
        ctx.states = states
        del workspace
        return output, *final

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        _, _, input, *rest = ctx.saved_tensors
        dense = input.contiguous(), gradients[0].contiguous()
        of_data = [torch.empty_like(tensor) for tensor in (dense[0], *rest[: ctx.states])]
        _workspace(input, ctx.workspace_bytes)
        of_weights = [torch.empty_like(weight) for weight in rest[ctx.states :]]
        _workspace(input, ctx.workspace_bytes)
        return None, None, None, None, *of_data, *of_weights


def _workspace(like: Tensor, size_bytes: int) -> Tensor:
    workspace = like.new_empty(size_bytes, dtype=torch.uint8)
    process.gpu.recorder.label([workspace], Role.WORKSPACE)
    return workspace


def _run(cell: _Cell, input: Tensor, hidden: Any, weights: list[Tensor], layers: int, train: bool) -> Any:
    if thread.is_compiling:
        raise NotImplementedError("torch.compile leaves recurrent layers to cuDNN")
    process.gpu.uses(cudnn=True)
    if not torch.backends.cudnn.enabled:
        cell, train = _Cell(cell.stepwise_units, 2, 2, 0), torch.is_grad_enabled()
    states = list(hidden) if isinstance(hidden, list | tuple) else [hidden]
    operands = [input, *states, *weights]
    if torch.is_autocast_enabled("cuda"):
        operands = [tensor.to(torch.get_autocast_dtype("cuda")) for tensor in operands]
    return _CudnnLayers.apply(cell, layers, len(states), train, *operands)


def _padded(cell: _Cell, input: Tensor, hidden: Any, weights: list[Tensor], *options: Any) -> Any:
    _, layers, _, train, _, batch_first = options
    output, *final = _run(cell, input.transpose(0, 1) if batch_first else input, hidden, weights, layers, train)
    return output.transpose(0, 1) if batch_first else output, *final


def _packed(cell: _Cell, data: Tensor, batch_sizes: Tensor, hidden: Any, weights: list[Tensor], *options: Any) -> Any:
    _, layers, _, train, _ = options
    return _run(cell, data, hidden, weights, layers, train)


LAYERS: dict[OpOverload, Callable[..., Any]] = {
    overload: partial(run, cell)
    for packet, cell in {aten.lstm: _LSTM, aten.gru: _GRU, aten.rnn_tanh: _PLAIN, aten.rnn_relu: _PLAIN}.items()
    for overload, run in ((packet.input, _padded), (packet.data, _packed))
}
