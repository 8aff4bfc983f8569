"""The smallest sets of remedies that are enough, found in few simulations."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from memplan.advice.remedies import Remedy

Combination = frozenset[Remedy]
Trial = Callable[[Combination], bool | None]
"""Whether the job fits with these remedies at their strongest. None if that could not be told."""


def least_disruptive_first(remedies: Sequence[Remedy], trial: Trial) -> Iterator[Combination]:
    """Every combination that passes and has no remedy to spare, lazily.

    A further remedy is taken never to hurt. So one that fails is grown until any addition would pass, and then rules
    out all its parts at once. Where that is untrue an option is missed, but none is offered untried.
    """
    known: dict[Combination, bool | None] = {}

    def passes(combination: Combination) -> bool | None:
        if combination not in known:
            known[combination] = trial(combination)
        return known[combination]

    def is_implied(outcome: bool | None, combination: Combination) -> bool:
        others = (other for other, result in known.items() if result is outcome)
        return any(combination <= other if outcome is False else other <= combination for other in others)

    # Most jobs need one remedy, and trying each alone also finds those that the model does not allow.
    usable = [remedy for remedy in remedies if remedy.is_slow or passes(frozenset([remedy])) is not None]
    usable.sort(key=lambda remedy: remedy.disruption)
    quick = [remedy for remedy in usable if not remedy.is_slow]
    found: list[set[str]] = []
    for combination in _all_combinations(usable):
        names = {remedy.name for remedy in combination}
        if any(other <= names for other in found) or is_implied(None, combination):
            continue
        if not known.get(combination) and is_implied(False, combination):
            continue
        if passes(combination):
            found.append(names)
            yield combination
        elif len(combination) > 1:
            for remedy in quick:
                grown = combination | {remedy}
                if _is_consistent(grown) and not is_implied(True, grown) and passes(grown) is False:
                    combination = grown


def _all_combinations(remedies: Sequence[Remedy]) -> list[Combination]:
    every = (frozenset(chosen) for count in range(len(remedies)) for chosen in combinations(remedies, count + 1))
    return sorted(filter(_is_consistent, every), key=lambda chosen: sum(remedy.disruption for remedy in chosen))


def _is_consistent(combination: Combination) -> bool:
    settings = [remedy.setting for remedy in combination if remedy.setting]
    return len(settings) == len(set(settings))
