"""The GPU that PyTorch would use on this machine, found without importing torch."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpu_catalog import Architecture, Card, Catalog, Evidence, generic_card

_AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
# Cards of one name differ by a few percent with the driver and with error correction.
_SAME_CARD_TOLERANCE = 0.08


@dataclass(frozen=True)
class LocalGpu:
    name: str
    architecture: Architecture
    capacity_bytes: int

    def card_in(self, catalog: Catalog) -> Card:
        """Its catalog entry, or a generic one, with the capacity that this very card has."""
        known = catalog.get(self.name)
        if known is None or not self.is_a(known):
            known = replace(generic_card(0), id="local", name=self.name, architecture=self.architecture, precisions=())
        return replace(known, capacity_bytes=self.capacity_bytes, capacity_evidence=Evidence.MEASURED)

    def is_a(self, card: Card) -> bool:
        is_same_size = abs(card.capacity_bytes / self.capacity_bytes - 1) < _SAME_CARD_TOLERANCE
        return card.architecture == self.architecture and is_same_size


def find_local_gpu() -> LocalGpu | None:
    return _nvidia_gpu() or _amd_gpu()


def _first_visible(*variables: str) -> str:
    """An index or a UUID. Empty if the environment hides every GPU."""
    first = next((os.environ[name] for name in variables if name in os.environ), "0").split(",")[0].strip()
    return "" if first.startswith("-") else first


def _nvidia_gpu() -> LocalGpu | None:
    visible = _first_visible("CUDA_VISIBLE_DEVICES")
    if not visible:
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        handle = _nvidia_handle(pynvml, visible)
        return _describe_nvidia(pynvml, handle, is_slice=visible.startswith("MIG-")) if handle else None
    except pynvml.NVMLError:
        return None
    finally:
        pynvml.nvmlShutdown()


def _nvidia_handle(nvml: Any, visible: str) -> Any:
    if visible.isdecimal():
        return nvml.nvmlDeviceGetHandleByIndex(int(visible))
    if visible.startswith("MIG-"):
        return nvml.nvmlDeviceGetHandleByUUID(visible)
    handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    return next((handle for handle in handles if nvml.nvmlDeviceGetUUID(handle).startswith(visible)), None)


def _describe_nvidia(nvml: Any, handle: Any, *, is_slice: bool) -> LocalGpu:
    whole_card = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if is_slice else handle
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(whole_card)
    capacity_bytes = nvml.nvmlDeviceGetMemoryInfo(handle).total
    with suppress(nvml.NVMLError):  # older drivers do not say what they keep for themselves
        capacity_bytes -= nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2).reserved
    return LocalGpu(nvml.nvmlDeviceGetName(handle), Architecture(f"sm_{major}{minor}"), capacity_bytes)


def _amd_gpu() -> LocalGpu | None:
    visible = _first_visible("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    try:
        nodes = sorted(_AMD_TOPOLOGY.iterdir(), key=lambda node: int(node.name))
        gpus = [(node, version) for node in nodes if (version := _property(node, "gfx_target_version"))]
        node, version = gpus[int(visible)]
        architecture = Architecture(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
        capacity_bytes = _property(node / "mem_banks" / "0", "size_in_bytes")
    except (OSError, ValueError, IndexError):
        return None
    return LocalGpu(f"AMD {architecture.name}", architecture, capacity_bytes) if capacity_bytes else None


def _property(folder: Path, name: str) -> int:
    """The kernel lists one `name value` pair a line. A container may be refused the GPUs that it was not given."""
    with suppress(PermissionError):
        pairs = (line.split() for line in (folder / "properties").read_text().splitlines())
        return next((int(pair[1]) for pair in pairs if pair[:1] == [name]), 0)
    return 0
