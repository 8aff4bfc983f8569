"""What the Trainer allocates to save a sharded model: it gathers the weights, and the optimizer's state.

Its own code does the gathering, and nothing is written.
"""

import inspect
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch

from memplan.child.scratch import temporary_folder


def gather_as_to_save(trainer: Any, *, is_checkpoint: bool) -> None:
    from transformers import Trainer

    if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        return
    with ExitStack() as stack:
        folder = stack.enter_context(temporary_folder("save"))
        stack.enter_context(patch.object(trainer, "_save"))
        stack.enter_context(patch("torch.save"))
        stack.enter_context(patch("torch.distributed.checkpoint.save"))
        if trainer.is_deepspeed_enabled:  # each rank writes its own partitions as they are
            stack.enter_context(patch("deepspeed.runtime.engine.DeepSpeedEngine.save_checkpoint"))
        save_model = inspect.unwrap(Trainer.save_model)  # which memplan otherwise skips
        save_model(trainer, folder, _internal_call=True)
        if trainer.is_fsdp_enabled and is_checkpoint and not trainer.args.save_only_model:
            _speak_for_other_ranks(trainer.optimizer)
            trainer._save_optimizer_and_scheduler(folder)


def _speak_for_other_ranks(optimizer: torch.optim.Optimizer) -> None:
    """Give an empty state to each weight of which this rank holds no part.

    FSDP 1 asks every rank which weights have a state, and only this one answers. It then gathers whole units.
    """
    known: dict[str, Any] = next(filter(None, optimizer.state.values()), {})
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.requires_grad and not weight.numel() and not optimizer.state.get(weight):
                optimizer.state[weight] = {name: _emptied(value) for name, value in known.items()}


def _emptied(value: Any) -> Any:
    return value.new_empty(0) if isinstance(value, torch.Tensor) and value.ndim else value
