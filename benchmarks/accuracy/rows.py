"""Reads the measurements in `measurements/`. Each file is a set, and each line one run or one search."""

import json
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from memplan import Command, Workload

ROOT = Path(__file__).parents[2]
FOLDER = Path(__file__).with_name("measurements")
RIVALS_FILE = FOLDER / "rivals.json"
_DEFAULTS = {field.name: field.default for field in fields(Workload)}


@dataclass(frozen=True)
class Row:
    """A run has `batch_size` and its peaks. A search has `cap_bytes`, `batch_fits` and `batch_fails`."""

    set: str
    figures: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self.figures[key]

    @property
    def is_search(self) -> bool:
        return "batch_fails" in self.figures

    @property
    def is_plain(self) -> bool:
        """One eager process of a classifier or a language model, which is what the other tools are made for."""
        return self.set.startswith(("peaks", "limits")) and not {"strategy", "compile", "cuda_graph"} & {
            *self._settings()
        }

    @property
    def is_language_model(self) -> bool:
        return self.figures.get("model", "").startswith("hf:")

    @property
    def gpu(self) -> str:
        return self.figures.get("gpu", "h100-80gb")

    @property
    def workload(self) -> Workload:
        if "command" in self.figures:
            return Workload(Command([sys.executable, *self["command"]], directory=str(ROOT)))
        return Workload(_located(self["model"]), **self._settings())

    @property
    def name(self) -> str:
        if "command" in self.figures:
            return " ".join(self["command"]).removeprefix("benchmarks/accuracy/")
        words = [Path(self["model"]).name]
        for key, value in self._settings().items():
            text = "x".join(map(str, value)) if key == "input_shape" else value
            words.append(key if value is True else f"{key}={value}" if isinstance(value, int) else text)
        size = (
            f"cap {self['cap_bytes'] / 2**30:g} GiB" if "cap_bytes" in self.figures else f"batch {self['batch_size']}"
        )
        return f"{' '.join(words)}, {size}"

    def _settings(self) -> dict[str, Any]:
        given = {key: self.figures.get(key, default) for key, default in _DEFAULTS.items() if key != "model"}
        return {key: value for key, value in given.items() if value != _DEFAULTS[key]}


def load_rows() -> list[Row]:
    return [row for file in sorted(FOLDER.glob("*.jsonl")) for row in read_set(file)]


def read_set(file: Path) -> list[Row]:
    return [Row(file.stem, json.loads(line)) for line in file.read_text().splitlines() if line]


def _located(model: str) -> str:
    """A config is one of `measurements/configs`, or else a path in the repository."""
    if not model.startswith("hf:"):
        return model
    config = FOLDER / "configs" / f"{Path(model).name}.json"
    return f"hf:{config if config.exists() else ROOT / model.removeprefix('hf:')}"
