"""One call each of operators that few models use. Only their peaks are held to the recordings, and from below."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fft, linalg, nn
from torch.distributions import Categorical
from torch.nn.utils import parametrizations

from benchmarks.kernels import minor_operator_cases
from benchmarks.kernels.operator_cases import indices, values

_matrix = partial(values, 2000, 512)
_totals = partial(torch.zeros, 500, 512, device="cuda")
_complex = partial(values, dtype=torch.complex64)
_mask = partial(torch.ones, dtype=torch.bool, device="cuda")


def _images(layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    return values(12, 64, 48, 48, memory_format=layout)


def _volumes(layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    return values(4, 16, 24, 40, 40, memory_format=layout)


def _sequences(dtype: torch.dtype = torch.float32) -> Tensor:
    return values(24, 200, 256, dtype=dtype)


def _squares(count: int = 64, side: int = 128) -> Tensor:
    return values(count, side, side)


def _definite(count: int = 64, side: int = 128) -> Tensor:
    squares = _squares(count, side)
    return squares @ squares.mT + side * torch.eye(side, device="cuda")


def _penalty(model: nn.Module, batch: Tensor) -> Tensor:
    return torch.autograd.grad(model(batch).square().sum(), batch, create_graph=True)[0].square().sum()


_CALLS: dict[str, Callable[[], Any]] = {
    "rfft": lambda: fft.rfft(_sequences()),
    "rfft_dim1": lambda: fft.rfft(_sequences(), dim=1),
    "rfft_odd": lambda: fft.rfft(values(24, 200, 257)),
    "rfft_long": lambda: fft.rfft(values(8, 8, 65536)),
    "rfft_prime": lambda: fft.rfft(values(8, 8, 30011)),
    "rfft2": lambda: fft.rfft2(_images()),
    "rfft2_85": lambda: fft.rfft2(values(8, 32, 85, 85)),
    "rfft3": lambda: fft.rfftn(_volumes(), dim=(2, 3, 4)),
    "irfft": lambda: fft.irfft(_complex(24, 200, 129)),
    "irfft_dim1": lambda: fft.irfft(_complex(24, 129, 200), dim=1),
    "irfft2": lambda: fft.irfft2(_complex(12, 64, 48, 25)),
    "irfft_long": lambda: fft.irfft(_complex(8, 8, 32769)),
    "fft_real": lambda: fft.fft(_sequences()),
    "fft": lambda: fft.fft(_complex(24, 200, 256)),
    "fft_dim1": lambda: fft.fft(_complex(24, 200, 256), dim=1),
    "fft2": lambda: fft.fft2(_complex(12, 64, 48, 48)),
    "fft_long": lambda: fft.fft(_complex(8, 8, 65536)),
    "fft_prime": lambda: fft.fft(_complex(8, 8, 30011)),
    "stft": lambda: torch.stft(values(16, 64000), 400, 160, window=torch.ones(400).cuda(), return_complex=True).abs(),
    "complex_einsum": lambda: torch.einsum("bixy,ioxy->boxy", _complex(32, 32, 16, 16), _complex(32, 32, 16, 16)),
    "complex_abs": lambda: _complex(24, 200, 256).abs(),
    "cholesky": lambda: linalg.cholesky(_definite()),
    "inv": lambda: linalg.inv(_definite()),
    "solve": lambda: linalg.solve(_definite(), _squares()),
    "triangular": lambda: linalg.solve_triangular(_definite(), _squares(), upper=True),
    "slogdet": lambda: linalg.slogdet(_definite())[1],
    "qr": lambda: linalg.qr(_matrix()),
    "svd": lambda: linalg.svd(_matrix(), full_matrices=False)[1],
    "svd_batch": lambda: linalg.svd(_squares(512, 32))[1],
    "eigh": lambda: linalg.eigh(_definite(1, 1024))[0],
    "eigh_batch": lambda: linalg.eigh(_definite(512, 32))[0],
    "matrix_exp": lambda: linalg.matrix_exp(_squares() / 100),
    "pinv": lambda: linalg.pinv(_matrix()),
    "cholesky_big": lambda: linalg.cholesky(_definite(1, 2048)),
    "inv_big": lambda: linalg.inv(_definite(1, 2048)),
    "cdist": lambda: torch.cdist(values(8, 512, 64), values(8, 512, 64)),
    "cdist_l1": lambda: torch.cdist(values(8, 256, 64), values(8, 256, 64), p=1),
    "pdist": lambda: F.pdist(values(512, 64)),
    "cosine": lambda: F.cosine_similarity(_matrix(), _matrix()),
    "grid_sample": lambda: F.grid_sample(_images(), values(12, 96, 96, 2), align_corners=False),
    "grid_sample_cudnn": lambda: F.grid_sample(_images(), values(12, 96, 96, 2), align_corners=True),
    "grid_sample3d": lambda: F.grid_sample(_volumes(), values(4, 24, 40, 40, 3), align_corners=False),
    "affine_grid": lambda: F.affine_grid(values(12, 2, 3), [12, 3, 256, 256], align_corners=False),
    "trilinear": lambda: F.interpolate(_volumes(), scale_factor=2, mode="trilinear"),
    "trilinear_cl": lambda: F.interpolate(_volumes(torch.channels_last_3d), scale_factor=2, mode="trilinear"),
    "nearest3d": lambda: F.interpolate(_volumes(), scale_factor=2),
    "linear1d": lambda: F.interpolate(_sequences(), scale_factor=2, mode="linear"),
    "antialias": lambda: F.interpolate(_images(), scale_factor=0.5, mode="bilinear", antialias=True),
    "max_pool3d": lambda: F.max_pool3d(_volumes(), 2),
    "avg_pool3d": lambda: F.avg_pool3d(_volumes(), 2),
    "adaptive3d": lambda: F.adaptive_avg_pool3d(_volumes(), 5),
    "max_pool1d": lambda: F.max_pool1d(_sequences(), 2),
    "unpool": lambda: F.max_unpool2d(*F.max_pool2d(_images(), 2, return_indices=True), [2, 2]),
    "lrn": lambda: F.local_response_norm(_images(), 5),
    "instance3d": lambda: nn.InstanceNorm3d(16, affine=True).cuda()(_volumes()),
    "replicate": lambda: F.pad(_images(), (2, 2, 2, 2), "replicate"),
    "fold": lambda: F.fold(values(12, 576, 46 * 46), 48, 3),
    "window": lambda: _sequences().unfold(1, 8, 2).contiguous(),
    "bag_sum": lambda: F.embedding_bag(indices(2048, 40, end=20000), values(20000, 128), mode="sum"),
    "bag_max": lambda: F.embedding_bag(indices(2048, 40, end=20000), values(20000, 128), mode="max"),
    "bag_half": lambda: F.embedding_bag(indices(2048, 40, end=20000), values(20000, 128, dtype=torch.half), mode="sum"),
    "index_select": lambda: _matrix().index_select(0, indices(20000, end=2000)),
    "index_add": lambda: _totals().index_add(0, indices(2000, end=500), _matrix()),
    "scatter_add": lambda: _totals().scatter_add(0, indices(2000, 1, end=500).expand(-1, 512), _matrix()),
    "scatter_max": lambda: _totals().scatter_reduce(
        0, indices(2000, 1, end=500).expand(-1, 512), _matrix(), "amax", include_self=False
    ),
    "scatter_mean": lambda: _totals().scatter_reduce(0, indices(2000, 1, end=500).expand(-1, 512), _matrix(), "mean"),
    "index_reduce": lambda: _totals().index_reduce(0, indices(2000, end=500), _matrix(), "mean"),
    "index_copy": lambda: _matrix().index_copy(0, torch.arange(1000).cuda(), values(1000, 512)),
    "masked_scatter": lambda: _sequences().masked_scatter(_mask(24, 200, 1), _sequences()),
    "masked_select": lambda: _sequences().masked_select(_mask(24, 200, 256)),
    "mask_index": lambda: _sequences()[_mask(24, 200, 256)],
    "mask_assign": lambda: _sequences().clone().index_put_((_mask(24, 200, 256),), _sequences().flatten()),
    "take": lambda: _sequences().take(indices(10**6, end=10**6)),
    "repeat_interleave": lambda: _sequences().repeat_interleave(3, 1),
    "cat_mixed": lambda: torch.cat([_sequences(), _sequences(torch.half)], 1),
    "add_mixed": lambda: _sequences() + _sequences(torch.half),
    "median": lambda: _sequences().median(),
    "median_dim": lambda: _sequences().median(1),
    "kthvalue": lambda: _sequences().flatten().kthvalue(1000),
    "quantile": lambda: _sequences().flatten(1).quantile(0.9, dim=1),
    "argsort": lambda: _sequences().flatten().argsort(),
    "topk_long": lambda: _sequences().flatten().topk(500000),
    "unique": lambda: torch.arange(10**6).cuda().unique(return_inverse=True)[0],
    "nonzero": lambda: torch.ones(1000, 1000).cuda().nonzero(),
    "searchsorted": lambda: torch.searchsorted(_sequences().detach(), _sequences().detach().mT.contiguous().mT),
    "bincount": lambda: indices(10**6, end=10**5).bincount(minlength=10**5),
    "multinomial": lambda: _matrix().detach().abs().multinomial(5),
    "multinomial_one": lambda: _matrix().detach().abs().multinomial(1),
    "multinomial_replace": lambda: _matrix().detach().abs().multinomial(5, True),
    "randperm": lambda: torch.randperm(10**6).cuda(),
    "isin": lambda: torch.isin(indices(10**6, end=10**6), indices(10**4, end=10**6)),
    "cummax": lambda: _sequences().cummax(1),
    "logcumsumexp": lambda: _sequences().logcumsumexp(1),
    "prod": lambda: _sequences().prod(1),
    "max_dim": lambda: _sequences().max(1),
    "min_tall": lambda: values(32, 1024, 1024).detach().min(1),
    "argmax_tall": lambda: values(8, 2048, 1024).argmax(1),
    "amax_tall": lambda: values(32, 1024, 1024).detach().amax(1),
    "amax_tall_half": lambda: values(16, 4096, 512, dtype=torch.half).detach().amax(1),
    "topk_rows": lambda: values(32768, 1024).detach().topk(20),
    "cdist_points": lambda: torch.cdist(values(32, 1024, 3), values(32, 1024, 3), p=1),
    "max_all": lambda: _sequences().max(),
    "count_nonzero": lambda: _sequences().count_nonzero(1),
    "sum_bool": lambda: (_sequences() > 0).sum(),
    "renorm": lambda: _matrix().renorm(2, 0, 1),
    "cov": lambda: _matrix().cov(),
    "soft_labels": lambda: F.cross_entropy(_matrix(), _matrix().detach()),
    "smoothing": lambda: F.cross_entropy(_matrix(), indices(2000, end=512), label_smoothing=0.1),
    "kl": lambda: F.kl_div(_matrix(), _matrix().detach().abs(), reduction="batchmean"),
    "bce_weight": lambda: F.binary_cross_entropy_with_logits(
        _matrix(), _matrix().detach(), pos_weight=values(512).detach()
    ),
    "soft_margin": lambda: F.soft_margin_loss(_matrix(), _matrix().detach()),
    "triplet": lambda: F.triplet_margin_loss(_matrix(), _matrix(), _matrix()),
    "gumbel": lambda: F.gumbel_softmax(_matrix(), hard=True),
    "logsigmoid": lambda: F.logsigmoid(_sequences()),
    "glu": lambda: F.glu(_sequences()),
    "mish": lambda: F.mish(_sequences()),
    "rrelu": lambda: F.rrelu(_sequences(), training=True),
    "bilinear": lambda: nn.Bilinear(64, 64, 32).cuda()(values(2000, 64), values(2000, 64)),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(1024, 1024).cuda())(values(512, 1024)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(1024, 1024).cuda())(values(512, 1024)),
    "lstm_cell": lambda: nn.LSTMCell(512, 512).cuda()(_matrix()),
    "gru_cell": lambda: nn.GRUCell(512, 512).cuda()(_matrix()),
    "mha": lambda: nn.MultiheadAttention(256, 4, batch_first=True).cuda()(*[_sequences()] * 3),
    "broadcast_matmul": lambda: values(24, 1, 64, 64) @ values(1, 50, 64, 64),
    "int_mm": lambda: torch._int_mm(
        torch.ones(2048, 2048, dtype=torch.int8).cuda(), torch.ones(2048, 2048, dtype=torch.int8).cuda().T
    ),
    "penalty_conv": lambda: _penalty(
        nn.Sequential(nn.Conv2d(64, 64, 3), nn.LeakyReLU(), nn.Conv2d(64, 64, 3, 2)).cuda(), _images()
    ),
    "penalty_norm": lambda: _penalty(
        nn.Sequential(nn.BatchNorm2d(64), nn.GELU(), nn.GroupNorm(4, 64), nn.LayerNorm(48)).cuda(), _images()
    ),
    "penalty_mlp": lambda: _penalty(
        nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512)).cuda(), _matrix()
    ),
    "vmap": lambda: torch.func.vmap(torch.func.grad(lambda w, x: (x @ w).tanh().sum()), (None, 0))(
        values(256, 256).detach(), values(64, 16, 256).detach()
    ),
    "lstm_proj": lambda: nn.LSTM(256, 512, 2, proj_size=128).cuda()(values(50, 64, 256)),
    "bilinear2d": lambda: F.interpolate(_images(), scale_factor=2, mode="bilinear"),
    "gather": lambda: _sequences().gather(1, indices(24, 200, 256, end=200)),
    "conv_double": lambda: nn.Conv2d(64, 64, 3).cuda().double()(_images().double()),
    "max_norm": lambda: F.embedding(indices(64, 512, end=20000), values(20000, 128), max_norm=1.0),
    "to_host_slice": lambda: _sequences().detach()[:, :100].cpu(),
    "to_host_cast": lambda: _sequences().detach().to("cpu", torch.double),
    "from_host_nb": lambda: torch.ones(24, 200, 256, dtype=torch.double).to("cuda", torch.half, non_blocking=True),
    "from_host_cl": lambda: torch.ones(12, 64, 48, 48).to("cuda", memory_format=torch.channels_last),
    "copy_into_slice": lambda: _sequences().detach()[:, :100].copy_(torch.ones(24, 100, 256)),
    "bn1d": lambda: nn.BatchNorm1d(512).cuda()(values(20000, 512)),
    "pad_sequence": lambda: nn.utils.rnn.pad_sequence([values(1000 + i, 512) for i in range(4)]),
    "maximum": lambda: _sequences().maximum(_sequences()),
    "alpha_dropout": lambda: F.alpha_dropout(_sequences(), training=True),
    "channel_shuffle": lambda: F.channel_shuffle(_images(), 4),
    "bernoulli": lambda: _sequences().detach().sigmoid().bernoulli(),
    "normal": lambda: torch.normal(_sequences().detach(), _sequences().detach().abs()),
    "categorical": lambda: Categorical(logits=_matrix(), validate_args=False).sample(),
    "tensordot": lambda: torch.tensordot(_sequences(), _sequences(), ([0, 2], [0, 2])),
    "baddbmm": lambda: torch.baddbmm(values(24, 1, 200), _sequences(), _sequences().mT),
    "index2": lambda: _sequences()[indices(50000, end=24), indices(50000, end=200)],
    "index_put_add": lambda: _totals().index_put((indices(2000, end=500),), _matrix(), accumulate=True),
    "index_fill": lambda: _matrix().index_fill(0, indices(100, end=2000), 0.0),
    "mask_rows": lambda: _sequences()[_mask(24, 200)],
    "mask_fill_assign": lambda: _sequences().clone().index_put_((_mask(24, 200, 256),), torch.tensor(0.0)),
    "repeat_tensor": lambda: _matrix().repeat_interleave(torch.full((2000,), 3).cuda(), 0),
    "ctc": lambda: F.ctc_loss(
        values(400, 32, 64).log_softmax(2), indices(32, 100, end=63) + 1, *torch.tensor([[400] * 32, [100] * 32])
    ),
    "nll_weight": lambda: F.cross_entropy(
        _images(), indices(12, 48, 48, end=64), values(64).detach(), reduction="none"
    ),
    "multilabel": lambda: F.multilabel_soft_margin_loss(_matrix(), _matrix().detach()),
    "det3": lambda: linalg.det(values(200000, 3, 3)),
    "inv3": lambda: linalg.inv(values(200000, 3, 3)),
    "svd3": lambda: linalg.svd(values(100000, 3, 3))[1],
    "eigh3": lambda: linalg.eigh(_definite(10000, 3))[0],
    "eigh128": lambda: linalg.eigh(_definite(64, 128))[0],
    "qr_batch": lambda: linalg.qr(_squares()),
    "chol_solve": lambda: torch.cholesky_solve(_squares(), _definite()),
    "nuc": lambda: linalg.matrix_norm(_squares(16, 128), "nuc"),
    "fft_4096": lambda: fft.fft(_complex(16, 16, 4096)),
    "fft_3000": lambda: fft.rfft(values(16, 32, 3000)),
    "istft": lambda: torch.istft(_complex(16, 257, 400), 512, 128, window=torch.ones(512).cuda()),
    "bilinear_wide": lambda: nn.Bilinear(128, 256, 16).cuda()(values(500, 128), values(500, 256)),
    "nearest3d_cl": lambda: F.interpolate(_volumes(torch.channels_last_3d), scale_factor=2),
    "max_pool3d_cl": lambda: F.max_pool3d(_volumes(torch.channels_last_3d), 2),
    "avg_pool3d_cl": lambda: F.avg_pool3d(_volumes(torch.channels_last_3d), 2),
    "grid_cl": lambda: F.grid_sample(_images(torch.channels_last), values(12, 96, 96, 2), align_corners=False),
}


def _with_backward(call: Callable[[], Any]) -> None:
    output = call()
    output = output[0] if isinstance(output, tuple) else output
    if output.requires_grad:
        output.backward(torch.ones_like(output))


def _deterministically(call: Callable[[], Any]) -> None:
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        _with_backward(call)
    finally:
        torch.use_deterministic_algorithms(False)


def _without_cudnn(call: Callable[[], Any]) -> None:
    with torch.backends.cudnn.flags(enabled=False):
        _with_backward(call)


def _layers(kind: type[nn.LSTM | nn.GRU], dtype: torch.dtype = torch.float32) -> Any:
    return kind(512, 512, 2).to("cuda", dtype)(values(50, 512, 512, dtype=dtype))


def _unrolled(kind: Callable[[int, int], nn.Module], autocasts: bool) -> Tensor:
    cell = kind(256, 256).cuda()
    state = None
    outputs = []
    with torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
        for step in values(12, 512, 256):
            state = cell(step, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(outputs)


def _two_steps(name: str) -> None:
    weights = [values(1024, 1024) for _ in range(4)]
    optimizer = getattr(torch.optim, name)(weights, lr=1e-3)
    for _ in range(2):
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer.step()


_PROGRAMS: dict[str, Callable[[], None]] = {
    name: partial(_with_backward, call) for name, call in (_CALLS | minor_operator_cases.CALLS).items()
}
_PROGRAMS["conv_no_cudnn"] = partial(_without_cudnn, lambda: nn.Conv2d(64, 64, 3).cuda()(_images()))
for _name in ("index_select", "index_add", "scatter_add", "gather", "bilinear2d", "replicate"):
    _PROGRAMS[f"{_name}_deterministic"] = partial(_deterministically, _CALLS[_name])
for _kind in (nn.LSTM, nn.GRU):
    _PROGRAMS[f"{_kind.__name__}_no_cudnn"] = partial(_without_cudnn, partial(_layers, _kind))
    _PROGRAMS[f"{_kind.__name__}_bf16"] = partial(_with_backward, partial(_layers, _kind, torch.bfloat16))
for _cell, _autocasts in product((nn.LSTMCell, nn.GRUCell), (False, True)):
    _PROGRAMS[_cell.__name__ + "_bf16" * _autocasts] = partial(_with_backward, partial(_unrolled, _cell, _autocasts))
for _name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "Rprop"):
    _PROGRAMS[_name] = partial(_two_steps, _name)

CASES = {f"rare_{name}": program for name, program in _PROGRAMS.items()}
