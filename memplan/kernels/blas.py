"""The workspace that cuBLAS keeps for each thread and stream, from the first matrix product on."""

from typing import NamedTuple

from gpu_catalog import MIB, Architecture


class BlasWorkspace(NamedTuple):
    library: str
    """`blas`, or `blas_lt` for products with a fused bias."""

    def size_bytes(self, architecture: Architecture) -> int:
        if architecture.is_amd:
            if self.library == "blas_lt":
                return 76 * MIB
            return (128 if architecture.capability in ((9, 4), (9, 5)) else 32) * MIB
        if self.library == "blas_lt":
            return MIB
        return 32 * MIB if architecture.capability >= (9, 0) else 8 * MIB + MIB // 8
