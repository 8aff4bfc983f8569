"""Prints the GPUs as CUDA itself numbers and sizes them, as JSON. It runs as a script, and makes no context."""

import ctypes
import json
import sys
import uuid
from typing import Any

_CAPABILITY_ATTRIBUTES = (75, 76)


def devices(driver: Any) -> list[tuple[str, str, int, str]]:
    """Name, architecture, capacity in bytes, and what selects it in CUDA_VISIBLE_DEVICES."""

    def ask(function: str, answer: Any, *arguments: int) -> Any:
        if status := getattr(driver, function)(ctypes.byref(answer), *arguments):
            raise OSError(f"{function} failed with status {status}")
        return answer

    if status := driver.cuInit(0):
        raise OSError(f"cuInit failed with status {status}")
    found = []
    for ordinal in range(ask("cuDeviceGetCount", ctypes.c_int()).value):
        device = ask("cuDeviceGet", ctypes.c_int(), ordinal).value
        name = ask("cuDeviceGetName", ctypes.create_string_buffer(256), 256, device).value.decode()
        major, minor = (
            ask("cuDeviceGetAttribute", ctypes.c_int(), key, device).value for key in _CAPABILITY_ATTRIBUTES
        )
        capacity_bytes = ask("cuDeviceTotalMem_v2", ctypes.c_size_t(), device).value
        identity = uuid.UUID(bytes=ask("cuDeviceGetUuid_v2", ctypes.create_string_buffer(16), device).raw)
        found.append((name, f"sm_{major}{minor}", capacity_bytes, f"{'MIG' if ' MIG ' in name else 'GPU'}-{identity}"))
    return found


if __name__ == "__main__":
    print(json.dumps(devices(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))))
