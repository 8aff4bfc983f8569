"""Lets commands share a group of flags without each listing them."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

Handler = Callable[..., Any]


def with_options(**groups: Handler) -> Callable[[Handler], Handler]:
    """Replace each named parameter of a command by the parameters of a function, and pass it that function's result.

    Those that a `partial` has bound are left out. Of two parameters with one name, the later is the flag.
    """

    def decorate(command: Handler) -> Handler:
        members = {name: _unbound_parameters(group) for name, group in groups.items()}
        own = inspect.signature(command).parameters
        merged = {p.name: p for name in own for p in members.get(name, [own[name]])}

        @wraps(command)
        def run(**values: Any) -> Any:
            values |= {name: group(**{p.name: values[p.name] for p in members[name]}) for name, group in groups.items()}
            return command(**{name: values[name] for name in own})

        parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in merged.values()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _unbound_parameters(group: Handler) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(group).parameters.values() if p.name not in getattr(group, "keywords", ())]
