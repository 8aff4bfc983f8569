"""`fit --find`: a length, an image's side or a script's own size."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import memplan
from memplan import Workload
from memplan.search.size_axis import _on_curve

LLAMA = "hf:tests/data/configs/llama"


def assert_is_the_edge(found, name, value_at=lambda value: value, **card):
    """The recommendation is safe, the limit survives, and a little more is not safe."""
    values = found.value, found.max_value, found.max_value + 1
    workloads = [replace(found.workload, **{name: value_at(value)}) for value in values]
    verdicts = [memplan.estimate(workload, found.batch_size, found.gpu, **card).verdict for workload in workloads]
    assert found.fits and workloads[0] == found.workload and 0.8 * found.max_value < found.value <= found.max_value
    assert verdicts[0] == "fits" and verdicts[1] != "oom" and verdicts[2] != "fits"


@given(
    st.integers(1, 3),
    st.integers(1, 10**4),
    st.integers(0, 10**6),
    st.lists(st.integers(2, 9999), min_size=3, max_size=3, unique=True),
)
def test_two_points_give_a_power_or_a_line(power, factor, offset, values):
    first, second, wanted = values
    for size in (lambda value: factor * value**power, lambda value: factor * value + offset):
        assert _on_curve(first, second, wanted, size(first), size(second)) == pytest.approx(
            size(wanted), rel=1e-6, abs=1
        )


def test_the_longest_sequence_where_memory_is_quadratic():
    found = memplan.fit(Workload(LLAMA), "t4", allocator_cap="1GiB", find="seq-len", batch_size=4)
    assert_is_the_edge(found, "seq_len", allocator_cap="1GiB")


@pytest.mark.slow
def test_the_most_new_tokens():
    found = memplan.fit(Workload(LLAMA, seq_len=4), "t4", allocator_cap="2GiB", find="new-tokens", batch_size=512)
    assert found.workload.mode == "generate"
    assert_is_the_edge(found, "new_tokens", allocator_cap="2GiB")


def test_the_largest_image_keeps_its_proportions(cli, tmp_path):
    done = cli(f"fit resnet18 --input-shape 3,32,64 --find image-size -b 8 --gpu t4 --json --html {tmp_path}/page.html")
    found = json.loads(done.stdout)
    assert found["find"] == "image-size" and found["workload"]["input_shape"] == [
        3,
        found["value"] // 2,
        found["value"],
    ]
    assert 0.9 * found["available_bytes"] < found["peak_reserved_bytes"] and found["value"] <= found["max_value"]
    assert f"<b>{found['value']}</b>" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_the_context_is_named_when_it_decides(cli):
    done = cli(f"fit {LLAMA} --find seq-len --gpu t4")
    assert (
        done.returncode == 0
        and "Use --seq-len 1024 on t4." in done.stdout
        and "its context" in " ".join(done.stdout.split())
    )


class Patches(torch.nn.Conv2d):
    def forward(self, images):
        assert images.shape[-1] % 14 == 0
        return super().forward(images)


class Positions(torch.nn.Embedding):
    def forward(self, tokens):
        assert tokens.shape[1] <= 3000
        return super().forward(tokens)


def test_a_step_and_a_limit_are_learnt_from_what_the_model_refuses():
    found = memplan.fit(
        Workload(lambda: Patches(3, 64, 1), input_shape=(3, 56, 56)), "t4", find="image-size", batch_size=64
    )
    assert found.fits and found.value % 14 == found.max_value % 14 == 0 and "multiple of 14" in found.reason
    found = memplan.fit(Workload(lambda: Positions(50, 50)), "t4", find="seq-len")
    assert 2976 <= found.value == found.max_value <= 3000 and "job's own" in found.reason


def test_a_batch_that_fits_at_no_size_says_what_it_needs(cli):
    done = cli(f"fit {LLAMA} --find seq-len --gpu t4 --allocator-cap 64MiB --json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["value"], found["batch_size"]) == (1, 0, 0) and "seq-len 1 " in found["reason"]


@pytest.mark.slow
def test_a_scripts_own_size(cli, tmp_path):
    (tmp_path / "grid.py").write_text("import sys, torch\ntorch.empty(int(sys.argv[1]) ** 2, 4096, device='cuda')")
    done = cli("fit --find size --gpu t4 --margin 0 --json --", sys.executable, tmp_path / "grid.py", "{size}")
    found = json.loads(done.stdout)
    assert done.returncode == 0 and 0.95 < found["value"] ** 2 * 4096 * 4 / found["available_bytes"] < 1


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("resnet18 --find seq-len", "no seq-len"),
        (f"{LLAMA} --find image-size", "no image-size"),
        ("resnet18 --find width", "Choose from"),
        ("resnet18 --find size", "for a script"),
        ("resnet18 -b 4", "add --find"),
        (f"{LLAMA} --mode generate --find seq-len", "--new-tokens"),
        ("--find size -- python train.py", "{size}"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(cli, arguments, complaint):
    done = cli(f"fit --gpu t4 {arguments}")
    assert done.returncode == 2 and complaint in done.stderr
