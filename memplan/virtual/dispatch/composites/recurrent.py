"""LSTM, GRU and plain recurrent layers as cuDNN runs them: one kernel for all time steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from memplan.findings import Obstacle
from memplan.kernels import RecurrentWorkspace
from memplan.records.trace import Role
from memplan.records.work import Call, KernelClass
from memplan.virtual.gpu import process
from memplan.virtual.state import give_up, thread

aten = torch.ops.aten


@dataclass(frozen=True)
class _Cell:
    """What backward needs kept, in units of one layer's output."""

    name: str
    reserve_units: int
    stepwise_units: int
    """When cuDNN is switched off, and each time step is a cell of its own."""


_LSTM = _Cell("lstm", 5, 14)
_GRU = _Cell("gru", 6, 12)
_PLAIN = _Cell("plain", 1, 2)
# A random generator for each thread that an H100 can hold.
_DROPOUT_STATE_BYTES = 48 * 132 * 1024


class _CudnnLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: _Cell, layers: int, states: int, keeps: bool, input: Tensor, *rest: Tensor) -> Any:
        process.gpu.log_work((Call(KernelClass.UNKNOWN, cell.name),))
        hidden = rest[:states]
        weights = rest[states:]
        directions = len(hidden[0]) // layers
        dense = input.contiguous()
        output = dense.new_empty((*input.shape[:-1], directions * hidden[0].shape[-1]))
        final = [torch.empty_like(state) for state in hidden]
        # With projections the cell is wider than the output.
        unit_bytes = output.nbytes * hidden[-1].shape[-1] // hidden[0].shape[-1]
        weight_bytes = sum(weight.nbytes for weight in weights)
        is_fused = torch.backends.cudnn.enabled
        autocasts = torch.is_autocast_enabled("cuda")  # which gives cuDNN fp16, even where bf16 is asked for
        ctx.states = states
        ctx.is_fused = is_fused
        ctx.workspace = 2 * unit_bytes + weight_bytes
        if is_fused:
            ctx.workspace = RecurrentWorkspace(
                cell=cell.name,
                dtype="float16" if autocasts else str(input.dtype).removeprefix("torch."),
                trains=keeps,
                layers=layers,
                directions=directions,
                tokens=input.shape[:-1].numel(),
                batch=hidden[0].shape[1],
                width=input.shape[-1],
                hidden=hidden[-1].shape[-1],
                weight_bytes=weight_bytes,
                is_packed=input.dim() == 2,
                has_projections=hidden[-1].shape != hidden[0].shape,
            )
        # Weights in bf16 are not kept in one piece, so each call joins them.
        joins_weights = is_fused and input.dtype is torch.bfloat16 and not autocasts
        joined = input.new_empty(weight_bytes if joins_weights else 0, dtype=torch.uint8)
        with _held(ctx.workspace):
            units = cell.reserve_units if is_fused else cell.stepwise_units
            reserve_bytes = (units * layers + layers - 1) * unit_bytes if keeps else 0
            reserve = input.new_empty(reserve_bytes, dtype=torch.uint8)
        ctx.save_for_backward(output, reserve, joined, input, *rest)
        return output, *final

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        # Only without cuDNN can a real second pass go through these gradients, and the ones below have no graph.
        if torch.is_grad_enabled() and not ctx.is_fused:
            give_up(Obstacle.SECOND_DERIVATIVE())
        _, _, _, input, *rest = ctx.saved_tensors
        dense = input.contiguous(), gradients[0].contiguous()
        of_data = [torch.empty_like(tensor) for tensor in (dense[0], *rest[: ctx.states])]
        with _held(ctx.workspace):
            of_weights = [torch.empty_like(weight) for weight in rest[ctx.states :]]
        return None, None, None, None, *of_data, *of_weights


@contextmanager
def _held(workspace: RecurrentWorkspace | int) -> Iterator[None]:
    number = process.gpu.recorder.allocate(workspace, Role.WORKSPACE, "aten._cudnn_rnn")
    yield
    process.gpu.recorder.free(number)


def _run(
    cell: _Cell, input: Tensor, hidden: Any, weights: list[Tensor], layers: int, dropout: float, train: bool
) -> Any:
    if thread.is_compiling:
        raise NotImplementedError("torch.compile leaves recurrent layers to cuDNN")
    process.gpu.uses(cudnn=True)
    if not torch.backends.cudnn.enabled:
        train = torch.is_grad_enabled()
    elif dropout and train:
        process.gpu.keep_once("aten._cudnn_init_dropout_state", _DROPOUT_STATE_BYTES)
    states = list(hidden) if isinstance(hidden, list | tuple) else [hidden]
    operands = [input, *states, *weights]
    if torch.is_autocast_enabled("cuda"):
        operands = [tensor.to(torch.get_autocast_dtype("cuda")) for tensor in operands]
    return _CudnnLayers.apply(cell, layers, len(states), train, *operands)


def _padded(cell: _Cell, input: Tensor, hidden: Any, weights: list[Tensor], *options: Any) -> Any:
    _, layers, dropout, train, _, batch_first = options
    output, *final = _run(
        cell, input.transpose(0, 1) if batch_first else input, hidden, weights, layers, dropout, train
    )
    return output.transpose(0, 1) if batch_first else output, *final


def _packed(cell: _Cell, data: Tensor, batch_sizes: Tensor, hidden: Any, weights: list[Tensor], *options: Any) -> Any:
    _, layers, dropout, train, _ = options
    return _run(cell, data, hidden, weights, layers, dropout, train)


LAYERS: dict[OpOverload, Callable[..., Any]] = {
    overload: partial(run, cell)
    for packet, cell in {aten.lstm: _LSTM, aten.gru: _GRU, aten.rnn_tanh: _PLAIN, aten.rnn_relu: _PLAIN}.items()
    for overload, run in ((packet.input, _padded), (packet.data, _packed))
}
