"""The order in which flags were typed. It settles `--fp16 --precision bf16`, which are two flags for one thing."""

from itertools import takewhile
from typing import Any

import typer
from typer.core import TyperCommand

_KEY, _PROGRAM_KEY = "memplan.flags", "memplan.program"


class OrderedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_KEY] = [arg.partition("=")[0] for arg in takewhile("--".__ne__, args) if arg.startswith("-")]
        return super().parse_args(ctx, args)


class ModelOrProgramCommand(OrderedCommand):
    """A command line after `--` takes the place of the model."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        program = args[args.index("--") + 1 :] if "--" in args else []
        if len(program) > 1:
            ctx.meta[_PROGRAM_KEY], args = program, args[: args.index("--") + 2]
        return super().parse_args(ctx, args)


def typed_program(context: typer.Context) -> list[str]:
    return context.meta.get(_PROGRAM_KEY, [])


def in_typed_order(context: typer.Context, *flags: str) -> list[str]:
    return [flag for flag in context.meta[_KEY] if flag in flags]
