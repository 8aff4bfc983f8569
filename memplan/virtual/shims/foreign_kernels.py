"""Names the kernels that reach the GPU without passing torch's dispatcher, where memplan would never see them."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch

from memplan.errors import ADVICE_ON_KERNELS, CouldNotTellError
from memplan.virtual.patching import when_imported, wrap
from memplan.virtual.state import is_virtual
from memplan.virtual.user_code import here, is_user_file

# They take the address of a tensor and launch kernels of their own.
_LAUNCHERS = ("bitsandbytes", "cupy", "numba", "pycuda", "triton", "warp", "taichi")
# They hold GPU memory outside torch's allocator.
_OTHER_ALLOCATORS = ("cupy", "jax", "nvidia.dali", "onnxruntime", "pycuda", "tensorrt", "faiss", "cudf", "vllm")


def refuse_foreign_kernels(doubts: list[str]) -> None:
    def refuse(what: str) -> NoReturn:
        doubts.append(f"{what} (at {here()}), which memplan cannot follow. {ADVICE_ON_KERNELS}")
        raise CouldNotTellError(doubts[-1])

    def launch(original: Any, kernel: Any, grid: Any) -> NoReturn:
        refuse(f"It launches the Triton kernel {getattr(kernel, '__name__', None) or kernel.base_fn.__name__}")

    def address(original: Callable[..., int], tensor: torch.Tensor) -> int:
        caller = sys._getframe(2).f_globals
        package = str(caller.get("__name__")).partition(".")[0]
        if is_virtual(tensor) and package in _LAUNCHERS:
            refuse(f"It hands a tensor to {package}")
        if is_virtual(tensor) and "ctypes" in caller and is_user_file(str(caller.get("__file__"))):
            refuse("It hands a tensor's address to native code")
        return original(tensor)

    def export(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_virtual(tensor):
            refuse("It hands a tensor to another library")
        return original(tensor, *args, **kwargs)

    def build(original: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("cuda_sources") or kwargs.get("with_cuda") or ".cu" in str([args[:1], kwargs.get("sources")]):
            refuse(f"It builds the CUDA extension {name}")
        return original(name, *args, **kwargs)

    def doubt_if_the_users(name: str, module: Any) -> None:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_code.co_filename.startswith("<frozen"):
            frame = frame.f_back
        if is_user_file(frame.f_code.co_filename):
            doubts.append(f"It imports {name}, whose GPU memory memplan cannot see. Use `fit --probe --black-box`.")

    wrap(torch.Tensor, "data_ptr", address)
    wrap(torch.Tensor, "__dlpack__", export)
    when_imported("triton.runtime.jit", lambda jit: wrap(jit.KernelInterface, "__getitem__", launch))
    when_imported("torch.utils.cpp_extension", lambda tools: wrap(tools, "load", build))
    when_imported("torch.utils.cpp_extension", lambda tools: wrap(tools, "load_inline", build))
    for name in _OTHER_ALLOCATORS:
        when_imported(name, partial(doubt_if_the_users, name))
