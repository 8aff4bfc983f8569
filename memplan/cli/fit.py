"""`memplan fit`"""

import json
from typing import Annotated

import typer
from typer import Option

from memplan.cli.exit_codes import exit_code
from memplan.cli.flag_order import in_typed_order
from memplan.cli.option_groups import with_options
from memplan.cli.options import GPU_HELP, GPU_MEM_HELP, Json, Limits, ProbeTimeout, limit_options, workload_options
from memplan.cli.pictures import Pictures, picture_options
from memplan.cli.progress import progress
from memplan.planning.fit import fit_on
from memplan.planning.targets import resolve_hardware
from memplan.planning.traces import Traces
from memplan.probe.runner import DEFAULT_TIMEOUT_S, Prober
from memplan.reports.fit import fits_to_dict, render_fits
from memplan.workload import Workload


@with_options(workload=workload_options, limits=limit_options, pictures=picture_options)
def command(
    context: typer.Context,
    gpu: Annotated[list[str] | None, Option(metavar="CARD", help=f"{GPU_HELP} Repeat for a row each.")] = None,
    gpu_mem: Annotated[list[str] | None, Option(metavar="SIZE", help=f"{GPU_MEM_HELP} Repeat for a row each.")] = None,
    *,
    workload: Workload,
    limits: Limits,
    multiple_of: Annotated[int, Option(metavar="N", help="Recommend a multiple of this.")] = 1,
    probe: Annotated[
        bool | None,
        Option("--probe/--no-probe", help="Insist on real steps, or skip them. By default they run if there is a GPU."),
    ] = None,
    probe_timeout: ProbeTimeout = DEFAULT_TIMEOUT_S,
    pictures: Pictures,
    as_json: Json = False,
) -> None:
    """Find the largest batch that fits, and a safe one to use."""
    rows = [
        resolve_hardware(workload, name, size, **vars(limits))
        for name, size in _cards_as_typed(context, gpu or [], gpu_mem or []) or [(None, None)]
    ]
    traces = Traces(workload, detailed=pictures.are_wanted)
    with progress(f"Tracing {workload.name}") as on_progress:
        prober = Prober.if_wanted(probe, workload, probe_timeout, on_progress)
        fits = [fit_on(hardware, traces, multiple_of, prober) for hardware in rows]
    typer.echo(json.dumps(fits_to_dict(fits), indent=2) if as_json else render_fits(fits))
    pictures.write_for_fits(fits, rows, traces)
    raise typer.Exit(exit_code(found.verdict for found in fits))


def _cards_as_typed(context: typer.Context, names: list[str], sizes: list[str]) -> list[tuple[str | None, str | None]]:
    """A `(name, size)` for each row, one of them None. A name may also list several cards with commas."""
    names_left, sizes_left = iter(names), iter(sizes)
    cards: list[tuple[str | None, str | None]] = []
    for flag in in_typed_order(context, "--gpu", "--gpu-mem"):
        if flag == "--gpu":
            cards += [(name, None) for name in next(names_left, "").split(",")]
        else:
            cards.append((None, next(sizes_left, "")))
    return list(dict.fromkeys(cards))
