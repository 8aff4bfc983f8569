"""Names the kernels that reach the GPU without passing torch's dispatcher, where memplan would never see them."""

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from memplan.findings import Doubt, Obstacle
from memplan.patching import patch, wrap
from memplan.virtual.log.recorder import is_virtual
from memplan.virtual.state import found, give_up
from memplan.virtual.user_code import here, is_user_file
from memplan.virtual.values import values

# They take the address of a tensor and launch kernels of their own.
_LAUNCHERS = ("cupy", "numba", "pycuda", "warp", "taichi")
# These hold GPU memory outside torch's allocator. With no GPU they, or the program that asks them, carry on without
# one, so the call that would have found it is the doubt. Others of their kind fail aloud.
_LOOK_FOR_A_GPU = {
    "jax._src.xla_bridge": "backends",
    "cupy.cuda": "is_available",
    "faiss": "get_num_gpus",
    "numba.cuda": "is_available",
    "onnxruntime": "get_available_providers",
}


def install() -> None:
    wrap(torch.Tensor, "data_ptr", _address)
    wrap(torch.Tensor, "__dlpack__", _export)
    patch("torch.utils.cpp_extension", "load load_inline", _build)
    for module, name in _LOOK_FOR_A_GPU.items():
        patch(module, name, partial(_look_for_a_gpu, module.partition(".")[0]))
    patch("onnxruntime:InferenceSession", "__init__", _start_onnx_session)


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


def _look_for_a_gpu(library: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    found(Doubt.OTHER_ALLOCATOR(library=library))
    return original(*args, **kwargs)


def _start_onnx_session(original: Callable[..., None], session: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if re.search("(CUDA|Tensorrt|ROCM)ExecutionProvider", f"{args} {kwargs}"):
        found(Doubt.OTHER_ALLOCATOR(library="onnxruntime"))
    original(session, model, *args, **kwargs)
