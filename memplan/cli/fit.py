"""`memplan fit`"""

from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from memplan.cards.targets import CardChoice
from memplan.cli.flag_order import cards_as_typed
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
from memplan.cli.outputs import exit_code, show
from memplan.cli.pictures import Pictures, picture_options
from memplan.cli.progress import progress
from memplan.errors import BadInputError
from memplan.measuring.prober import DEFAULT_TIMEOUT_S, Prober
from memplan.questions.fit import fit_on
from memplan.questions.size_fit import fit_size_on, sizes_to_search
from memplan.records.workload import Workload
from memplan.reports.text.fit import fits_to_dict, render_fits, render_world
from memplan.tracing.size_traces import SizeTraces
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

    In place of MODEL, end with a script: -- python train.py -b {batch}
    """
    cards = cards_as_typed(context, gpu, gpu_mem, limits) or [limits]
    workload, probe = how.applied(context, workload, black_box=black_box), bool(probe) if workload.command else probe
    sizes = sizes_to_search(workload, find, batch_size, detailed=pictures.are_wanted)
    if fewest_gpus_for is not None:
        from memplan.api import fewest_gpus  # which would slow down every other answer

        if len(cards) > 1 or pictures.are_wanted or sizes:
            raise BadInputError("--fewest-gpus-for takes one card and no --find, and draws no pictures.")
        with progress(f"Tracing {workload.name}"):
            options = {**asdict(cards[0]), "probe": bool(probe), "probe_timeout": probe_timeout}
            world = fewest_gpus(workload, fewest_gpus_for, **options)
        show(world.to_dict() if as_json else render_world(world))
        raise typer.Exit(exit_code([world.verdict]))
    rows = [card.hardware_if_any(workload) for card in cards]
    traces = sizes or Traces(workload, detailed=pictures.are_wanted)
    with progress(f"Tracing {workload.name}") as on_activity:
        prober = Prober.if_wanted(probe, workload, probe_timeout, on_activity)
        if isinstance(traces, SizeTraces):
            fits = [fit_size_on(hardware, traces, multiple_of, prober) for hardware in rows]
        else:
            fits = [fit_on(hardware, traces, multiple_of, prober) for hardware in rows]
    show(fits_to_dict(fits) if as_json else render_fits(fits))
    pictures.write_for_fits(fits, rows, traces)
    raise typer.Exit(exit_code(found.verdict for found in fits))
