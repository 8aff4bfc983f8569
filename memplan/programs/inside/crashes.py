"""Tells the program's own bugs from missing data and from what the virtual GPU lacks."""

import re
import traceback
from pathlib import Path

from memplan.child.blame import describe_exception
from memplan.errors import ADVICE_ON_KERNELS, CouldNotTellError
from memplan.programs.protocol import Report
from memplan.virtual.crashes import is_our_shortcoming

_OWN_PACKAGE = Path(__file__).parents[2]
_CUDA_PACKAGES = ("apex", "bitsandbytes", "cupy", "deepspeed", "flash_attn", "transformer_engine", "triton", "xformers")
_MISSING_DATA_TYPES = re.compile(r"(File|Dataset|Entry)NotFound|NotADirectory|URLError|ConnectionError|ConnectError")
_MISSING_DATA_WORDS = re.compile(
    r"Dataset not found|not found or corrupted|Error downloading|The archive \S+ is not present|Found no valid file"
    r"|Found 0 (images|files)|couldn't connect to|num_samples=0"
)


def record_crash(report: Report, error: BaseException, *, fake_data: bool) -> None:
    description = describe_exception(error)
    if isinstance(error, CouldNotTellError):
        report.obstacle = str(error)
    elif _is_missing_data(error):
        advice = "" if fake_data else "--fake-data stands in for ImageFolder and torchvision's downloadable sets. "
        report.obstacle = (
            f"Data is missing: {description}. {advice}For other data, give the script a few samples of the real size."
        )
    elif isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] in _CUDA_PACKAGES:
        report.obstacle = f"It needs {error.name}, whose kernels memplan cannot follow. {ADVICE_ON_KERNELS}"
    elif is_our_shortcoming(error):
        report.obstacle = f"It needs what the virtual GPU lacks: {description}. {ADVICE_ON_KERNELS}"
    else:
        report.crash, report.traceback = description, traceback_without_memplan(error)


def _is_missing_data(error: BaseException) -> bool:
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    return bool(_MISSING_DATA_TYPES.search(kinds) or _MISSING_DATA_WORDS.search(str(error)))


def traceback_without_memplan(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = summary
    while part is not None:
        part.stack[:] = [frame for frame in part.stack if not Path(frame.filename).is_relative_to(_OWN_PACKAGE)]
        part = part.__cause__ or part.__context__
    return "".join(summary.format()).rstrip()
