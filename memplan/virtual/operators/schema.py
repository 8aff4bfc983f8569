"""What the virtual GPU needs to know of an operator, read once from its schema."""

from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from memplan.kernels.checked import checked_operators
from memplan.virtual.state import tensors_in

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_TORCHS_OWN = ("aten", "prims", "fsdp", "c10d", "_c10d_functional", "profiler")
_FILLS = ("empty", "zero", "ones", "full", "fill", "arange", "scalar_tensor", "uniform", "exponential")
_OTHER_NAMES = {"_is_all_true": "all", "_is_any_true": "any"}
# These return views without saying so in their schemas.
_UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}


class Operator:
    def __init__(self, overload: OpOverload) -> None:
        schema = overload._schema
        self.overload = overload
        self.name = str(overload)
        self.is_custom = overload.namespace not in _TORCHS_OWN
        self.is_view = overload.is_view or overload.overloadpacket in _UNDECLARED_VIEWS
        # Autograd normally splits these up, but inference mode skips autograd.
        self.is_composite = _has_kernel(overload, _COMPOSITE) and not _has_kernel(overload, torch._C.DispatchKey.Meta)
        self._returns = len(schema.returns)
        self._written = [
            (index, argument.name)
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags
        only_fills = overload._opname.removeprefix("new_").removesuffix("_like").startswith(_FILLS)
        self.is_pointwise = torch.Tag.pointwise in overload.tags
        is_known_to_need_no_scratch = self.is_pointwise or only_fills or overload.namespace != "aten"
        recorded_as = _OTHER_NAMES.get(overload._opname, overload._opname.rstrip("_"))
        self.is_checked = is_known_to_need_no_scratch or recorded_as in checked_operators()
        self.writes = bool(self._written)
        self.has_out = any(argument.is_out for argument in schema.arguments)
        self.changes_geometry = torch.Tag.inplace_view in overload.tags or overload.overloadpacket is aten.set_

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        return tensors_in([args[index] if index < len(args) else kwargs.get(name) for index, name in self._written])

    def result_of_writing(self, written: list[torch.Tensor]) -> Any:
        if self._returns <= 1:
            return written[0] if self._returns else None
        return tuple(written)


describe = cache(Operator)


def decompose(overload: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run the C++ kernel that expresses an operator through others."""
    return overload._op_dk(_COMPOSITE, *args, **kwargs)


def _has_kernel(overload: OpOverload, key: torch._C.DispatchKey) -> bool:
    name = overload.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def is_in_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def settings() -> tuple[object, ...]:
    """Those of torch's that change what a kernel allocates."""
    return torch.get_default_dtype(), torch._C._get_cudnn_enabled(), torch._C._get_deterministic_algorithms()
