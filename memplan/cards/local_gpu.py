"""The GPUs that PyTorch would use on this machine, found without importing torch."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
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
    selection: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The environment in which a process sees this GPU and no other."""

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
    return next(iter(find_local_gpus()), None)


def find_local_gpus() -> list[LocalGpu]:
    """Those that the environment leaves visible, in its order."""
    return list(_nvidia_gpus()) or list(_amd_gpus())


def _visible(*variables: str) -> tuple[str, list[str] | None]:
    """The variable that counts, and the indexes or UUIDs in it up to the first that is invalid. None if it is unset."""
    variable = next((name for name in variables if name in os.environ), None)
    if variable is None:
        return variables[0], None
    names = (name.strip() for name in os.environ[variable].split(","))
    return variable, list(dict.fromkeys(takewhile(lambda name: name and not name.startswith("-"), names)))


def _nvidia_gpus() -> Iterator[LocalGpu]:
    variable, names = _visible("CUDA_VISIBLE_DEVICES")
    if names == []:
        return
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return
    # Left to itself, CUDA puts the fastest card first. Numbers that the user chose keep the meaning that they have.
    order = {} if names else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    try:
        for name in names or map(str, range(pynvml.nvmlDeviceGetCount())):
            if not (handle := _nvidia_handle(pynvml, name)):
                return
            gpu = _describe_nvidia(pynvml, handle, is_slice=name.startswith("MIG-"))
            yield replace(gpu, selection={variable: name, **order})
    except pynvml.NVMLError:
        return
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


def _amd_gpus() -> Iterator[LocalGpu]:
    variable, names = _visible("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    with suppress(OSError, ValueError, IndexError):
        nodes = sorted(_AMD_TOPOLOGY.iterdir(), key=lambda node: int(node.name))
        gpus = [(node, version) for node in nodes if (version := _property(node, "gfx_target_version"))]
        for name in map(str, range(len(gpus))) if names is None else names:
            node, version = gpus[int(name)]
            architecture = Architecture(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
            if capacity_bytes := _property(node / "mem_banks" / "0", "size_in_bytes"):
                yield LocalGpu(f"AMD {architecture.name}", architecture, capacity_bytes, {variable: name})


def _property(folder: Path, name: str) -> int:
    """The kernel lists one `name value` pair a line. A container may be refused the GPUs that it was not given."""
    with suppress(PermissionError):
        pairs = (line.split() for line in (folder / "properties").read_text().splitlines())
        return next((int(pair[1]) for pair in pairs if pair[:1] == [name]), 0)
    return 0
