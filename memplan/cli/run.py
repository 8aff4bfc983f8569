"""`memplan run`"""

import json
from typing import Annotated

import typer
from typer import Argument, Option

from memplan.cli.exit_codes import exit_code
from memplan.cli.flag_order import in_typed_order
from memplan.cli.option_groups import with_options
from memplan.cli.options import GPU_HELP, GPU_MEM_HELP, Json, Limits, ProgramOptions, limit_options, program_options
from memplan.command import Command
from memplan.planning.run import run
from memplan.reports.estimate import render_estimate


@with_options(limits=limit_options, how=program_options)
def command(
    context: typer.Context,
    program: Annotated[list[str] | None, Argument(metavar="-- COMMAND...", help="Such as: -- python train.py")] = None,
    gpu: Annotated[str | None, Option(metavar="CARD", help=GPU_HELP)] = None,
    gpu_mem: Annotated[str | None, Option(metavar="SIZE", help=GPU_MEM_HELP)] = None,
    *,
    gpus: Annotated[int, Option(metavar="N", help="How many GPUs the script sees. The first is judged.")] = 1,
    how: ProgramOptions,
    limits: Limits,
    probe: Annotated[bool, Option("--probe/--no-probe", help="Also run it on the local GPU.")] = False,
    as_json: Json = False,
) -> None:
    """Say whether a training script fits, by running it unmodified on a virtual GPU."""
    if gpu is not None and gpu_mem is not None:
        gpu, gpu_mem = (gpu, None) if in_typed_order(context, "--gpu", "--gpu-mem")[-1] == "--gpu" else (None, gpu_mem)
    script = Command(program or [], gpus=gpus, output="stderr" if as_json else "shown", **vars(how))
    found = run(script, gpu, gpu_mem=gpu_mem, probe=probe, **vars(limits))
    typer.echo(json.dumps(found.to_dict(), indent=2) if as_json else f"\n{render_estimate(found, 1)}")
    raise typer.Exit(exit_code([found.verdict]))
