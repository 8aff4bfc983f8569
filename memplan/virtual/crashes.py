"""Tells an error that only the virtual GPU would give from one that a real GPU would give too."""

import re
import traceback
from pathlib import Path

from memplan.child.blame import describe_exception
from memplan.errors import CouldNotTellError
from memplan.findings import Finding, Obstacle
from memplan.virtual.weights.hub import gated_repository

_REAL_GPU_MODULES = ("/torch/cuda/", "/torch/accelerator/", "/torch/backends/cud", "/triton/", "/bitsandbytes/")
_SIGNS = re.compile(
    r"NVIDIA driver|CUDA error|CUDA driver|support for cuda|meta tensor|'Meta' backend|device meta|meta device"
    r"|must be (a |on )?CUDA|is_cuda\(\)|libcuda|NVML"
)


_OWN_PACKAGE = Path(__file__).parents[1]
_CUDA_PACKAGES = ("apex", "bitsandbytes", "cupy", "deepspeed", "flash_attn", "transformer_engine", "triton", "xformers")


def obstacle_behind(error: BaseException) -> Finding | None:
    """None if the error is the job's own."""
    if isinstance(error, CouldNotTellError):
        return error.findings[0]
    if url := gated_repository(error):
        return Obstacle.GATED_MODEL(url=url)
    if isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] in _CUDA_PACKAGES:
        return Obstacle.KERNELS_PACKAGE(name=error.name)
    return Obstacle.BEYOND_VIRTUAL_GPU(error=describe_exception(error)) if _is_our_shortcoming(error) else None


def _is_our_shortcoming(error: BaseException) -> bool:
    files = [frame.filename.replace("\\", "/") for frame in traceback.extract_tb(error.__traceback__)] or [""]
    if any(module in file for file in files for module in _REAL_GPU_MODULES) or _SIGNS.search(str(error)):
        return True
    # The virtual GPU raises RuntimeError and IndexError on purpose, for what CUDA would refuse.
    is_deliberate = isinstance(error, RuntimeError | IndexError) and not isinstance(error, NotImplementedError)
    return "/memplan/virtual/" in files[-1] and not is_deliberate and not files[-1].endswith("patching.py")


def traceback_without_memplan(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = summary
    while part is not None:
        part.stack[:] = [frame for frame in part.stack if not Path(frame.filename).is_relative_to(_OWN_PACKAGE)]
        part = part.__cause__ or part.__context__
    return "".join(summary.format()).rstrip()


def is_refusal(error: BaseException) -> bool:
    """Whether the job itself said no, with a `raise` or an `assert`."""
    last = traceback.extract_tb(error.__traceback__)[-1:]
    return any(
        (frame.line or "").startswith(("raise", "assert")) and not Path(frame.filename).is_relative_to(_OWN_PACKAGE)
        for frame in last
    )
