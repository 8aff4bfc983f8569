"""One small rule for each operator whose CUDA kernel uses memory differently from its meta kernel.

Each follows allocations recorded on a real GPU; `benchmarks/operator_cases.py` has the programs.
"""

from memplan.virtual.rules import (
    attention,
    convolution,
    detection,
    indexing,
    matmul,
    normalization,
    pointwise,
    reduction,
    spatial,
)

__all__ = [
    "attention",
    "convolution",
    "detection",
    "indexing",
    "matmul",
    "normalization",
    "pointwise",
    "reduction",
    "spatial",
]
