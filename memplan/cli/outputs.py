"""One result in several formats: one on stdout, and any number in files."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import typer

from memplan.errors import BadInputError
from memplan.files.writing import write_atomically

Result = TypeVar("Result")


class Rendering(NamedTuple, Generic[Result]):
    render: Callable[[Result], str]
    suffix: str = ""


class Outputs(Generic[Result]):
    """Made before the work starts, so that a mistake in the flags costs none of it."""

    def __init__(
        self, renderings: Mapping[str, Rendering[Result]], name: str, files: Iterable[Path], inputs: Iterable[Path] = ()
    ) -> None:
        by_suffix = {rendering.suffix: rendering for rendering in renderings.values() if rendering.suffix}
        shown = renderings.get(name.lower()) or by_suffix.get(f".{name.lower()}")
        if shown is None:
            raise BadInputError(f"Unknown format {name!r}. Choose from {', '.join(renderings)}.")
        self._shown, self._files, kept = shown, {}, {path.resolve() for path in inputs}
        for path in files:
            if path.suffix.lower() not in by_suffix:
                raise BadInputError(f"--report {path} must end in one of {', '.join(by_suffix)}.")
            if path.resolve() in kept:
                raise BadInputError(f"--report {path} would replace a profile. Give it another name.")
            if not path.parent.is_dir():
                raise BadInputError(f"--report {path}: there is no folder {path.parent}.")
            self._files[path] = by_suffix[path.suffix.lower()]

    def emit(self, result: Result) -> None:
        typer.echo(self._shown.render(result))
        for path, rendering in self._files.items():
            write_atomically(path, f"{rendering.render(result)}\n".encode())
