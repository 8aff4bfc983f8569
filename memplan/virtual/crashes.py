"""Tells an error that only the virtual GPU would give from one that a real GPU would give too."""

import re
import traceback

_REAL_GPU_MODULES = ("/torch/cuda/", "/torch/accelerator/", "/torch/backends/cud", "/triton/", "/bitsandbytes/")
_SIGNS = re.compile(
    r"NVIDIA driver|CUDA error|CUDA driver|support for cuda|meta tensor|'Meta' backend|device meta|meta device"
    r"|must be (a |on )?CUDA|is_cuda\(\)|libcuda|NVML"
)


def is_our_shortcoming(error: BaseException) -> bool:
    files = [frame.filename.replace("\\", "/") for frame in traceback.extract_tb(error.__traceback__)] or [""]
    if any(module in file for file in files for module in _REAL_GPU_MODULES) or _SIGNS.search(str(error)):
        return True
    # The virtual GPU raises RuntimeError and IndexError on purpose, for what CUDA would refuse.
    is_deliberate = isinstance(error, RuntimeError | IndexError) and not isinstance(error, NotImplementedError)
    return "/memplan/virtual/" in files[-1] and not is_deliberate
