"""The entries of one model, each under a key made of everything that it depends on."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from memplan.cache import codec, folder
from memplan.cache.factory_sources import FactorySources, NotSelfContainedError
from memplan.cache.installation import Installation, recent_installation
from memplan.child import Child, ChildDiedError
from memplan.records.workload import Workload

Value = TypeVar("Value")
_LARGEST_CONFIG_BYTES = 2**20
_HUB_WAIT_S = 15


class _Identity(NamedTuple):
    definition: str
    """Of the config or the factory."""
    installation: Installation


class Entries:
    """For a program, a callable, or a factory that may read anything, nothing is ever found or kept."""

    def __init__(self, workload: Workload) -> None:
        self._model = workload.model.strip() if isinstance(workload.model, str) else None
        self._libraries = {"torch", "peft"} if workload.lora_rank else {"torch"}
        self._is_trusted = True

    @property
    def user_code(self) -> str | None:
        """Equal for two workloads that run the same code of the user's, and empty if they run none.

        None if that is not known.
        """
        if self._model and not self._is_factory:
            return ""
        return self._identity.definition if self._identity else None

    def distrust(self) -> None:
        """Keep nothing more: a trace depended on something that is not in the keys."""
        self._is_trusted = False

    def find_trace(self, *key: object) -> Any:
        return _find(self._key(key, of_trace=True))

    def keep_trace(self, trace: object, *key: object) -> None:
        self._keep(self._key(key, of_trace=True), trace)

    def remembered(self, work_out: Callable[[], Value], *question: object) -> Value:
        key = self._key(question, of_trace=False)
        if (answer := _find(key)) is None:
            self._keep(key, answer := work_out())
        return answer

    def _key(self, parts: tuple[object, ...], *, of_trace: bool) -> str | None:
        if self._identity is None:
            return None
        definition, code = self._identity
        return folder.digest(definition, code.for_traces if of_trace else code.for_answers, parts)

    def _keep(self, key: str | None, value: object) -> None:
        if key is None or not self._is_trusted:
            return
        if self._identify() != self._identity:  # a file was edited meanwhile
            self.distrust()
            return
        with suppress(TypeError):  # such as a card of the caller's own class
            folder.save(key, codec.encode(value))

    @cached_property
    def _identity(self) -> _Identity | None:
        return None if folder.is_switched_off() else self._identify()

    @property
    def _is_factory(self) -> bool:
        name = self._model or ""
        return not name.startswith(("timm:", "hf:")) and (":" in name or name.endswith(".py"))

    def _identify(self) -> _Identity | None:
        try:
            definition, libraries = self._definition()
            return _Identity(folder.digest(definition), recent_installation(self._libraries | libraries))
        except (NotSelfContainedError, OSError, ImportError, SyntaxError, ValueError, IndexError, RuntimeError):
            return None  # if the model is at fault, the worker says so

    def _definition(self) -> tuple[object, set[str]]:
        """What defines the model besides its name, and the libraries that build it."""
        if self._model is None:
            raise NotSelfContainedError
        if self._is_factory:
            sources = FactorySources(self._model)
            return (Path.cwd(), sources.contents), sources.libraries
        if not self._model.startswith("hf:"):
            return None, {"torchvision", "timm"} if self._model.startswith("timm:") else {"torchvision"}
        if not self._config.is_file() or self._config.stat().st_size > _LARGEST_CONFIG_BYTES:
            raise NotSelfContainedError
        return self._config.read_bytes(), {"transformers"}

    @cached_property
    def _config(self) -> Path:
        """The Hub is asked each time, since a model's config can change under its name."""
        source = (self._model or "").removeprefix("hf:")
        if (path := Path(source).expanduser()).exists():
            return path / "config.json" if path.is_dir() else path
        try:
            with Child({}) as child:  # which keeps the client's imports and messages out of this process
                return Path(child.call("huggingface_hub:hf_hub_download", source, "config.json", timeout_s=_HUB_WAIT_S))
        except ChildDiedError:
            raise NotSelfContainedError from None


def _find(key: str | None) -> Any:
    with suppress(ValueError):  # a damaged entry is as good as none
        if key and (content := folder.load(key)):
            return codec.decode(content)
    return None
