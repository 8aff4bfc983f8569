"""Makes virtual tensors, which are plain meta tensors, answer Python code as CUDA tensors."""

import copy
from collections.abc import Callable
from functools import wraps
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from memplan.findings import Obstacle
from memplan.patching import replace, wrap
from memplan.virtual.gpu import index_of, process
from memplan.virtual.log.recorder import allocation_of, is_virtual
from memplan.virtual.state import CUDA, META, Sense, flag, give_up, honest, is_really_meta, thread
from memplan.virtual.user_code import here
from memplan.virtual.values.host import LONGEST_LIST

_Base: Any = torch._C.TensorBase
_real_device = honest("device")
_MODE_KEY = torch._C.DispatchKey.Python
# They differ between two runs, which shows whether a size on the GPU hangs on the list's length.
_ROWS_OF_A_SHORTENED_LIST = (29, 31)


def install() -> None:
    replacements = {
        "device": property(lambda self: _gpu_of(self) if _poses(self) else _real_device(self)),
        "is_cuda": property(_poses),
        "is_meta": property(lambda self: is_really_meta(self) and not _poses(self)),
        "data": property(_Base.data.__get__, _set_data),
        "get_device": lambda self: _gpu_of(self).index if _poses(self) else _Base.get_device(self),
        "to": _to,
        "cuda": _cuda,
        "type": _type,
        "new": _new,
        "new_tensor": _new_tensor,
        "tolist": _tolist,
        "data_ptr": _data_ptr,
        "pin_memory": lambda self, device=None: self,
        "is_pinned": lambda self, device=None: not is_really_meta(self),
        "record_stream": lambda self, stream: None,
        "__repr__": _on_host(Tensor.__repr__),
        "__format__": _on_host(Tensor.__format__),
        "__deepcopy__": _deepcopy(Tensor.__deepcopy__),
    }
    replace(Tensor, **replacements)
    wrap(Tensor, "share_memory_", lambda share, self: self if _poses(self) else share(self))
    wrap(Tensor, "is_shared", lambda is_shared, self: _poses(self) or is_shared(self))
    for name in ("__float__", "__index__", "__complex__"):
        wrap(Tensor, name, _read_for_a_constructor)
    replace(torch, **{name: _via_host(getattr(torch, name)) for name in ("tensor", "as_tensor", "asarray")})
    for name in ("sparse_coo_tensor", "sparse_csr_tensor", "sparse_csc_tensor"):
        wrap(torch, name, _from_parts)
    # Otherwise Module.to makes new Parameters, which unties shared weights.
    replace(torch, _has_compatible_shallow_copy_type=lambda *tensors: True)
    # Packing a recurrent layer's weights into one buffer needs cuDNN, and leaves their total size as it is.
    replace(torch.nn.RNNBase, flatten_parameters=lambda self: None)
    # An encoder then takes its padded path in inference, which needs at least as much as the nested one.
    replace(torch, _nested_tensor_from_mask_left_aligned=lambda *tensors: False)
    replace(torch.UntypedStorage, resize_=_resize_storage)
    replace(torch._C, _group_tensors_by_device_and_dtype=_keyed_by_cuda(torch._C._group_tensors_by_device_and_dtype))
    _allow_on_lazy_parameters()


def _allow_on_lazy_parameters() -> None:
    """Until it is first used, such a parameter has no shape, and refuses all methods but a few that torch lists."""
    lazy: Any = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]
    refuse_shape = lazy.shape.fget

    def shape(self: Tensor) -> torch.Size:
        is_in_a_listed_method = not torch._C._is_torch_function_enabled()
        return self.size() if is_in_a_listed_method else refuse_shape(self)

    replace(lazy, shape=property(shape), _allowed_methods=[*lazy._allowed_methods, Tensor.to, Tensor.untyped_storage])


def _poses(tensor: Tensor) -> bool:
    """Return whether it answers as a CUDA tensor just now."""
    return not thread.in_kernel and is_virtual(tensor)


def _gpu_of(tensor: Tensor) -> torch.device:
    allocation = allocation_of(tensor)
    return torch.device("cuda", allocation.device) if allocation and allocation.device else CUDA


