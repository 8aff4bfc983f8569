"""How a mixture of experts multiplies depends on the card: on its architecture, and in newer releases on its speed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memplan.patching import aid, forget_results, when_imported, wrap
from memplan.virtual.gpu import process
from memplan.virtual.operators.python_kernels import REPLACED
from memplan.virtual.values import values

_MODULE = "transformers.integrations.moe"


def install() -> None:
    aid(_MODULE, "_grouped_mm_fallback", _replace_operator)
    when_imported(_MODULE, _follow_choice, is_required=False)


def _follow_choice(module: Any) -> None:
    if hasattr(module, "get_best_experts_implementation"):
        wrap(module, "get_best_experts_implementation", partial(_choose, module))


def _choose(module: Any, original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """Only few tokens in inference make the speed matter. Any other trace need not be made again for each card."""

    def choose_afresh() -> str:
        forget_results(module)
        return original(*args, **kwargs)

    return process.gpu.bandwidth_choice(choose_afresh)


def _replace_operator(module: Any) -> None:
    """Before Ampere it loops over the experts, and reads back how many tokens each one got."""
    REPLACED[torch.ops.transformers.grouped_mm_fallback.default] = partial(_multiply, module._grouped_mm_fallback)


def _multiply(loop: Callable[..., Tensor], tokens: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """The loop works on slices alone, so it makes no difference to memory that the first expert gets every token."""
    with values.unobserved():
        values.fill(offsets, len(tokens))
    return loop(tokens, weights, offsets)
