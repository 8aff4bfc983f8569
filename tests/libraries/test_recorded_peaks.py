"""Small jobs on each outside library, against their peaks on an H100."""

import json

import pytest

from benchmarks.libraries import PROGRAMS, RECORDINGS
from tests.support.scripts import run

RECORDED = json.loads(RECORDINGS.read_text())
CLOSE = 0.975, 1.025
# The least and the most that is predicted, as a share of the real peak. docs/libraries.md says why.
NOT_CLOSE = {
    "flex_compiled": (0.3, 1),
    "flex_eager": (1, 1.1),
    "fsdp1_offloaded": (1, 1.4),
    # On a real GPU the compiled job before it drops cuBLAS's 33 MiB, so this one's recording has them again.
    "generate_offloaded": (0.79, 0.81),
    "generate_static_compiled": (0.9, 1),
    "optimizer_torchao_8bit": (1, 1.25),
    **dict.fromkeys(("pipeline_gpipe", "pipeline_one_each_way"), (0.92, 1)),
    **dict.fromkeys(("sparse_product_unsorted", "sparse_product_coalesced", "sparse_product_by_rows"), (1, 1.1)),
    "sparse_softmax": (1, 1.05),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_job_peaks_as_on_a_real_gpu(cli, tmp_path, name):
    code, found, errors = run(cli, PROGRAMS[name], "--gpu h100-80gb --follow 600 --keep-files", tmp_path / "peaks.json")
    assert code == 0, found["reason"] if found else errors
    peaks = json.loads((tmp_path / "peaks.json").read_text())
    assert peaks.keys() == RECORDED[name].keys()
    assert not {job: error for job, error in peaks.items() if isinstance(error, str)}
    shares = {job: peaks[job] / real for job, real in RECORDED[name].items()}
    bounds = {job: NOT_CLOSE.get(job, CLOSE) for job in shares}
    assert not {job: share for job, share in shares.items() if not bounds[job][0] <= share <= bounds[job][1]}
