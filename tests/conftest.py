import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from memplan.cards.local_gpu import find_local_gpu

ROOT = Path(__file__).parents[1]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    gpu = find_local_gpu()
    if gpu is None or gpu.capacity_bytes < 20 * 2**30:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU with 20 GiB"))


@pytest.fixture(autouse=True)
def _same_on_every_machine(request, monkeypatch, tmp_path_factory):
    """No user catalog, an empty cache, and no GPU unless the test asks for one."""
    empty_catalog = tmp_path_factory.getbasetemp() / "no-cards.toml"
    empty_catalog.touch()
    monkeypatch.setenv("GPU_CATALOG_FILE", str(empty_catalog))
    monkeypatch.setenv("MEMPLAN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("MEMPLAN_NO_CACHE", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.chdir(ROOT)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command line in this process, so that the worker is reused."""
    from memplan.cli import main

    def run(*arguments):
        words = arguments[0].split() + [str(argument) for argument in arguments[1:]]
        monkeypatch.setattr(sys, "argv", ["memplan", *words])
        with pytest.raises(SystemExit) as stopped:
            main()
        return subprocess.CompletedProcess(words, stopped.value.code or 0, *capsys.readouterr())

    return run
