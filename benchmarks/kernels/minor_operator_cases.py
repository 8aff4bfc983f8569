"""Calls of small operators that models use in passing: checks of masks, activations, copies and random fills."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

from benchmarks.kernels.operator_cases import indices, values

_sequences = partial(values, 24, 200, 256)
_images = partial(values, 12, 64, 48, 48)
_volumes = partial(values, 4, 16, 24, 40, 40)
_scores = partial(values, 2000, 512)
_short_rows = partial(values, 400_000, 8)
_totals = partial(torch.zeros, 500, 512, device="cuda")


def _data() -> torch.Tensor:
    """For calls whose own temporaries a backward pass would hide."""
    return _scores().detach()


def _positive() -> torch.Tensor:
    return _scores().detach().abs_().add_(1).requires_grad_()


def _gradients(dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    """Many small ones and an embedding's, as a language model has."""
    sizes = [4096] * 899 + [12_000_000]
    return [torch.ones(size, dtype=dtype, device="cuda") for size in sizes]


def _few() -> list[torch.Tensor]:
    return [_data() for _ in range(3)]


def _scales(count: int = 1) -> torch.Tensor:
    return torch.full((count,), 0.1, device="cuda")


def _zero_points(count: int = 1, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.zeros(count, dtype=dtype, device="cuda")


def _learnable(count: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    """Return scales and zero points that are trained."""
    return _scales(count).requires_grad_(), _zero_points(count, torch.float32).requires_grad_()


def _fused_adagrad() -> torch.Tensor:
    weights = _few()
    steps = [torch.ones((), device="cuda") for _ in weights]
    settings: dict[str, Any] = {"lr": 0.1, "lr_decay": 0.0, "weight_decay": 0.0, "eps": 1e-9, "maximize": False}
    torch._fused_adagrad_(weights, _few(), _few(), steps, **settings)
    return weights[0]


CALLS: dict[str, Callable[[], Any]] = {
    "all": lambda: (_short_rows() > 0).all(1),
    "all_of_floats": lambda: _short_rows().all(1),
    "all_whole": lambda: (_sequences() > 0).mT.all(),
    "any": lambda: (_short_rows() > 0).any(1),
    "any_of_floats": lambda: _short_rows().any(1),
    "aminmax": lambda: _short_rows().detach().aminmax(dim=1),
    "nansum": lambda: _short_rows().nansum(1),
    "nanmedian": lambda: _sequences().nanmedian(),
    "nanmedian_dim": lambda: _short_rows().nanmedian(1),
    "kthvalue_dim": lambda: _short_rows().kthvalue(3, 1),
    "mode": lambda: _short_rows().mode(1),
    "cummin": lambda: _sequences().cummin(1),
    "dist": lambda: torch.dist(_sequences(), _sequences()),
    "histc": lambda: indices(10**6, end=10**5).int().histc(10**5, 0, 10**5 - 1),
    "histc_floats": lambda: _sequences().detach().histc(10**5),
    "floor_divide": lambda: indices(10**6, end=10**5) // 8,
    "repeat": lambda: _sequences().repeat(1, 2, 2),
    "repeat_new_axis": lambda: _scores().mT.repeat(3, 1, 1),
    "isinf": lambda: _data().isinf(),
    "equal": lambda: torch.tensor(_data().equal(_data())),
    "allclose": lambda: torch.tensor(_data().allclose(_data())),
    "allclose_half": lambda: torch.tensor(torch.allclose(*values(2, 2000, 512, dtype=torch.half).detach())),
    "ldexp": lambda: _data().ldexp(_data()),
    "dist_alone": lambda: _data().dist(_data()),
    "soft_margin_alone": lambda: F.soft_margin_loss(_data(), _data()),
    "scatter_mean_alone": lambda: _totals().scatter_reduce(
        0, indices(2000, 1, end=500).expand(-1, 512), _data(), "mean"
    ),
    "index_mean_alone": lambda: _totals().index_reduce(0, indices(2000, end=500), _data(), "mean"),
    "unpool_transposed": lambda: F.max_unpool2d(_images().detach().mT, indices(12, 64, 48, 48, end=96**2).mT, [2, 2]),
    "adaptive_pool_alone": lambda: F.adaptive_avg_pool2d(_images().detach().mT, 20),
    "to_host_cast_nb": lambda: _data().to("cpu", torch.double, non_blocking=True),
    "copy_to_host_cast_nb": lambda: torch.empty(2000, 512, dtype=torch.double).copy_(_data(), non_blocking=True),
    "uniform": lambda: _data().uniform_(),
    "exponential": lambda: _data().exponential_(),
    "rand": lambda: torch.rand(2000, 512, device="cuda"),
    "rand_like": lambda: torch.rand_like(_scores()),
    "randn_like": lambda: torch.randn_like(_scores()),
    "randint_like": lambda: torch.randint_like(_scores(), 5),
    "linspace": lambda: torch.linspace(0, 1, 10**6, device="cuda"),
    "triu_indices": lambda: torch.triu_indices(1000, 1000, device="cuda"),
    "tril_indices": lambda: torch.tril_indices(1000, 1000, device="cuda"),
    "softplus": lambda: F.softplus(_sequences()),
    "relu6": lambda: F.relu6(_sequences()),
    "hardsigmoid": lambda: F.hardsigmoid(_sequences()),
    "elu": lambda: F.elu(_sequences()),
    "softshrink": lambda: F.softshrink(_sequences()),
    "huber": lambda: F.huber_loss(_scores(), _scores().detach()),
    "probabilities": lambda: F.binary_cross_entropy(_scores().sigmoid(), _scores().detach().sigmoid()),
    "multi_margin": lambda: F.multi_margin_loss(_scores(), indices(2000, end=512)),
    "polar": lambda: torch.polar(_sequences(), _sequences()),
    "complex": lambda: torch.complex(_sequences(), _sequences()),
    "cross": lambda: torch.linalg.cross(values(400_000, 3), values(400_000, 3)),
    "rot90": lambda: _images().rot90(1, (2, 3)),
    "diagonal": lambda: values(512, 200, 200).diagonal(dim1=1, dim2=2),
    "block_diag": lambda: torch.block_diag(_scores(), _scores()),
    "put": lambda: _sequences().put(indices(10**5, end=10**6), values(10**5), accumulate=True),
    "slice_scatter": lambda: _sequences().slice_scatter(values(24, 100, 256), 1, 0, 100),
    "select_scatter": lambda: _sequences().select_scatter(values(24, 256), 1, 0),
    "adaptive_pool": lambda: F.adaptive_avg_pool2d(_images(), 20),
    "adaptive_pool_transposed": lambda: F.adaptive_avg_pool2d(_images().mT, 20),
    "adaptive_pool3d": lambda: F.adaptive_avg_pool3d(_volumes(), 20),
    "adaptive_max_pool3d": lambda: F.adaptive_max_pool3d(_volumes(), 20),
    "nearest1d": lambda: F.interpolate(_sequences(), scale_factor=2),
    "nearest_exact": lambda: F.interpolate(_images(), scale_factor=2, mode="nearest-exact"),
    "nearest_exact3d": lambda: F.interpolate(_volumes(), scale_factor=2, mode="nearest-exact"),
    "replicate1d": lambda: F.pad(_sequences(), (2, 2), "replicate"),
    "replicate3d": lambda: F.pad(_volumes(), (1,) * 6, "replicate"),
    "reflect3d": lambda: F.pad(_volumes(), (1,) * 6, "reflect"),
    "norms": lambda: torch._foreach_norm(_gradients()),
    "norms_bf16": lambda: torch._foreach_norm(_gradients(torch.bfloat16)),
    "norms_widened": lambda: torch._foreach_norm(_gradients(torch.bfloat16), 2, torch.float32),
    "norms_infinite": lambda: torch._foreach_norm(_gradients(), float("inf")),
    "norms_cubic": lambda: torch._foreach_norm(_gradients(), 3),
    "largest_of_each": lambda: torch._foreach_max(_gradients()),
    "each_negated": lambda: torch._foreach_neg(_few()),
    "each_squared": lambda: torch._foreach_pow(_few(), 2),
    "each_divided": lambda: torch._foreach_div(_few(), _few()),
    "each_addcmul": lambda: torch._foreach_addcmul(_few(), _few(), _few()),
    "each_addcdiv": lambda: torch._foreach_addcdiv(_few(), _few(), _few()),
    "each_maximum": lambda: torch._foreach_maximum(_few(), _few()),
    "each_lerp": lambda: torch._foreach_lerp(_few(), _few(), 0.5),
    "fused_adagrad": _fused_adagrad,
    "beta": lambda: torch.distributions.Beta(_positive(), _positive(), validate_args=False).rsample(),
    "dirichlet": lambda: torch.distributions.Dirichlet(_positive(), validate_args=False).rsample(),
    "dirichlet_alone": lambda: torch._sample_dirichlet(_positive().detach()),
    "gamma": lambda: torch.distributions.Gamma(_positive(), 1.0, validate_args=False).rsample(),
    "binomial": lambda: torch.binomial(_positive().detach().round_(), _data().sigmoid_()),
    "poisson": lambda: torch.poisson(_positive().detach()),
    "rounded": lambda: torch.fake_quantize_per_tensor_affine(_sequences(), 0.1, 0, -128, 127),
    "rounded_by_tensors": lambda: torch.fake_quantize_per_tensor_affine(_sequences(), _scales(), _zero_points(), 0, 9),
    "rounded_by_channel": lambda: torch.fake_quantize_per_channel_affine(
        _images(), _scales(64), _zero_points(64), 1, -128, 127
    ),
    "rounded_learnably": lambda: torch._fake_quantize_learnable_per_tensor_affine(_sequences(), *_learnable(), 0, 9),
    "rounded_learnably_by_channel": lambda: torch._fake_quantize_learnable_per_channel_affine(
        _images(), *_learnable(64), 1, -128, 127
    ),
    "observed": lambda: FusedMovingAvgObsFakeQuantize().cuda()(_sequences()),
    "bicubic_antialiased": lambda: F.interpolate(_images(), scale_factor=0.5, mode="bicubic", antialias=True),
    "diag": lambda: values(1000, 1000).diag().diag(),
    "diagonal_copy": lambda: torch.diagonal_copy(values(10**5, 4, 4), dim1=1, dim2=2),
    "trace": lambda: values(1000, 1000).trace(),
    "hann_window": lambda: torch.hann_window(10**6, device="cuda"),
    "hamming_window": lambda: torch.hamming_window(10**6, device="cuda"),
    "logspace": lambda: torch.logspace(0, 1, 10**6, device="cuda"),
    "multilabel_margin": lambda: F.multilabel_margin_loss(_scores(), indices(2000, 512, end=512)),
}
