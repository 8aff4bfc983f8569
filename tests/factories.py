"""Models for the tests. Each is loaded as `tests/factories.py:name`."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

import memplan


def task(model, loss, width=1024):
    return memplan.Task(model, lambda batch_size, device: torch.randn(batch_size, width, device=device), loss)


def mlp():
    return nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 10))


def mlp_task():
    return task(mlp(), lambda model, batch: model(batch).square().mean())


def token_model():
    return nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100))


def raises():
    raise KeyError("no such backbone")


def chatty():
    print("building...")
    return mlp()


def fails_only_on_a_real_gpu():
    def loss(model, batch):
        if isinstance(torch.cuda.current_stream(), torch._C._CudaStreamBase):
            raise RuntimeError("mat1 and mat2 disagree")
        return model(batch).sum()

    return task(mlp(), loss)


def dies():
    os.kill(os.getpid(), signal.SIGKILL)


def hangs():
    Path(os.environ["TMPDIR"], "hanging").touch()
    time.sleep(600)


def selects_too_much():
    """It needs more than any card has if every row passes, and next to nothing if few do."""

    def loss(model, batch):
        scores = model(batch).flatten()
        return (scores[scores > 0.5][:, None] * torch.empty(2**28, device="cuda")).sum()

    return memplan.Task(nn.Linear(8, 1024), lambda batch_size, device: torch.empty(batch_size, 8, device=device), loss)