def _names_gpu(device: Any) -> bool:
    return device is not None and (isinstance(device, int) or torch.device(device).type == "cuda")


def _to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if has_torch_function_unary(self):  # or else the subclass would be told of the meta device
        return handle_torch_function(Tensor.to, (self,), self, *args, **kwargs)
    is_positional = bool(args) and isinstance(args[0], str | int | torch.device)
    device = args[0] if is_positional else kwargs.get("device")
    if device is None or thread.in_kernel:
        return _Base.to(self, *args, **kwargs)
    if _names_gpu(device):
        if is_really_meta(self) and not is_virtual(self):
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        index = thread.destination = index_of(device)
        is_elsewhere = (allocation := allocation_of(self)) is not None and allocation.device != index
        try:
            if is_positional:
                moved = _Base.to(self, META, *args[1:], **kwargs)
            else:
                moved = _Base.to(self, **{**kwargs, "device": META})
            return self.clone() if is_elsewhere and moved is self else moved
        finally:
            thread.destination = None
    if torch.device(device) == META:
        with flag("wants_true_meta"):
            return _Base.to(self, *args, **{**kwargs, "copy": True} if is_virtual(self) else kwargs)
    return _Base.to(self, *args, **kwargs)


def _cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    return _to(self, "cuda" if device is None else device, **kwargs)


