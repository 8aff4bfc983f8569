"""Small profiles for the tests. AlexNet is quick to trace: on CARD, batch 32 fits and 2048 does not."""

import json
from pathlib import Path

from memplan.config.reader import Config
from memplan.files.text_file import TextFile
from memplan.profiles.reader import read_profile

CARD = "--gpu-mem 3GiB --jobs 1"


def entry(name, model="alexnet", batch=32, cgroup="student", cmd="./run.sh", **flags):
    args = {"--arch": model, "--batch-size": batch} | {f"--{flag.replace('_', '-')}": v for flag, v in flags.items()}
    return {"name": name, "cmd": cmd, "args": {k: v for k, v in args.items() if v is not None}, "cgroup": cgroup}


def write_json(path, *entries):
    path.write_text(json.dumps(entries, indent=2) + "\n")
    return path


def read(name, text, config=None):
    data = text if isinstance(text, bytes) else text.encode()
    return read_profile(TextFile(Path(name), data), config or Config()).entries


def summary(entries):
    return [(each.workload and each.workload.name, each.batch_size) for each in entries]
