"""`memplan estimate`"""

import json
from typing import Annotated

import typer
from typer import Option

from memplan.cli.exit_codes import exit_code
from memplan.cli.flag_order import in_typed_order
from memplan.cli.option_groups import with_options
from memplan.cli.options import GPU_HELP, GPU_MEM_HELP, Json, Limits, ProbeTimeout, limit_options, workload_options
from memplan.cli.progress import progress
from memplan.planning.estimate import estimate
from memplan.probe.runner import DEFAULT_TIMEOUT_S
from memplan.reports.estimate import render_estimate
from memplan.workload import Workload


@with_options(workload=workload_options, limits=limit_options)
def command(
    context: typer.Context,
    batch_size: Annotated[int, Option("--batch-size", "-b", metavar="N", help="Samples in one batch.")],
    gpu: Annotated[str | None, Option(metavar="CARD", help=GPU_HELP)] = None,
    gpu_mem: Annotated[str | None, Option(metavar="SIZE", help=GPU_MEM_HELP)] = None,
    *,
    workload: Workload,
    limits: Limits,
    layers: Annotated[bool, Option("--layers", help="Also give parameters and activations by module.")] = False,
    depth: Annotated[int, Option(min=1, metavar="N", help="How deep --layers goes in the report.")] = 2,
    probe: Annotated[bool, Option("--probe/--no-probe", help="Also run the batch on the local GPU.")] = False,
    probe_timeout: ProbeTimeout = DEFAULT_TIMEOUT_S,
    as_json: Json = False,
) -> None:
    """Say whether one batch size fits, and where the memory goes."""
    if gpu is not None and gpu_mem is not None:
        gpu, gpu_mem = (gpu, None) if in_typed_order(context, "--gpu", "--gpu-mem")[-1] == "--gpu" else (None, gpu_mem)
    with progress(f"Tracing {workload.name}") as on_progress:
        found = estimate(
            workload,
            batch_size,
            gpu,
            gpu_mem=gpu_mem,
            layers=layers,
            probe=probe,
            probe_timeout=probe_timeout,
            on_progress=on_progress,
            **vars(limits),
        )
    typer.echo(json.dumps(found.to_dict(), indent=2) if as_json else render_estimate(found, depth))
    raise typer.Exit(exit_code([found.verdict]))
