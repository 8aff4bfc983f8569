"""Names the kernels that reach the GPU without passing torch's dispatcher, where memplan would never see them."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from memplan.findings import Doubt, Obstacle
from memplan.virtual.contents import values
from memplan.virtual.patching import patch, when_imported, wrap
from memplan.virtual.recorder import is_virtual
from memplan.virtual.state import found, give_up
from memplan.virtual.user_code import here, is_user_file

# They take the address of a tensor and launch kernels of their own.
_LAUNCHERS = ("cupy", "numba", "pycuda", "warp", "taichi")
# They hold GPU memory outside torch's allocator.
_OTHER_ALLOCATORS = ("cupy", "jax", "nvidia.dali", "onnxruntime", "pycuda", "tensorrt", "faiss", "cudf", "vllm")


def install() -> None:
    wrap(torch.Tensor, "data_ptr", _address)
    wrap(torch.Tensor, "__dlpack__", _export)
    patch("torch.utils.cpp_extension", "load load_inline", _build)
    for name in _OTHER_ALLOCATORS:
        when_imported(name, _doubt_if_the_users, is_required=False)


def _address(original: Callable[..., int], tensor: torch.Tensor) -> int:
    caller = sys._getframe(2).f_globals
    package = str(caller.get("__name__")).partition(".")[0]
    if package == "bitsandbytes":  # whose native library could write to it
        values.forget([tensor])
    if is_virtual(tensor) and package in _LAUNCHERS:
        give_up(Obstacle.TENSOR_HANDED_OVER(here(), library=package))
    if is_virtual(tensor) and "ctypes" in caller and is_user_file(str(caller.get("__file__"))):
        give_up(Obstacle.TENSOR_HANDED_OVER(here(), library="native code"))
    return original(tensor)


def _export(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if is_virtual(tensor):
        give_up(Obstacle.TENSOR_HANDED_OVER(here(), library="another library"))
    return original(tensor, *args, **kwargs)


def _build(original: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("cuda_sources") or kwargs.get("with_cuda") or ".cu" in str([args[:1], kwargs.get("sources")]):
        give_up(Obstacle.CUDA_EXTENSION(here(), name=name))
    return original(name, *args, **kwargs)


def _doubt_if_the_users(module: Any) -> None:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen"):
        frame = frame.f_back
    if is_user_file(frame.f_code.co_filename):
        found(Doubt.OTHER_ALLOCATOR(library=module.__name__))
