"""Small training scripts, and a way to run them."""

import json
import sys
import textwrap

HEAD = """\
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
model = nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 10)).cuda()
optimizer = torch.optim.Adam(model.parameters())
def step(x):
    loss = model(x.cuda()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss
def loader(batch_size, batches):
    return DataLoader(TensorDataset(torch.ones(1, 1024).expand(batch_size * batches, -1)), batch_size)
"""


def write(folder, body, head=HEAD, name="train.py"):
    (folder / name).write_text(head + textwrap.dedent(body))
    return folder / name


def run(cli, script, flags="--gpu t4", *arguments):
    """The exit code, the JSON, and all that went to stderr."""
    done = cli(f"run --json {flags} --", sys.executable, script, *arguments)
    return done.returncode, json.loads(done.stdout or "null"), done.stderr


def said(found):
    return " ".join([found["reason"], *found["assumptions"]])
