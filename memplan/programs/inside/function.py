"""The program that calls a user's function: `python -m ... PICKLE SEARCH_PATH...`."""

import pickle
import sys
from pathlib import Path

import torch

from memplan.programs.inside.start import sessions
from memplan.records.pace import STEADY_STEPS

if __name__ == "__main__":
    file, *search_path = sys.argv[1:]
    sys.path[:0] = search_path
    sys.argv[1:] = []
    function, arguments = pickle.loads(Path(file).read_bytes())
    sessions[0].stands_for_a_long_run = True
    step = function(*arguments)
    if callable(step) and not isinstance(step, torch.nn.Module):
        for _ in range(STEADY_STEPS):
            step()
