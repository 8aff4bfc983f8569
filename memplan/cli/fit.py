"""`memplan fit`"""

from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from memplan.cards.targets import CardChoice
from memplan.cli.flag_order import cards_as_typed, typed_program
from memplan.cli.option_groups import with_options
from memplan.cli.options import (
    CardNames,
    CardSizes,
    Json,
    ProbeTimeout,
    ProgramOptions,
    limit_options,
    program_options,
    workload_options,
)
from memplan.cli.outputs import exit_code, show, show_next_step
from memplan.cli.pictures import Pictures, picture_options
from memplan.cli.progress import progress
from memplan.errors import BadInputError
from memplan.measuring.prober import DEFAULT_TIMEOUT_S, Prober
from memplan.profiles.shell.servers import find_server
from memplan.questions.default_length import with_default_length, with_length_that_fits
from memplan.questions.fit import axis_to_fit, fit_on
from memplan.records.sizes import size_named
from memplan.records.workload import Workload
from memplan.reports.as_json.fit import fits_to_dict
from memplan.reports.text.commands import next_step
from memplan.reports.text.fit import render_fits, render_world, worst_fit
from memplan.reports.wording import worded
from memplan.tracing.traces import Traces


@with_options(workload=workload_options, limits=limit_options, how=program_options, pictures=picture_options)
def command(
    context: typer.Context,
    gpu: CardNames = None,
    gpu_mem: CardSizes = None,
    *,
    workload: Workload,
    limits: CardChoice,
    find: Annotated[
        str | None, Option(metavar="NAME", help="Search seq-len, new-tokens, image-size or a script's {size} instead.")
    ] = None,
    batch_size: Annotated[
        int | None, Option("--batch-size", "-b", metavar="N", help="The batch for --find. The default is 1.")
    ] = None,
    multiple_of: Annotated[int, Option(metavar="N", help="Recommend a multiple of this.")] = 1,
    fewest_gpus_for: Annotated[
        int | None, Option(metavar="BATCH", help="Find how many cards FSDP needs for this batch per GPU instead.")
    ] = None,
    how: ProgramOptions,
    black_box: Annotated[bool, Option("--black-box", help="Probe a program that is not PyTorch, as it is.")] = False,
    probe: Annotated[
        bool | None,
        Option("--probe/--no-probe", help="Insist on real steps, or skip them. By default they run if there is a GPU."),
    ] = None,
    probe_timeout: ProbeTimeout = DEFAULT_TIMEOUT_S,
    pictures: Pictures,
    as_json: Json = False,
) -> None:
    """Find the largest batch that fits, and a safe one to use.

    In place of MODEL, a script may follow --.
    """
    if find_server(typed_program(context)):
        raise BadInputError("A server has no batch size to find. In place of `fit`, use `serving`.")
    cards = cards_as_typed(context, gpu, gpu_mem, limits) or [limits]
    workload = how.applied(context, workload, black_box=black_box)
    axis = axis_to_fit(workload, Traces(pictures.detail), find, batch_size)
    if probe is None and not axis.job.probes_unasked:
        probe = False
    if fewest_gpus_for is not None:
        from memplan.api import fewest_gpus  # which would slow down every other answer

        if len(cards) > 1 or pictures.are_wanted or size_named(find):
            raise BadInputError("--fewest-gpus-for takes one card and no --find, and draws no pictures.")
        with progress(f"Tracing {workload.name}"):
            options = {**asdict(cards[0]), "probe": bool(probe), "probe_timeout": probe_timeout}
            world = fewest_gpus(workload, fewest_gpus_for, **options)
            world = with_default_length(world, cards[0].hardware(world.workload), Traces(), fewest_gpus_for)
        show(worded(world).to_dict() if as_json else render_world(world))
        raise typer.Exit(exit_code([world.verdict]))
    rows = [card.hardware_if_any(workload) for card in cards]
    with progress(f"Tracing {workload.name}") as on_activity:
        prober = Prober.if_wanted(probe, workload, probe_timeout, on_activity)
        fits = [fit_on(axis, hardware, multiple_of, prober) for hardware in rows]
        if not size_named(find):
            fits = [with_length_that_fits(found, row, axis.traces, 1) for found, row in zip(fits, rows, strict=True)]
    show(fits_to_dict(fits) if as_json else render_fits(fits))
    if not (workload.command or as_json):
        deciding = worst_fit(fits)
        show_next_step(next_step(deciding, cards[fits.index(deciding)]), as_json=False)
    pictures.write_for_fits(fits, rows, axis)
    raise typer.Exit(exit_code(found.verdict for found in fits))
