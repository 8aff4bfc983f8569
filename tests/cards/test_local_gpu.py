import sys
from types import SimpleNamespace

import psutil
import pytest

from gpu_catalog import GIB, MIB, Architecture, load_catalog
from memplan.cards import local_gpu
from memplan.cards.cuda_devices import devices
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
    monkeypatch.setattr(local_gpu, "_from_cuda", lambda variable: None)
    return nvml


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
    assert find_local_gpu().card_in(load_catalog()).id == "mi210"
    (tmp_path / "drm" / "renderD0" / "device").mkdir(parents=True)
    (tmp_path / "drm" / "renderD0" / "device" / "product_name").write_text("AMD Instinct MI250X / MI250 OAM\n")
    monkeypatch.setattr(local_gpu, "_DRM", (tmp_path / "drm").rename(tmp_path.with_name(f"{tmp_path.name}-drm")))
    assert find_local_gpu().card_in(load_catalog()).id == "mi250x"


@pytest.mark.parametrize(("gigabytes", "card_id"), [(12, "rtx3080-12gb"), (20, "local")])
def test_a_card_of_a_known_name_but_another_size_is_not_taken_for_it(gigabytes, card_id):
    card = LocalGpu("NVIDIA GeForce RTX 3080", Architecture("sm_86"), gigabytes * GIB).card_in(load_catalog())
    assert (card.id, card.capacity_bytes, card.overhead_evidence) == (card_id, gigabytes * GIB, "assumed")


def test_cuda_is_asked_how_it_numbers_unlike_cards(two_nvidia_cards, monkeypatch):
    fastest = LocalGpu("NVIDIA L4", Architecture("sm_89"), 22 * GIB)
    monkeypatch.setattr(local_gpu, "_from_cuda", lambda variable: [fastest])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    assert find_local_gpu() == fastest
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert find_local_gpu().name == "Tesla T4"


def test_the_drivers_answers_are_read():
    def writing(value):
        return lambda answer, *arguments: setattr(answer._obj, "value", value(*arguments))

    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=writing(lambda: 1),
        cuDeviceGet=writing(lambda ordinal: ordinal),
        cuDeviceGetName=writing(lambda length, device: b"NVIDIA A30 MIG 1g.6gb"),
        cuDeviceGetAttribute=writing(lambda key, device: {75: 8, 76: 0}[key]),
        cuDeviceTotalMem_v2=writing(lambda device: 6 * GIB),
        cuDeviceGetUuid_v2=writing(lambda device: b"\x11" * 16),
    )
    assert devices(driver) == [("NVIDIA A30 MIG 1g.6gb", "sm_80", 6 * GIB, "MIG-11111111-1111-1111-1111-111111111111")]


def test_a_card_in_mig_mode_offers_only_a_slice(two_nvidia_cards, monkeypatch):
    two_nvidia_cards.nvmlDeviceGetMigMode = lambda card: [1, 1]
    two_nvidia_cards.nvmlDeviceGetMaxMigDeviceCount = lambda card: 7
    two_nvidia_cards.nvmlDeviceGetMigDeviceHandleByIndex = lambda card, index: ("L4 MIG 1g.6gb", None, 6000, "MIG-cc")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    found = find_local_gpu()
    assert (found.capacity_bytes, found.selection) == (5600 * MIB, {"CUDA_VISIBLE_DEVICES": "MIG-cc"})


def test_a_gpu_with_no_memory_of_its_own_has_the_hosts(two_nvidia_cards, monkeypatch):
    two_nvidia_cards.nvmlDeviceGetMemoryInfo = lambda card, version=1: [][0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert find_local_gpu().capacity_bytes == psutil.virtual_memory().total
