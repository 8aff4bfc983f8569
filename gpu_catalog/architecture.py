"""GPU architectures, named as their compilers name them: `sm_90`, `gfx942`."""

import re
from dataclasses import dataclass

_NAME = re.compile(r"sm_[1-9][0-9]{1,2}|gfx[1-9][0-9]{1,2}[0-9a-f]")
_AMD_WITHOUT_BF16 = ("gfx80", "gfx900", "gfx906", "gfx10")


@dataclass(frozen=True)
class Architecture:
    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise ValueError(f"an architecture is written like sm_86 or gfx90a, not {self.name!r}")

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def vendor(self) -> str:
        return "AMD" if self.is_amd else "NVIDIA"

    @property
    def capability(self) -> tuple[int, int]:
        """What `torch.cuda.get_device_capability` returns."""
        digits = self.name[3:-1] if self.is_amd else self.name[3:]
        return int(digits[:-1]), int(digits[-1])

    @property
    def precisions(self) -> tuple[str, ...]:
        """The number formats that the hardware computes in. Emulated bf16 does not count."""
        has_bf16 = not self.name.startswith(_AMD_WITHOUT_BF16) if self.is_amd else self.capability >= (8, 0)
        return ("fp32", "fp16", "bf16") if has_bf16 else ("fp32", "fp16")
