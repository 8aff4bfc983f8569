"""The workspace of the plan that cuDNN tries first for a convolution.

cuDNN's choice is a closed heuristic, so these rules give the usual size for each class of shape in a sweep on an
H100. A plan whose workspace cannot be had gives way to one that needs none.
"""

import math
import random
from typing import NamedTuple

from gpu_catalog import MIB, Architecture

_TENSOR_CORE_ALIGNMENT_BYTES = 16
_FEWEST_ORDINARY_CHANNELS = 8


class ConvolutionWorkspace(NamedTuple):
    direction: str
    """`forward`, or the gradient of the `data` or of the `weight`."""
    element_bytes: int
    channels_last: bool
    rank: int
    batch: int
    in_channels: int
    out_channels: int
    groups: int
    in_pixels: int
    out_pixels: int
    taps: int
    """The kernel's size: 9 for 3x3."""
    stride: int

    def size_bytes(self, architecture: Architecture) -> int:
        if self.groups > 1 and self.groups == self.in_channels:
            return self._depthwise()
        if self.in_channels < _FEWEST_ORDINARY_CHANNELS:
            return self._first_layer()
        if self.channels_last:
            return self._channels_last()
        if self.taps == 1 and self.stride == 1 and self.groups == 1 and self.rank < 3:
            return self._pointwise()
        return self._transposing()

    @property
    def operand_bytes(self) -> int:
        return self._input_bytes() + self._output_bytes()

    def rival_bytes(self, architecture: Architecture, rival: int) -> int:
        """The size in one of many worlds in which cuDNN chooses otherwise. The same for every batch size and run.

        The size matters even though the workspace is optional: its segment is cached, and a smaller tensor that
        later lands in it pins all of it. The odds are those of a miss in the sweep, rounded up.
        """
        usual, chance = self.size_bytes(architecture), random.Random(f"{rival} {self._replace(batch=0)}")
        if self.groups == 1 and self.in_channels < _FEWEST_ORDINARY_CHANNELS and (usual or self.taps >= 16):
            padded = chance.choice([0, *(self._input_bytes(channels) for channels in (self.in_channels, 4, 8))])
            return padded + chance.choice([0, 0, 1, 1, 2]) * self._output_bytes() if chance.random() < 0.8 else usual
        is_regular = self.channels_last or self.taps == 1 or self.groups == self.in_channels
        if chance.random() < (0.1 if is_regular else 0.35):
            return chance.choice([0, self._input_bytes(), self.operand_bytes + self._weight_bytes()])
        return usual

    def _transposing(self) -> int:
        """Tensor cores want channels last, so every operand is copied into that layout."""
        copies = self.operand_bytes + self._weight_bytes()
        # With few products for each output, the plan that writes its output directly wins.
        is_shallow = self.in_channels * self.taps <= (288 if self.taps == 1 else 576) and self.out_channels >= 96
        if self.direction == "forward" and not self._is_half and self.groups == 1 and is_shallow:
            return copies - self._output_bytes()
        return copies + self._partial_sums_bytes()

    def _pointwise(self) -> int:
        """A plain matrix product, unless the image is small and the layer wide."""
        width, is_odd = math.isqrt(self.in_channels * self.out_channels), self.in_pixels % 2 == 1
        if self.direction == "weight":
            is_small = self.in_pixels < 300 and width >= (200 if self._is_half or is_odd else 320)
            if is_small or (self._is_half and is_odd and self.in_pixels < 2000 and width >= 300):
                return self._transposing()
            return self.batch * self._weight_bytes()  # one gradient for each sample, summed afterwards
        is_forward = self.direction == "forward"
        if self._is_half and is_odd:  # rows of an odd length are not aligned for tensor cores, however long they are
            return self._transposing() if width >= (270 if is_forward else 400) else 0
        # Outputs that half fill a tile of 128 make the plain product wasteful. Seen only on large, deep inputs.
        wastes_tile = self.out_channels > 128 and self.out_channels % 128 == 64 and self.in_channels % 32 == 0
        if self._is_half and is_forward and wastes_tile and self.in_channels > 256 and self.in_pixels > 3000:
            return self._transposing()
        least_width = 850 if not self._is_half else 350 if is_forward and self.in_pixels % 8 else 700
        return self._transposing() if self.in_pixels < 300 and width >= least_width else 0

    def _channels_last(self) -> int:
        """Nothing is copied but operands whose channels must be padded."""
        if self.groups > 1 and self.direction == "weight" and not self._is_half:
            return self._transposing()
        padded = self._input_bytes() if self.in_channels % self._alignment else 0
        padded += self._output_bytes() if self.out_channels % self._alignment else 0
        return padded + self._partial_sums_bytes()

    def _depthwise(self) -> int:
        if self.direction == "weight" and self.channels_last and self.taps >= 49:
            return (2 if self._is_half else 4) * self.operand_bytes
        is_early_layer = self.stride == 1 and self.taps == 9 and self.in_pixels >= 784 and self.in_channels <= 192
        if (
            self.direction == "weight"
            and self._is_half
            and not self.channels_last
            and is_early_layer
            and self.batch > 64
        ):
            return self._transposing()
        return 0

    def _first_layer(self) -> int:
        """Small kernels have direct plans. Large ones pad the few input channels."""
        is_large, is_weight = self.taps >= 49, self.direction == "weight"
        output_copy = 0 if self.channels_last else self._output_bytes()
        if self.direction == "data":
            return self.operand_bytes
        if self._is_half:
            padded = self._input_bytes(channels=4 if self.taps == 49 else 8)
            return padded + output_copy + self._partial_sums_bytes() if is_large or is_weight else 0
        if is_weight:
            return self.operand_bytes + self._partial_sums_bytes() if is_large else 0
        padded = self._input_bytes(channels=self.in_channels if self.taps <= 49 else None)
        return padded + output_copy if is_large or self.channels_last else 0

    def _partial_sums_bytes(self) -> int:
        """A weight's gradient is summed in slices that run side by side."""
        if self.direction != "weight":
            return 0
        if self.channels_last and self.taps == 1:
            return min(16 * MIB, 32 * self._weight_bytes())
        return min((7 if self._is_half else 15) * MIB // 2, 64 * self._weight_bytes())

    @property
    def _is_half(self) -> bool:
        return self.element_bytes == 2

    @property
    def _alignment(self) -> int:
        return _TENSOR_CORE_ALIGNMENT_BYTES // self.element_bytes

    def _padded(self, channels: int) -> int:
        return channels + -channels % self._alignment

    def _input_bytes(self, channels: int | None = None) -> int:
        return self.batch * self.in_pixels * (channels or self._padded(self.in_channels)) * self.element_bytes

    def _output_bytes(self) -> int:
        return self.batch * self.out_pixels * self._padded(self.out_channels) * self.element_bytes

    def _weight_bytes(self) -> int:
        return self.in_channels // self.groups * self.out_channels * self.taps * self.element_bytes
