"""Tells a loop that will never do anything new from one whose end is only far away."""

from collections import defaultdict
from typing import Any

from memplan.following.skipping.machine import Machine, Registers
from memplan.following.skipping.recording import DRAW
from memplan.following.skipping.simulation import Jump
from memplan.following.skipping.terms import is_register


def condition_ahead(machine: Machine, before: Registers, jump: Jump) -> str | None:
    """Return a variable of a guard that went one way throughout the jump, and may yet go the other."""
    ways: dict[str, set[str]] = defaultdict(set)
    for moves in machine.moves.values():
        for move in moves:
            for name, expected in move.guards.items() if move.turn in jump.uses else ():
                ways[name].add(expected)
    one_sided = (name for name, seen in ways.items() if len(seen) == 1 and DRAW not in seen)
    return next((name for name in one_sided if _may_turn(machine, name, before, before | jump.registers)), None)


def endless_streams(machine: Machine, jump: Jump) -> list[Any]:
    """Return the surveys of the loaders that the jump read from, and whose ends are not known."""
    expressions = machine.expressions
    codes = {expressions.code.get(name, "") for turn in jump.uses for name in turn.guards}
    surveys = [expressions.constants[code.partition(".")[0]] for code in sorted(codes) if ".kind_at(" in code]
    return [survey for survey in surveys if survey.is_endless]


def _may_turn(machine: Machine, name: str, before: Registers, after: Registers) -> bool:
    expressions = machine.expressions
    behind = expressions.behind(name)
    if not all(map(is_register, behind)):  # a draw, which is tried both ways for being one
        return False
    code = expressions.code.get(name, "")
    if ".kind_at(" in code:
        return not expressions.constants[code.partition(".")[0]].is_endless
    try:
        if all(before[register] == after[register] for register in behind):
            return False
        left, operator, right = expressions.as_binary(name) or ("", "", "")
        if code.startswith("bool("):
            left = expressions.inputs[name][0]
            operator = "!="
            right = "(0)"
        if not operator or not (_only_adds(machine, left) and _only_adds(machine, right)):
            return True
        gaps = [abs(machine.value(left, moment) - machine.value(right, moment)) for moment in (before, after)]
    except Exception:  # it cannot be worked out at these two moments
        return True
    return bool(gaps[1] < gaps[0])


def _only_adds(machine: Machine, name: str) -> bool:
    if name[0] != "v" or not machine.moves_with_turns(name):
        return True
    left, operator, right = machine.expressions.as_binary(name) or ("", "", "")
    if machine.expressions.code[name] == f"({machine.expressions.inputs[name][0]})":
        return _only_adds(machine, machine.expressions.inputs[name][0])
    return operator in ("+", "-") and _only_adds(machine, left) and _only_adds(machine, right)
