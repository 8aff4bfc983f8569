"""Lets commands share a group of flags without each listing them."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

Handler = Callable[..., None]


def with_options(**groups: Callable[..., Any]) -> Callable[[Handler], Handler]:
    """Replace each named parameter of a command by the parameters of a function, and pass it that function's result."""

    def decorate(command: Handler) -> Handler:
        members = {name: inspect.signature(group).parameters for name, group in groups.items()}
        own = inspect.signature(command).parameters
        merged = {p.name: p for name in own for p in (members[name].values() if name in groups else [own[name]])}

        @wraps(command)
        def run(**values: Any) -> None:
            built = {name: group(**{key: values[key] for key in members[name]}) for name, group in groups.items()}
            command(**{name: built[name] if name in groups else values[name] for name in own})

        parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in merged.values()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
