"""What a workload's `model` refers to."""

from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple


class ModelKind(Enum):
    TORCHVISION = auto()
    TIMM = auto()
    HUGGING_FACE = auto()
    FILE = auto()
    MODULE = auto()
    OBJECT = auto()
    """A callable or a command, given from Python."""


_PREFIXES = {"timm": ModelKind.TIMM, "hf": ModelKind.HUGGING_FACE}
_LIBRARIES = {
    ModelKind.TORCHVISION: ("torchvision",),
    ModelKind.TIMM: ("torchvision", "timm"),
    ModelKind.HUGGING_FACE: ("transformers",),
}


class ModelReference(NamedTuple):
    kind: ModelKind
    name: str = ""
    """Within its library, or the path or module that has the factory."""
    factory: str = ""

    @property
    def libraries(self) -> tuple[str, ...]:
        """Those that build it. None do if it is the user's own code."""
        return _LIBRARIES.get(self.kind, ())

    @property
    def local_config(self) -> Path | None:
        """Of a Hugging Face model that is named by its folder or its file."""
        path = Path(self.name).expanduser()
        return path / "config.json" if path.is_dir() else path if path.exists() else None


def parse_model(model: object) -> ModelReference:
    if not isinstance(model, str):
        return ModelReference(ModelKind.OBJECT)
    prefix, colon, rest = (text := model.strip()).partition(":")
    if colon and prefix in _PREFIXES:
        return ModelReference(_PREFIXES[prefix], rest)
    if not colon:
        return ModelReference(ModelKind.FILE if text.endswith(".py") else ModelKind.TORCHVISION, text)
    place, _, factory = text.rpartition(":")
    return ModelReference(ModelKind.FILE if place.endswith(".py") else ModelKind.MODULE, place, factory)
