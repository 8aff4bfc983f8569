"""Finds where a test turns from passing to failing, in few tests when the guess is good."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Choice = TypeVar("Choice")


def largest_passing(passes: Callable[[int], bool], guess: int, ceiling: int, first_step: int = 1) -> int:
    """Gallop away from the guess until the answer is bracketed, then bisect. Return 0 if not even 1 passes.

    The answer passed and, below the ceiling, its successor failed. Each number is tested at most once.
    """
    passed = 0
    failed = ceiling + 1
    candidate = min(max(guess, 1), ceiling)
    step = first_step
    while failed - passed > 1:
        if passes(candidate):
            passed = candidate
        else:
            failed = candidate
        if passed and failed <= ceiling:
            candidate = (passed + failed) // 2
        else:
            candidate = min(passed + step, ceiling) if passed else max(failed - step, 1)
            step *= 3
    return passed


def first_passing(choices: Sequence[Choice], passes: Callable[[Choice], object], guess: int = 0) -> Choice:
    """Return the weakest of these choices that passes, or else the last, untested. `guess` is an index."""
    failing_count = largest_passing(lambda count: not passes(choices[count - 1]), guess, len(choices) - 1)
    return choices[failing_count]
