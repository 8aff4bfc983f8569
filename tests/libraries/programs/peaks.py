"""Each program here is a list of small jobs on one library. They run on a real GPU or on the virtual one.

python on_LIBRARY.py PEAKS.json [JOB ...]
"""

import gc
import json
import os
import sys
import traceback
from pathlib import Path

import torch
from torch import nn

_peaks = {}


def measured(job):
    if sys.argv[2:] and job.__name__ not in sys.argv[2:]:
        return
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    try:
        job()
        _peaks[job.__name__] = torch.cuda.max_memory_allocated() - before
    except Exception:  # so that one run shows every job that is broken
        _peaks[job.__name__] = traceback.format_exc()
    Path(sys.argv[1]).write_text(json.dumps(_peaks))


def for_each(name, **variants):
    """Measures `job(**options)` for each variant's options."""

    def measure_all(job):
        for variant, options in variants.items():

            def one(options=options):
                job(**options)

            one.__name__ = f"{name}_{variant}"
            measured(one)

    return measure_all


def join_world(size):
    """As its first rank, with peers that do not exist."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(size), MASTER_ADDR="localhost", MASTER_PORT="29500")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)


def blocks(count=3, width=1024):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(count))
    )


def train(model, optimizer, *shape, dtype=None):
    for _ in range(3):
        model(torch.ones(shape, device="cuda", dtype=dtype)).float().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
