"""`memplan advise`"""

import json
from functools import partial
from typing import Annotated

import typer
from typer import Option

from memplan.advice.advise import DEFAULT_TOP, advise_on
from memplan.advice.simulator import hardware_for
from memplan.cli.exit_codes import exit_code
from memplan.cli.one_card import BatchSize, OneCard, one_card_options
from memplan.cli.option_groups import with_options
from memplan.cli.options import Json, Limits, limit_options, workload_options
from memplan.cli.progress import progress
from memplan.records.workload import Workload
from memplan.reports.advice import render_advice
from memplan.reports.remedies import worded_advice


@with_options(card=one_card_options, workload=workload_options, limits=limit_options)
def command(
    batch_size: BatchSize,
    *,
    card: OneCard,
    workload: Workload,
    limits: Limits,
    top: Annotated[int, Option(metavar="N", help="The most fixes to show, besides a larger card.")] = DEFAULT_TOP,
    as_json: Json = False,
) -> None:
    """Find fixes that are proven to fit. The exit code is that of the job without them."""
    with progress(f"Tracing {workload.name}") as on_activity:
        find_hardware = partial(hardware_for, **vars(card), **vars(limits))
        advice = worded_advice(advise_on(workload, batch_size, find_hardware, top, on_activity))
    typer.echo(json.dumps(advice.to_dict(), indent=2) if as_json else render_advice(advice))
    raise typer.Exit(exit_code([advice.estimate.verdict]))
