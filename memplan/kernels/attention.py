"""Which fused attention kernels PyTorch has for an architecture."""

from dataclasses import dataclass

from gpu_catalog import Architecture

# PyTorch's ROCm builds switch them on by default only for these.
_AMD_WITH_FUSED_KERNELS = ("gfx90a", "gfx942", "gfx950")


@dataclass(frozen=True)
class AttentionKernels:
    """The largest head size that each kernel takes, 0 where it is missing. Equal values make equal traces."""

    cudnn_head_size: int = 0
    flash_head_size: int = 0
    flash_training_head_size: int = 0
    efficient_head_size: int = 0
    efficient_alignment_bytes: tuple[int, int] = (16, 16)
    """What a head's bytes must be a multiple of, in half and in single precision."""
    is_amd: bool = False

    @classmethod
    def of(cls, architecture: Architecture) -> "AttentionKernels":
        if architecture.is_amd:
            return cls(0, 256, 256, 256, is_amd=True) if architecture.name in _AMD_WITH_FUSED_KERNELS else cls()
        major, minor = architecture.capability
        if major < 8:
            return cls(efficient_head_size=2**16, efficient_alignment_bytes=(16 if major == 7 else 2, 4))
        has_less_shared_memory = major == 12 or (major == 8 and minor >= 6)
        return cls(
            # Elsewhere cuDNN's kernel comes after the math one, and so is never chosen.
            cudnn_head_size={9: 256, 10: 128}.get(major, 0),
            flash_head_size=256,
            flash_training_head_size=192 if has_less_shared_memory else 256,
            efficient_head_size=2**16,
        )


_ONE_OF_EACH = ("sm_60", "sm_70", "sm_80", "sm_86", "sm_90", "sm_100", "gfx90a", "gfx1100")
EVERY_SET_OF_KERNELS = frozenset(AttentionKernels.of(Architecture(name)) for name in _ONE_OF_EACH)
