"""Batch sizes and the other whole numbers that users give."""

from numbers import Integral

from memplan.errors import BadInputError

# CUDA kernels count samples and dimensions in 32-bit integers.
LARGEST_COUNT = 2**31 - 1


def checked_count(flag: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= LARGEST_COUNT:
        raise BadInputError(f"{flag} must be a whole number from 1 to {LARGEST_COUNT:,}, not {value!r}.")
    return int(value)
