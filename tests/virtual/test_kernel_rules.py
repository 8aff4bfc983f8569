"""The virtual GPU against allocations recorded on an H100. `benchmarks.kernels.compare` shows any difference."""

import gzip
import json
import re
from pathlib import Path

import pytest

from benchmarks.kernels.history import first_difference, load_recordings, peak_bytes
from gpu_catalog import MIB, Architecture
from memplan.child import Child
from memplan.kernels import ConvolutionWorkspace

RECORDINGS = load_recordings()
# The rules for these give the peak, and not every step on the way there.
APPROXIMATE = re.compile(
    r"(embedding|long_sort|bce|l1|mse|group_norm|adaptive_max_pool|batch_norm-bf16)-|timm:(levit|beit)|whisper"
)
RECURRENT = re.compile(r"(lstm|gru|rnn)_")
# Later releases of torch autocast rms_norm, and the recorded one does not. With too little work to fill the card, flash
# attention splits the keys and takes up to some 40 MiB for it, which has no rule.
NOT_FOLLOWED = re.compile(r"autocast_rms_norm|attention_head(192|256)-bf16-flash")


@pytest.fixture(scope="module")
def virtual():
    with Child({"CUDA_VISIBLE_DEVICES": ""}) as child:
        yield lambda name: child.call("benchmarks.kernels.compare:virtual_history", name, timeout_s=300)


@pytest.mark.parametrize("name", [name for name in RECORDINGS if not NOT_FOLLOWED.match(name)])
def test_the_virtual_gpu_allocates_what_the_real_one_did(virtual, name):
    real, found = RECORDINGS[name], virtual(name)
    if RECURRENT.match(name):
        assert peak_bytes(real) * 0.95 - 32 * MIB <= peak_bytes(found) <= peak_bytes(real) * 1.6 + 32 * MIB
    elif name.startswith("rare_"):
        assert peak_bytes(real) * 0.93 <= peak_bytes(found) <= peak_bytes(real) * 2.2
    elif APPROXIMATE.match(name):
        assert peak_bytes(found) == pytest.approx(peak_bytes(real), rel=0.01)
    else:
        assert first_difference(real, found) is None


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
