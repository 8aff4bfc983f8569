"""The virtual GPU against allocations recorded on real GPUs. `benchmarks.kernels.compare` shows any difference."""

import gzip
import json
import re
import statistics
from pathlib import Path

import pytest
import torch

from benchmarks.kernels.history import first_difference, load_recordings, peak_bytes
from gpu_catalog import Architecture
from memplan.child.process import Child
from memplan.kernels import ConvolutionWorkspace, RecurrentWorkspace
from memplan.kernels.checked import checked_operators

RECORDINGS = load_recordings()
# The rules for these give the peak, and not every step on the way there.
APPROXIMATE = re.compile(
    r"(embedding|long_sort|bce|l1|mse|group_norm|adaptive_max_pool|batch_norm-bf16)-|timm:(levit|beit)|whisper"
)
RECURRENT = re.compile(r"(lstm|gru|rnn)_")
# Later releases of torch autocast rms_norm and give grouped queries the efficient kernel. The recorded one does not.
NOT_FOLLOWED = re.compile(r"autocast_rms_norm|attention_grouped-bf16-efficient")
# Known faults, each as the share of the real peak that is predicted. One that is mended leaves this table.
TOO_LOW = {
    # With too little work to fill the card, flash attention splits the keys and takes up to some 40 MiB for it.
    "attention_head192-bf16-flash": 0.88,
    "attention_head256-bf16-flash": 0.88,
}
# The most that these may be of the real peak.
TOO_HIGH = {
    "rare_prod": 2.2,
    "rare_qr": 1.65,
    "rare_bce_weight": 1.65,
    "rare_renorm": 1.6,
    "rare_eigh3": 1.5,
    "rare_trace": 1.5,
}


def test_only_recorded_operators_count_as_checked():
    recorded = {name for events in RECORDINGS.values() for _, operators in events for name in operators.split(" > ")}
    assert {"mm", "sort"} <= checked_operators() <= recorded


@pytest.fixture(scope="module")
def virtual():
    with Child({"CUDA_VISIBLE_DEVICES": ""}) as child:
        yield lambda name: child.call("benchmarks.kernels.compare:virtual_history", name, timeout_s=300)


@pytest.mark.parametrize("name", [name for name in RECORDINGS if not NOT_FOLLOWED.match(name)])
def test_the_virtual_gpu_allocates_what_the_real_one_did(virtual, name):
    real, found = RECORDINGS[name], virtual(name)
    share = peak_bytes(found) / peak_bytes(real)
    if name in TOO_LOW:
        assert share == pytest.approx(TOO_LOW[name], abs=0.01)
    elif RECURRENT.match(name):
        assert 0.95 <= share <= 1.13
    elif name.startswith("rare_"):
        assert 0.94 <= share <= TOO_HIGH.get(name, 1.35)
    elif APPROXIMATE.match(name):
        assert share == pytest.approx(1, abs=0.01)
    else:
        assert first_difference(real, found) is None


def test_all_recordings_are_here():
    assert len(RECORDINGS) >= 943 and RECORDINGS.keys() >= {*TOO_LOW, *TOO_HIGH}


def test_convolution_rules_match_most_of_a_recorded_sweep():
    """A workspace counts as matched within 15% of the size of the convolution's input and output."""
    rows = json.loads(gzip.decompress((Path(__file__).parents[1] / "data" / "convolutions.json.gz").read_bytes()))[
        "rows"
    ]
    errors = []
    for *geometry, measured_bytes in rows:
        shape = ConvolutionWorkspace(*geometry)
        pixels = shape.in_channels * shape.in_pixels + shape.out_channels * shape.out_pixels
        errors.append(
            (shape.size_bytes(Architecture("sm_90")) - measured_bytes) / (shape.batch * shape.element_bytes * pixels)
        )
    assert sum(abs(error) <= 0.15 for error in errors) / len(errors) > 0.8
    assert sum(error < -0.15 for error in errors) / len(errors) < 0.08


@pytest.mark.parametrize(
    ("in_channels", "side", "is_transposed"),
    [(192, 56, False), (288, 56, True), (336, 56, False), (384, 56, True), (384, 28, False)],
)
def test_pointwise_convolutions_to_192_channels_as_a_recorded_run_had_them(in_channels, side, is_transposed):
    shape = ConvolutionWorkspace("forward", 2, False, 2, 49, in_channels, 192, 1, side**2, side**2, 1, 1)
    assert shape.size_bytes(Architecture("sm_90")) == pytest.approx(shape.operand_bytes * is_transposed, rel=0.01)


def test_no_recurrent_workspace_of_a_recorded_sweep_is_predicted_too_low():
    shares = []
    for row in json.loads(gzip.decompress((Path(__file__).parents[1] / "data" / "recurrent.json.gz").read_bytes())):
        *_, measured_bytes = row.pop("allocations")[: -1 if row["trains"] else None]
        cell = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU, "plain": torch.nn.RNN}[row["cell"]]
        placed = {"device": "meta", "dtype": getattr(torch, row["dtype"])}
        layer = cell(row["width"], row["hidden"], row["layers"], bidirectional=row["directions"] == 2, **placed)
        weight_bytes = sum(weight.nbytes for weight in layer.parameters())
        workspace = RecurrentWorkspace(tokens=row.pop("steps") * row["batch"], weight_bytes=weight_bytes, **row)
        shares.append(workspace.size_bytes(Architecture("sm_90")) / measured_bytes)
    assert len(shares) > 2000 and min(shares) >= 0.98 and statistics.median(shares) < 1.01 and max(shares) < 1.7


def test_groups_of_24_channels_are_copied_padded_to_32():
    shape = ConvolutionWorkspace("forward", 4, True, 2, 192, 72, 72, 3, 112**2, 56**2, 9, 2, padding=1, kernel_width=3)
    assert shape.size_bytes(Architecture("sm_90")) == pytest.approx(shape.operand_bytes * 4 / 3, rel=0.01)
