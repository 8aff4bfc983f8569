"""What memplan takes for granted of CPython's frames and bytecode. These need no torch, so any Python can run them."""

import sys

from hypothesis import given
from hypothesis import strategies as st

from memplan.following.interpreter.bytecode import bytecode_of
from memplan.following.interpreter.slots import EMPTY, Untraced, are_frames_readable, items_of, slots_of, twin_of


def operands_heard(function, name):
    """The two topmost values of the stack before each instruction of this name."""
    heard = []

    def listen(frame, event, _):
        frame.f_trace_opcodes = True
        instruction = bytecode_of(frame.f_code).heard_at.get(frame.f_lasti) if event == "opcode" else None
        if instruction and instruction.name == name:
            slots = slots_of(frame)
            heard.append((slots[instruction.top - 2], slots[instruction.top - 1]))
        return listen

    sys._getframe().f_trace_opcodes = True
    sys.settrace(listen)
    try:
        function()
    finally:
        sys.settrace(None)
    return heard


def test_a_running_functions_variables_are_read_and_written():
    def program():
        first = "a"
        slots = slots_of(sys._getframe())
        found = slots[0], slots[3]
        slots[0] = "b"
        later = first
        return found, later

    assert are_frames_readable()
    assert program() == (("a", EMPTY), "b")


def test_a_suspended_generator_goes_on_from_what_was_written():
    def counting(number):
        while True:
            yield number
            number += 1

    numbers = counting(0)
    next(numbers)
    slots_of(numbers.gi_frame)[0] = 1000
    assert next(numbers) == 1001


def test_operands_are_found_on_the_stack_in_loops_calls_and_handlers():
    def program():
        for number in range(2):
            try:
                raise ValueError(max(0, number < 5, key=int))
            except ValueError:
                assert [None, number < 7][1]

    assert operands_heard(program, "COMPARE_OP") == [(0, 5), (0, 7), (1, 5), (1, 7)]


def test_nothing_is_heard_where_tracing_is_paused():
    def program():
        number = 1
        with Untraced():
            (lambda: number < 2)()
        return number < 3

    assert operands_heard(program, "COMPARE_OP") == [(1, 3)]


@given(st.integers() | st.integers(-6, 257) | st.floats(allow_nan=False) | st.text(min_size=2))
def test_a_twin_is_equal_and_an_object_of_its_own(value):
    twin = twin_of(value)
    assert twin is not value
    assert (twin, type(twin), hash(twin), repr(twin)) == (value, type(value), hash(value), repr(value))


def test_writing_to_a_tuple_keeps_the_counts_of_references():
    old, new = object(), object()
    items = tuple([old])  # noqa: C409 (a tuple of its own)
    counts = sys.getrefcount(old), sys.getrefcount(new)
    items_of(items)[0] = new
    assert items[0] is new
    assert (sys.getrefcount(old), sys.getrefcount(new)) == (counts[0] - 1, counts[1] + 1)
