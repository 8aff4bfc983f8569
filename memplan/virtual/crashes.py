"""Tells an error that only the virtual GPU would give from one that a real GPU would give too."""

import re
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path

from memplan.child.blame import describe_exception
from memplan.errors import CouldNotTellError
from memplan.findings import Finding, Obstacle
from memplan.virtual.weights.hub import gated_repository

_REAL_GPU_MODULES = ("/torch/cuda/", "/torch/accelerator/", "/torch/backends/cud", "/triton/", "/cupy/", "/pycuda/")
# What these check, besides their arguments, is a device, a compiler or their peers.
_NEAR_THE_GPU = (
    *("/torch/distributed/", "/torch/_dynamo/", "/torch/_inductor/", "/torch/_higher_order_ops/", "/torch/jit/"),
    *("/torch/export/", "/torch/_subclasses/", "/bitsandbytes/", "/deepspeed/", "/liger_kernel/", "/torchao/"),
    *("/flash_attn/", "/xformers/", "/apex/", "/transformer_engine/", "/vllm/", "/tensorrt", "/cudf/", "/nvidia/"),
)
_AT_WORK = (
    "/torch/nn/",
    "/torch/autograd/",
    "/torch/optim/",
    "/torch/distributed/",
    "/memplan/virtual/dispatch/mode.py",
)
_ON_NUMBERS = ("numpy", "scipy", "sklearn", "pandas", "matplotlib", "torchmetrics", "pycocotools", "librosa")
_PACKAGE = re.compile(r"-packages/(\w+)")
_SIGNS = re.compile(
    r"NVIDIA driver|CUDA error|CUDA driver|support for cuda|meta tensor|'Meta' backend|device meta|meta device"
    r"|must be (a |on )?CUDA|is_cuda\(\)|libcuda|NVML|nvcc|CUDA_HOME|cudaError|NCCL|Meta backend"
    r"|raw Tensor object is already associated"  # a subclass's constructor, under any dispatch mode
)


_OWN_PACKAGE = Path(__file__).parents[1]
_CUDA_PACKAGES = ("apex", "bitsandbytes", "cupy", "deepspeed", "flash_attn", "transformer_engine", "triton", "xformers")


def obstacle_behind(error: BaseException) -> Finding | None:
    """Return what kept the virtual GPU from running the job, or None if the error is the job's own."""
    if isinstance(error, CouldNotTellError):
        return error.findings[0]
    if url := gated_repository(error):
        return Obstacle.GATED_MODEL(url=url)
    if name := _missing_kernels(error):
        return Obstacle.LIBRARY_MISSING(name=name)
    if any(map(_is_our_shortcoming, _with_causes(error))):
        return Obstacle.BEYOND_VIRTUAL_GPU(library=_library_of(error), error=describe_exception(error))
    return None


def obstacle_in_work(error: BaseException | None) -> Finding | None:
    """The same, but None for a failed import or query, by which a program learns what its machine has."""
    if error is None or isinstance(error, ImportError):
        return None
    is_work = any(part in file for file in _files_of(error) for part in _AT_WORK)
    return obstacle_behind(error) if is_work else None


def _with_causes(error: BaseException | None) -> list[BaseException]:
    return [error, *_with_causes(error.__cause__)] if error else []


def _files_of(error: BaseException) -> list[str]:
    return [frame.filename.replace("\\", "/") for frame in traceback.extract_tb(error.__traceback__)] or [""]


def _library_of(error: BaseException) -> str:
    """The innermost that was running, since an error in torch is mostly about what another library asked of it."""
    packages = [match[1] for file in _files_of(error) if (match := _PACKAGE.search(file))]
    return next((name for name in reversed(packages) if name not in ("torch", "memplan", "IPython")), "PyTorch")


def _missing_kernels(error: BaseException) -> str | None:
    """A machine with no GPU often lacks these packages, although the one that the job is meant for has them."""
    if not isinstance(error, ImportError):
        return None
    words = f"{error.name} {error}".lower().replace("flashattention", "flash_attn")
    return next((name for name in _CUDA_PACKAGES if name in words and not find_spec(name)), None)


def _is_our_shortcoming(error: BaseException) -> bool:
    files = _files_of(error)
    if any(module in file for file in files for module in _REAL_GPU_MODULES) or _SIGNS.search(str(error)):
        return True
    if isinstance(error, AttributeError | TypeError) and _is_about_a_stand_in(error):
        return True
    if any(module in files[-1] for module in _NEAR_THE_GPU) and not isinstance(error, ValueError | OSError):
        return True
    # The virtual GPU raises RuntimeError and IndexError on purpose, for what CUDA would refuse.
    is_deliberate = isinstance(error, RuntimeError | IndexError) and not isinstance(error, NotImplementedError)
    return "/memplan/virtual/" in files[-1] and not is_deliberate


def _is_about_a_stand_in(error: BaseException) -> bool:
    """One of memplan's objects lacks an attribute, or one of its functions an argument."""
    owner = getattr(error, "obj", None)
    if str(getattr(owner if isinstance(owner, type) else type(owner), "__module__", "")).startswith("memplan."):
        return True
    called = re.match(r"(\w+)[\w.<>]*\(\) (got|takes|missing)", str(error))
    modules = (module for name, module in list(sys.modules.items()) if name.startswith("memplan.virtual.shims."))
    return called is not None and any(called[1] in vars(module) for module in modules)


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


def is_refusal_of_numbers(error: BaseException) -> bool:
    """Whether a library for the host, such as scikit-learn, found fault with the values that it was given."""
    library = _PACKAGE.search(_files_of(error)[-1])
    is_on_host = library is not None and library[1] in _ON_NUMBERS
    return is_on_host and isinstance(error, ValueError | ArithmeticError)


def may_stem_from_values(error: BaseException) -> bool:
    """Whether it is of a kind that a wrong number can cause, where the code itself is sound."""
    return isinstance(error, ValueError | LookupError | ArithmeticError | AssertionError)
