"""The flags of commands that judge one batch size on one card."""

from dataclasses import dataclass
from typing import Annotated

import typer
from typer import Option

from memplan.cli.flag_order import in_typed_order
from memplan.cli.options import GPU_HELP, GPU_MEM_HELP

BatchSize = Annotated[int, Option("--batch-size", "-b", metavar="N", help="Samples in one batch.")]


@dataclass(frozen=True)
class OneCard:
    gpu: str | None
    gpu_mem: str | None


def one_card_options(
    context: typer.Context,
    gpu: Annotated[str | None, Option(metavar="CARD", help=GPU_HELP)] = None,
    gpu_mem: Annotated[str | None, Option(metavar="SIZE", help=GPU_MEM_HELP)] = None,
) -> OneCard:
    last_flag = in_typed_order(context, "--gpu", "--gpu-mem")[-1:]
    return OneCard(gpu, None) if last_flag == ["--gpu"] else OneCard(None, gpu_mem)
