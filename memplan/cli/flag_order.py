"""The order in which flags were typed. It settles `--fp16 --precision bf16`, which are two flags for one thing."""

from itertools import takewhile
from typing import Any

import typer
from typer.core import TyperCommand

_KEY = "memplan.flags"


class OrderedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_KEY] = [arg.partition("=")[0] for arg in takewhile("--".__ne__, args) if arg.startswith("-")]
        return super().parse_args(ctx, args)


def in_typed_order(context: typer.Context, *flags: str) -> list[str]:
    return [flag for flag in context.meta[_KEY] if flag in flags]
