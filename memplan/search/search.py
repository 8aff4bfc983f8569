"""The one search: guess cheaply, verify truly, and let what is learnt improve the next guess."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from memplan.records.counts import LARGEST_COUNT

Card = TypeVar("Card")


class Allowed(Protocol):
    def at_most(self, value: int) -> int:
        """Return the largest allowed value that is no larger than this one, or 0 if there is none."""


class Stop(NamedTuple):
    answer: int


class GoOn(NamedTuple):
    ceiling: int = LARGEST_COUNT
    """Left out if the value was not ruled out, and only the guesses have changed."""


def search(
    allowed: Allowed, guess: Callable[[int], int], verify: Callable[[int], Stop | GoOn], ceiling: int = LARGEST_COUNT
) -> int:
    """Return the largest allowed value that `verify` vouches for, or 0.

    `guess` is given the ceiling, and may use scaled traces. `verify` rests on a true trace or on a probe.
    """
    while value := allowed.at_most(guess(ceiling)):
        outcome = verify(value)
        if isinstance(outcome, Stop):
            return outcome.answer
        ceiling = min(ceiling, outcome.ceiling)
    return 0


def the_ceiling(ceiling: int) -> int:
    """The guess of a search that starts from a value which is expected to pass."""
    return ceiling


def largest_on_all(
    cards: Sequence[Card], largest: Callable[[Card, int], int], holds: Callable[[Card, int], bool], ceiling: int
) -> tuple[int, Card]:
    """Return the largest value that holds on every card, and the card that decides.

    `largest` searches one card, up to a ceiling. Fitting is not monotonic, so every card has its say again whenever
    one of them lowers the answer.
    """
    deciding = cards[0]
    value = largest(deciding, ceiling)
    while value:
        failing = next((card for card in cards if card is not deciding and not holds(card, value)), None)
        if failing is None:
            break
        deciding = failing
        value = largest(deciding, value - 1)
    return value, deciding
