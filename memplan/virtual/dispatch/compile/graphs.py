"""`torch.compile` for virtual tensors.

AOTAutograd traces the forward and backward graphs with Inductor's decompositions, and its own partitioner chooses what
is saved between them. `fusion.py` then runs the graphs as Inductor's code would. Whatever cannot be traced in one
piece runs eagerly, with a note.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from memplan.findings import Caution, Note
from memplan.patching import replace
from memplan.virtual.dispatch.compile.captured import Captures, in_the_pool
from memplan.virtual.gpu import process
from memplan.virtual.log.recorder import is_virtual
from memplan.virtual.reach import fingerprint_of, globals_named_by, reachable
from memplan.virtual.state import META, flag, found, thread


def install() -> None:
    replace(torch, compile=_compile)
    replace(nn.Module, compile=lambda self, **options: setattr(self, "forward", _compile(self.forward, **options)))


def _compile(model: Any = None, *, disable: bool = False, mode: str | None = None, **options: Any) -> Any:
    if (options.get("options") or {}).get("triton.cudagraphs"):
        mode = "reduce-overhead"
    if model is None:
        return partial(_compile, disable=disable, mode=mode, **options)
    if disable or options.get("backend", "inductor") != "inductor":
        return model
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model.module = _compile(model.module, mode=mode)
        return model
    if isinstance(model, nn.Module):
        return _CompiledModule(model, mode)
    compiled = _Compiled(model, mode)
    return wraps(model)(lambda *args, **kwargs: compiled(*args, **kwargs))


class _CompiledModule(nn.Module):
    def __init__(self, module: nn.Module, mode: str | None) -> None:
        super().__init__()
        self._orig_mod = module  # torch's own name for it, which scripts and checkpoints know
        self._compiled = _Compiled(module.__call__, mode)

    def __getattr__(self, name: str) -> Any:
        module = vars(self)["_modules"]["_orig_mod"] if "_orig_mod" in vars(self).get("_modules", ()) else None
        return module if name == "_orig_mod" and module is not None else getattr(module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)


class _Compiled:
    def __init__(self, function: Callable[..., Any], mode: str | None) -> None:
        owner = getattr(function, "__self__", None)
        self._function = function
        self._module = owner if isinstance(owner, nn.Module) else nn.Module()
        self._captures = Captures() if mode in ("reduce-overhead", "max-autotune") else None
        self._graphs: dict[Any, Callable[..., Any] | None] = {}
        self._settings_seen: set[int] = set()
        self._is_eager = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if thread.is_compiling:
            return self._function(*args, **kwargs)
        process.gpu.on_compiled_call()
        with flag("in_compiled"):
            if self._captures:
                return self._captures.run(partial(self._run, args, kwargs), (args, kwargs))
            return self._run(args, kwargs)

    def _run(self, args: Any, kwargs: Any) -> Any:
        with process.gpu.untraced():
            graph, tensors = self._graph_for(args, kwargs)
            if graph:
                return graph(*tensors)
        del tensors
        return self._function(*args, **kwargs)

    def _graph_for(self, args: Any, kwargs: Any) -> tuple[Callable[..., Any] | None, list[Tensor]]:
        state = dict(self._module.named_parameters()) | dict(self._module.named_buffers())
        leaves, structure = pytree.tree_flatten((state, args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if self._is_eager or not any(map(is_virtual, tensors)):
            return None, []
        # As Dynamo does, it compiles anew when a setting has changed. A fraction is taken for a value.
        settings = [value for value in self._settings() if type(value) is not float]
        process.gpu.depends_on([value for value in (*leaves, *settings) if type(value) is int])
        modes = self._module.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")
        setting = fingerprint_of(settings)
        self._settings_seen.add(setting)
        key = (modes, setting, str(structure), *map(_signature, leaves))
        if key not in self._graphs:
            self._graphs[key] = self._traced_without_effects(leaves, structure)
        return self._graphs[key], tensors

    def _settings(self) -> list[Any]:
        return reachable([self._function, *globals_named_by(self._function, self._module)], _is_a_setting)

    def _traced_without_effects(self, leaves: list[Any], structure: pytree.TreeSpec) -> Callable[..., Any] | None:
        """A graph would not do again what the code does to its module, such as counting or keeping a result."""
        before = [(vars(module), dict(vars(module))) for module in self._module.modules()]
        is_restless = len(self._settings_seen) > _MOST_SETTINGS
        graph = None if is_restless else self._traced(leaves, structure)
        changed = [(now, then) for now, then in before if any(then.get(name, now) is not now[name] for name in now)]
        for now, then in changed:
            now.clear()
            now.update(then)
        if changed or is_restless:
            self._is_eager = True
            found(Caution.EAGER_FOR_COMPILED(error="its attributes keep changing"))
            return None
        return graph

    def _traced(self, leaves: list[Any], structure: pytree.TreeSpec) -> Callable[..., Any] | None:
        from torch._functorch.aot_autograd import aot_function
        from torch._functorch.partitioners import min_cut_rematerialization_partition

        from memplan.virtual.dispatch.compile.fusion import FusedGraph

        # The graph outlives this call, and must not keep its tensors.
        constants = [_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in leaves]

        def call(*tensors: Tensor) -> Any:
            given = iter(tensors)
            state, args, kwargs = structure.unflatten([next(given) if c is _TENSOR else c for c in constants])
            with nn.utils.stateless._reparametrize_module(self._module, state, tie_weights=True):
                return self._function(*args, **kwargs)

        process.gpu.uses(compiled=True)
        graph = aot_function(
            call,
            in_the_pool(FusedGraph) if self._captures else FusedGraph,  # type: ignore[arg-type]
            partition_fn=partial(min_cut_rematerialization_partition, compiler="inductor"),
            decompositions=_decompositions(),
            keep_inference_input_mutations=False,
        )
        try:
            with _tracing(), warnings.catch_warnings():
                warnings.filterwarnings("error", ".*autograd kernel was not registered")  # its gradient would be lost
                graph(*(_free_copy(leaf) for leaf in leaves if isinstance(leaf, Tensor)))
        except Exception as error:  # anything that the model does with values, or that AOTAutograd lacks
            found(Caution.EAGER_FOR_COMPILED(error=type(error).__name__))
            return None
        found(Note.COMPILED())
        return graph


_TENSOR = object()
_MOST_SETTINGS = 8


def _is_a_setting(owner: Any, name: str) -> bool:
    return name not in ("_parameters", "_buffers", "training", "_compiled")


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad
    return leaf if isinstance(leaf, bool | int | str | None) else type(leaf)


def _free_copy(tensor: Tensor) -> Tensor:
    if type(tensor) not in (Tensor, nn.Parameter):
        raise TypeError(f"{type(tensor).__name__} is not traced")
    device = META if tensor.is_meta else "cpu"
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return copy.requires_grad_(tensor.requires_grad)


@cache
def _decompositions() -> dict[Any, Any]:
    import torch._inductor.lowering  # some decompositions look into it
    from torch._inductor.decomposition import select_decomp_table

    # Before torch 2.14 this one stays whole and keeps its input alive, which is the higher case.
    whole = torch.ops.aten.max_pool2d_with_indices_backward.default
    return {operator: function for operator, function in select_decomp_table().items() if operator is not whole}


@cache
def _mend_autograd_on_meta() -> None:
    """While tracing, a composite that also has a meta kernel in Python would be taken for one with no derivative."""
    keys = torch._C.DispatchKey
    for table in torch._decomp.global_decomposition_table.values():
        for overload in table:
            has_kernel = getattr(overload, "has_kernel_for_dispatch_key", lambda key: False)
            if has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.AutogradMeta):
                overload.py_impl(keys.AutogradMeta)(overload.decompose)  # type: ignore[attr-defined]


@contextmanager
def _tracing() -> Iterator[None]:
    """Checkpoints need Dynamo to mark them, so their hooks end the attempt."""
    _mend_autograd_on_meta()
    hooks_refused = torch.autograd.graph.disable_saved_tensors_hooks("checkpointing is not traced")
    with _disable_current_modes(), flag("in_kernel"), flag("is_compiling"), hooks_refused:
        torch.compiler._is_compiling_flag = True  # libraries then leave out their checks of values
        try:
            yield
        finally:
            torch.compiler._is_compiling_flag = False