def _type(self: Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    if dtype is None:
        name = _Base.type(self)
        return name.replace("torch.meta.", "torch.cuda.") if _poses(self) else name
    name = dtype if isinstance(dtype, str) else f"{getattr(dtype, '__module__', '')}.{getattr(dtype, '__name__', '')}"
    if name.startswith("torch.cuda."):
        return _to(
            self, self.device if _poses(self) else "cuda", getattr(torch, name.removeprefix("torch.cuda.")).dtype
        )
    return _Base.type(self, dtype, non_blocking, **kwargs)


def _tolist(self: Tensor) -> Any:
    if self.numel() > LONGEST_LIST and _poses(self):
        self = self.detach().cpu()
    if self.numel() > LONGEST_LIST and self.untyped_storage() in process.gpu.downloads:
        rows = _ROWS_OF_A_SHORTENED_LIST[process.gpu.noise_seed % 2]
        if self.numel() // len(self) * rows > LONGEST_LIST:
            give_up(Obstacle.LIST_TOO_LONG(here(), count=self.numel()))
        process.gpu.sense(Sense.INVENTED)
        self = self[:rows]
    return _Base.tolist(self.detach().cpu() if _poses(self) else self)


def _read_for_a_constructor(read: Callable[[Tensor], Any], self: Tensor) -> Any:
    """`torch.tensor([loss, ...])` turns the dispatch mode off while it reads the items, which only the mode knows."""
    if not (torch._C._dispatch_tls_is_dispatch_key_excluded(_MODE_KEY) and _poses(self)):
        return read(self)
    with torch._C._SetExcludeDispatchKeyGuard(_MODE_KEY, False):
        return read(self)


def _set_data(self: Tensor, data: Tensor) -> None:
    if is_really_meta(self) == is_really_meta(data):
        _Base.data.__set__(self, data)
        return
    # Torch refuses to rebind between the host and meta, so swap the tensors behind the two Python objects.
    # Unlike `detach`, `data` shares no count of changes, as a tensor that is rebound does not.
    other = Tensor._make_subclass(Tensor, data.data, self.requires_grad)
    gradient = self.grad if self.is_leaf else None
    torch._C._swap_tensor_impl(self, other)
    if gradient is not None:
        self.grad = gradient.to(self.device, self.dtype)


def _resize_storage(storage: Any, size_bytes: int) -> Any:
    """FSDP frees and restores gathered weights this way, under tensors that stay alive."""
    torch._C.StorageBase.resize_(storage, size_bytes)  # type: ignore[attr-defined]
    if hasattr(storage, "allocation") and not thread.in_kernel:
        storage.allocation = process.gpu.recorder.resized(storage.allocation, size_bytes)
    return storage


def _data_ptr(self: Tensor) -> int:
    """Libraries compare addresses to find shared weights, so each storage needs one of its own."""
    if not _poses(self):
        return _Base.data_ptr(self)
    return (self.untyped_storage()._cdata << 16) + int(self.storage_offset()) * self.element_size()


def _via_host(constructor: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Constructors from Python data skip the dispatch mode, so build on the host and then move."""

    @wraps(constructor)
    def construct(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        is_on_gpu = isinstance(data, Tensor) and _poses(data)
        device = kwargs.get("device")
        if device is None and not isinstance(data, Tensor):
            device = _default_device()
        if thread.in_kernel or not _names_gpu(device):
            return constructor(data, *args, **kwargs)
        requires_grad = kwargs.pop("requires_grad", False)
        if isinstance(data, list | tuple) and data and isinstance(data[0], Tensor):  # each is read back, as on a GPU
            data = [item.cpu() if isinstance(item, Tensor) else item for item in data]
        tensor = _to(constructor(data, *args, **{**kwargs, "device": META if is_on_gpu else "cpu"}), device)
        return tensor.requires_grad_() if requires_grad else tensor

    # TorchScript must still take it for the built-in.
    if builtin := torch.jit._builtins._find_builtin(constructor):
        torch.jit._builtins._register_builtin(construct, builtin)
    torch.utils._device._device_constructors().add(constructor)
    return construct


def _from_parts(constructor: Callable[..., Tensor], *parts: Any, **kwargs: Any) -> Tensor:
    """A sparse tensor. Its size and its checks would need the values of its indices."""
    device = kwargs.get("device") or next((p.device for p in parts if isinstance(p, Tensor)), _default_device())
    if thread.in_kernel or not _names_gpu(device):
        return constructor(*parts, **kwargs)
    if not any(isinstance(part, Tensor) and is_virtual(part) for part in parts):
        return constructor(*parts, **kwargs | {"device": "cpu"}).to(device)
    on_gpu = [part.to(device) if isinstance(part, Tensor) else part for part in parts]
    return constructor(*on_gpu, **kwargs | {"device": None, "check_invariants": False})


def _default_device() -> torch.device | None:
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, torch.utils._device.DeviceContext)), None)


def _new(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The legacy constructor takes sizes, data, another tensor, or the parts of a sparse one."""
    if not _poses(self):
        return _Base.new(self, *args, **kwargs)
    if self.is_sparse:
        return torch.sparse_coo_tensor(*args, dtype=self.dtype, device=self.device)
    if len(args) == 1 and isinstance(args[0], Tensor):
        return args[0].view_as(args[0])
    if len(args) == 1 and not isinstance(args[0], int | torch.Size):
        return _new_tensor(self, args[0])
    return self.new_empty(args[0] if len(args) == 1 else args or 0)


def _new_tensor(self: Tensor, data: Any, **kwargs: Any) -> Tensor:
    if not _poses(self):
        return _Base.new_tensor(self, data, **kwargs)
    return torch.tensor(data, **{"dtype": self.dtype, "device": self.device, **kwargs})


def _on_host(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def on_host(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return method(self.detach().cpu() if _poses(self) else self, *args, **kwargs)

    return on_host


def _deepcopy(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def deepcopy(self: Tensor, memo: dict[int, Any]) -> Tensor:
        if not _poses(self):
            return original(self, memo)
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    return deepcopy


def _keyed_by_cuda(group: Callable[..., Any]) -> Callable[..., Any]:
    """Optimizers and gradient clipping look at these keys to choose their foreach path."""

    def grouped(*args: Any, **kwargs: Any) -> Any:
        groups: dict[Any, Any] = {}
        for (device, dtype), (lists, indices) in group(*args, **kwargs).items():
            places = [_gpu_of(tensor) if device == META else device for tensor in lists[0]]
            for place in dict.fromkeys(places):
                is_here = [other == place for other in places]
                groups[place, dtype] = (
                    [list(compress(part, is_here)) for part in lists],
                    list(compress(indices, is_here)),
                )
        return groups

    return grouped
