"""The `memplan` command. Results go to stdout; progress and errors go to stderr."""

import io
import sys
import traceback
from typing import Annotated

import typer

from gpu_catalog import CatalogError
from memplan.cli import advise, calibrate, check, estimate, explain, fit, gpus, matrix, profile, run
from memplan.cli.exit_codes import BAD_INPUT, COULD_NOT_TELL
from memplan.cli.flag_order import ModelOrProgramCommand, OrderedCommand
from memplan.cli.help import SectionedHelp
from memplan.errors import BadInputError, CouldNotTellError
from memplan.reports.text import printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("fit", cls=ModelOrProgramCommand)(fit.command)
app.command("estimate", cls=OrderedCommand)(estimate.command)
app.command("advise", cls=OrderedCommand)(advise.command)
app.command("explain", cls=OrderedCommand)(explain.command)
app.command("run", cls=OrderedCommand, context_settings={"allow_interspersed_args": False})(run.command)
app.command("check", cls=OrderedCommand)(check.command)
app.add_typer(profile.app, name="profile")
app.command("matrix", cls=OrderedCommand)(matrix.command)
app.command("gpus", cls=SectionedHelp)(gpus.command)
app.command("calibrate", cls=SectionedHelp)(calibrate.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"memplan {version('memplan')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Will this PyTorch job fit on that GPU, and at what batch size? No GPU is needed to ask.

    Try: memplan fit resnet101 --gpu-mem 16GB --fp16

    Exit codes: 0 fits, 1 does not fit, 2 bad input, 3 too close to call or could not tell.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an entry's name need not be in the terminal's encoding
    try:
        app(prog_name="memplan")
    except (BadInputError, CatalogError) as error:
        for line in "\n".join(getattr(error, "__notes__", ())).splitlines():  # a script's traceback
            typer.echo(printable(line), err=True)
        typer.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(BAD_INPUT)
    except CouldNotTellError as error:
        typer.echo(f"Could not tell: {printable(str(error))}", err=True)
        sys.exit(COULD_NOT_TELL)
    except Exception:  # Python's own exit code for a crash is 1, which here would mean "does not fit"
        typer.echo(f"{traceback.format_exc()}This is a bug in memplan. Please report it.", err=True)
        sys.exit(COULD_NOT_TELL)
