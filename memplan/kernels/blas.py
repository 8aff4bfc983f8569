"""The workspace that cuBLAS keeps for each thread and stream, from the first matrix product on."""

import re
from typing import NamedTuple

from gpu_catalog import MIB, Architecture


class BlasWorkspace(NamedTuple):
    library: str
    """`blas`, or `blas_lt` for products with a fused bias."""

    def configured(self, setting: str) -> "BlasWorkspace | int":
        """CUBLAS_WORKSPACE_CONFIG lists `:KiB:count` pairs, which replace the card's own size."""
        pairs = re.findall(r":([0-9]+):([0-9]+)", setting) if self.library == "blas" else []
        return sum(int(size) * 1024 * int(count) for size, count in pairs) if pairs else self

    def size_bytes(self, architecture: Architecture) -> int:
        if architecture.is_amd:
            if self.library == "blas_lt":
                return 76 * MIB
            return (128 if architecture.capability in ((9, 4), (9, 5)) else 32) * MIB
        if self.library == "blas_lt":
            return MIB
        return 32 * MIB if architecture.capability >= (9, 0) else 8 * MIB + MIB // 8
