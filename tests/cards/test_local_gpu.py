import sys
from types import SimpleNamespace

import pytest

from gpu_catalog import GIB, MIB, Architecture, load_catalog
from memplan.cards import local_gpu
from memplan.cards.local_gpu import LocalGpu, find_local_gpu


@pytest.fixture
def two_nvidia_cards(monkeypatch):
    cards = [("Tesla T4", (7, 5), 15360, "GPU-aaaa"), ("NVIDIA L4", (8, 9), 23034, "GPU-bbbb")]
    nvml = SimpleNamespace(
        NVMLError=IndexError,
        nvmlMemory_v2=2,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=cards.__getitem__,
        nvmlDeviceGetName=lambda card: card[0],
        nvmlDeviceGetCudaComputeCapability=lambda card: card[1],
        nvmlDeviceGetMemoryInfo=lambda card, version=1: SimpleNamespace(total=card[2] * MIB, reserved=400 * MIB),
        nvmlDeviceGetUUID=lambda card: card[3],
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)


@pytest.mark.parametrize(
    ("visible", "name"),
    [("0", "Tesla T4"), ("1,0", "NVIDIA L4"), ("GPU-bb", "NVIDIA L4"), ("", None), ("-1", None), ("7", None)],
)
def test_cuda_visible_devices_is_honoured(two_nvidia_cards, monkeypatch, visible, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert getattr(find_local_gpu(), "name", None) == name


def test_the_local_card_is_marked_and_is_the_default(two_nvidia_cards, monkeypatch, cli):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert find_local_gpu().capacity_bytes == (15360 - 400) * MIB
    assert "t4 (local)" in cli("gpus").stdout
    assert "FITS on t4" in cli("estimate resnet18 --batch-size 8").stdout


def test_an_amd_card_is_read_from_the_kernels_topology(tmp_path, monkeypatch):
    for node, version in enumerate([0, 90010]):
        (tmp_path / str(node) / "mem_banks" / "0").mkdir(parents=True)
        (tmp_path / str(node) / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
        (tmp_path / str(node) / "mem_banks" / "0" / "properties").write_text(f"size_in_bytes {64 * GIB}\n")
    monkeypatch.setattr(local_gpu, "_AMD_TOPOLOGY", tmp_path)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    assert find_local_gpu() == LocalGpu("AMD gfx90a", Architecture("gfx90a"), 64 * GIB)


def test_a_card_of_a_known_name_but_another_size_is_not_taken_for_it():
    card = LocalGpu("NVIDIA GeForce RTX 3080", Architecture("sm_86"), 12 * GIB).card_in(load_catalog())
    assert (card.id, card.capacity_bytes, card.overhead_evidence) == ("local", 12 * GIB, "assumed")
