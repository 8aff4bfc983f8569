"""The largest number that passes a test, in few tests when the guess is good."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Choice = TypeVar("Choice")


def largest_passing(passes: Callable[[int], bool], guess: int, ceiling: int, first_step: int = 1) -> int:
    """Gallop away from the guess until the answer is bracketed, then bisect. 0 if not even 1 passes.

    The answer passed and, below the ceiling, its successor failed. Each number is tested at most once.
    """
    passed, failed = 0, ceiling + 1
    candidate, step = min(max(guess, 1), ceiling), first_step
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


def largest_on_all(
    cards: Sequence[Choice], largest: Callable[[Choice, int], int], holds: Callable[[Choice, int], bool], ceiling: int
) -> tuple[int, Choice]:
    """The largest number that holds on every card, and the card that decides. `largest` searches one, up to a ceiling.

    Fitting is not monotonic, so every card has its say again whenever one of them lowers the answer.
    """
    number, deciding = largest(cards[0], ceiling), cards[0]
    while number:
        failing = next((card for card in cards if card is not deciding and not holds(card, number)), None)
        if failing is None:
            break
        number, deciding = largest(failing, number - 1), failing
    return number, deciding


def first_passing(choices: Sequence[Choice], passes: Callable[[Choice], object], guess: int = 0) -> Choice:
    """Of choices that go from weak to strong, starting at the index `guess`. The last, untested, if no other passes."""
    return choices[largest_passing(lambda count: not passes(choices[count - 1]), guess, len(choices) - 1)]
