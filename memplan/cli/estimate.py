"""`memplan estimate`"""

import json
from typing import Annotated

import typer
from typer import Option

from memplan.cli.exit_codes import exit_code
from memplan.cli.one_card import BatchSize, OneCard, one_card_options
from memplan.cli.option_groups import with_options
from memplan.cli.options import Json, Limits, ProbeTimeout, limit_options, workload_options
from memplan.cli.progress import progress
from memplan.planning.estimate import estimate
from memplan.probe.runner import DEFAULT_TIMEOUT_S
from memplan.reports.commands import advise_command, next_step
from memplan.reports.estimate import render_estimate
from memplan.results import Verdict
from memplan.workload import Workload


@with_options(card=one_card_options, workload=workload_options, limits=limit_options)
def command(
    batch_size: BatchSize,
    *,
    card: OneCard,
    workload: Workload,
    limits: Limits,
    layers: Annotated[bool, Option("--layers", help="Also give parameters and activations by module.")] = False,
    depth: Annotated[int, Option(min=1, metavar="N", help="How deep --layers goes in the report.")] = 2,
    probe: Annotated[bool, Option("--probe/--no-probe", help="Also run the batch on the local GPU.")] = False,
    probe_timeout: ProbeTimeout = DEFAULT_TIMEOUT_S,
    as_json: Json = False,
) -> None:
    """Say whether one batch size fits, and where the memory goes."""
    with progress(f"Tracing {workload.name}") as on_progress:
        found = estimate(
            workload,
            batch_size,
            layers=layers,
            probe=probe,
            probe_timeout=probe_timeout,
            on_progress=on_progress,
            **vars(card),
            **vars(limits),
        )
    typer.echo(json.dumps(found.to_dict(), indent=2) if as_json else render_estimate(found, depth))
    if found.verdict in (Verdict.OOM, Verdict.TIGHT):
        typer.echo(f"\n{next_step(advise_command(workload, batch_size, **vars(card), **vars(limits)))}", err=as_json)
    raise typer.Exit(exit_code([found.verdict]))
