"""A patch whose target is missing must never pass in silence."""

import importlib
import re
import sys
from pathlib import Path

import pytest

import memplan
from memplan import patching
from memplan.child import pool


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "some_library" / "inner").mkdir(parents=True)
    for name in ("__init__.py", "inner/__init__.py"):
        (tmp_path / "some_library" / name).touch()
    (tmp_path / "some_library" / "inner" / "saving.py").write_text("class Saver:\n def save(self): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    for name, empty in {"_waiting": {}, "_required": set(), "_missing": []}.items():
        monkeypatch.setattr(patching, name, empty)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield lambda: importlib.import_module("some_library.inner.saving")
    for name in [name for name in sys.modules if name.startswith("some_library")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("owner", "name", "missing"),
    [
        ("some_library.inner.saving:Saver", "save", []),
        ("some_library.inner.saving:Saver", "store", ["Saver.store"]),
        ("some_library.inner.saving:Storer", "save", ["some_library.inner.saving.Storer"]),
        ("some_library.inner.storing:Saver", "save", ["some_library.inner.storing"]),
        ("some_library.outer.saving:Saver", "save", ["some_library.outer.saving"]),
    ],
)
def test_a_target_counts_as_missing_once_its_library_is_imported(library, owner, name, missing):
    patching.patch(owner, name, lambda original, saver: original(saver) + 1)
    assert patching.missing_targets() == []
    assert library().Saver().save() == (1 if missing else 2)
    assert patching.missing_targets() == missing


def test_a_missing_target_leaves_no_verdict():
    def with_a_patch_that_misses():
        import torch

        patching.patch("torch.nn:Linear", "renamed_since", print)
        return torch.nn.Linear(8, 8)

    found = memplan.estimate(memplan.Workload(with_a_patch_that_misses, input_shape=(8,)), 2, "t4")
    pool.close_idle()
    assert found.verdict == "unknown" and "Linear.renamed_since" in found.reason


def test_a_replacement_is_never_added_in_silence(library):
    saver = library().Saver
    patching.replace(saver, save=print, store=print)
    patching.replace_if_there(saver, keep=print)
    assert saver.save is print and not hasattr(saver, "store") and not hasattr(saver, "keep")
    assert patching.missing_targets() == ["Saver.store"]


def test_the_shims_change_torch_only_through_patching():
    by_hand = re.compile(
        r"^\s*(torch|nn|Tensor)\.[\w.]+ = |vars\((torch|module)\b.*\.update|setattr\((torch|Tensor)", re.M
    )
    shims = list((Path(memplan.__file__).parent / "virtual" / "shims").glob("*.py"))
    assert shims and [file.name for file in shims if by_hand.search(file.read_text())] == []
