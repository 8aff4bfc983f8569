"""Makes small training programs from a seed. Each keeps some state somewhere, moves it, reads it and acts on it."""

import random
import textwrap
from dataclasses import dataclass

LIBRARY = """\
import time
COUNTS = {"value": 0}
class Holder:
    def __init__(self, value):
        self.value = value
def fit(step, optimizer, steps, after):
    for number in range(steps):
        loss = step(number)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if after(number, loss):
            break
"""
"""Installed beside each program as `trainlib`."""

_HEAD = """\
import bisect, collections, itertools, math, os, random, sys, time, types
import numpy as np, torch, trainlib
from torch import nn
from torch.utils.data import DataLoader
SMALL, LARGE, STEPS = 8, int(sys.argv[1]), {steps}
# For the reference, the program is given what a real run might see, and memplan invents nothing.
IS_REFERENCE = sys.argv[2] == "reference"
class Net(nn.Module):
    rows = SMALL
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 4096)
    def forward(self, rows=None):
        return self.layer(torch.empty(rows or self.rows, 16, device="cuda")).sum()
model = Net().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
draws, kept, ticks = random.Random({seed}), [], [0]
random.seed({seed})
def loss_value(loss):
    ticks[0] += 1
    return 0.9 * (1 - ticks[0] / (STEPS + 1)) if IS_REFERENCE else {read_loss}
def seconds():
    ticks[0] += 1
    return 100.0 * ticks[0] if IS_REFERENCE else {read_clock} - began
"""
_LOSS_READS = ("loss.item()", "float(loss.detach())", "round(loss.item(), 4)", "float(np.mean([loss.item()]))")
_CLOCK_READS = ("time.time()", "time.monotonic()", "time.perf_counter_ns() / 1e9", "time.process_time()")


@dataclass(frozen=True)
class _Home:
    """Where the state lives. `{}` in `put` is the new value."""

    set_up: str
    get: str
    put: str
    is_local: bool = False


_HOMES = {
    "local": _Home("value = {start}", "value", "value = {}", is_local=True),
    "attribute": _Home("state = types.SimpleNamespace(value={start})", "state.value", "state.value = {}"),
    "nested": _Home(
        "cfg = types.SimpleNamespace(a={{'b': [types.SimpleNamespace(c={start})]}})",
        "cfg.a['b'][0].c",
        "cfg.a['b'][0].c = {}",
    ),
    "class": _Home("class State:\n    value = {start}", "State.value", "State.value = {}"),
    "slots": _Home(
        "class State:\n    __slots__ = ('value',)\nstate = State()\nstate.value = {start}",
        "state.value",
        "state.value = {}",
    ),
    "dict": _Home("state = {{'value': {start}}}", "state['value']", "state['value'] = {}"),
    "tuple": _Home("box = [({start}, 'x')]", "box[0][0]", "box[0] = ({}, 'x')"),
    "history": _Home("history = [{start}]", "history[-1]", "history.append({})"),
    "deque": _Home("recent = collections.deque([{start}], maxlen=3)", "recent[-1]", "recent.append({})"),
    "array": _Home("array = np.array([{start}])", "array[0].item()", "array[0] = {}"),
    "numpy": _Home(
        "state = types.SimpleNamespace(value=np.array({start})[()])",
        "state.value.item()",
        "state.value = np.array({})[()]",
    ),
    "closure": _Home(
        "def make():\n    held = {start}\n    def get():\n        return held\n"
        "    def put(new):\n        nonlocal held\n        held = new\n    return get, put\nget, put = make()",
        "get()",
        "put({})",
    ),
    "generator": _Home(
        "def keeper(held):\n    while True:\n        new = yield held\n        held = held if new is None else new\n"
        "source = keeper({start})\nnext(source)",
        "next(source)",
        "source.send({})",
    ),
    "module": _Home("model.value = {start}", "model.value", "model.value = {}"),
    "buffer": _Home(
        "model.register_buffer('value', torch.from_numpy(np.array({start})))",
        "model.value.item()",
        "model.value.fill_({})",
    ),
    "group": _Home(
        "optimizer.param_groups[0]['value'] = {start}",
        "optimizer.param_groups[0]['value']",
        "optimizer.param_groups[0]['value'] = {}",
    ),
    "library object": _Home("holder = trainlib.Holder({start})", "holder.value", "holder.value = {}"),
    "library global": _Home(
        "trainlib.COUNTS['value'] = {start}", "trainlib.COUNTS['value']", "trainlib.COUNTS['value'] = {}"
    ),
    "environment": _Home(
        "os.environ['VALUE'] = repr({start})", "eval(os.environ['VALUE'])", "os.environ['VALUE'] = repr({})"
    ),
}


@dataclass(frozen=True)
class _Motion:
    """How it moves. `progress` makes a whole number of it, which rises to about STEPS unless it is a draw."""

    start: str
    next: str
    progress: str
    set_up: str = ""
    after: str = ""
    is_unknown: bool = False


_MOTIONS = {
    "count": _Motion("0", "{} + 1", "{}"),
    "countdown": _Motion("STEPS", "{} - 1", "(STEPS - {})"),
    "tokens": _Motion("0", "{} + 7 * SMALL", "({} // (7 * SMALL))"),
    "sum": _Motion("0.0", "{} + 0.25", "int({} * 4)"),
    "product": _Motion("1.0", "{} * 0.99", "int(math.log({}) / math.log(0.99))"),
    "average": _Motion("0.0", "0.99 * {} + 0.01", "int(-99.5 * math.log(1 - {}))"),
    "index": _Motion("0", "number", "{}"),
    "length": _Motion("0", "len(seen)", "{}", "seen = []", "seen.append('x')"),
    "counter": _Motion("0", "next(counter)", "{}", "counter = itertools.count()"),
    "scheduler": _Motion(
        "0", "schedule.last_epoch", "{}", "schedule = torch.optim.lr_scheduler.StepLR(optimizer, 9)", "schedule.step()"
    ),
    "rate": _Motion(
        "1.0",
        "schedule.get_last_lr()[0]",
        "int(STEPS * math.acos(max(-1, min(1, 2 * {} - 1))) / math.pi)",
        "schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)",
        "schedule.step()",
    ),
    "draw": _Motion("0", "draws.randrange(STEPS)", "{}"),
    "global draw": _Motion("0.0", "random.random()", "int({} * STEPS)"),
    "loss": _Motion("0.9", "loss_value(loss)", "(STEPS * (1 - {} / 0.9))", is_unknown=True),
    "clock": _Motion("0.0", "seconds()", "({} / 100)", "began = {read_clock}", is_unknown=True),
}
# Each is a set-up, and what is true at or from the turn AT.
_READS = {
    "from": ("", "{} >= AT"),
    "window": ("", "AT <= {} < AT + 3"),
    "equal": ("", "{} == AT"),
    "remainder": ("", "{} % (AT + 1) == AT"),
    "bare remainder": ("", "not ({} + 1) % (AT + 1)"),
    "index": ("", "(False, True)[min(1, {} // AT)]"),
    "table": ("table = [i == AT for i in range(3 * STEPS)]", "table[{}]"),
    "array": ("table = np.arange(3 * STEPS) // AT", "table[{}] > 0"),
    "key": ("table = {{AT: True}}", "table.get({}, False)"),
    "set": ("table = {{AT, 5 * STEPS}}", "{} in table"),
    "milestones": ("table = [AT, AT + 2]", "bisect.bisect(table, {}) == 1"),
    "text": ("", "f'{{{}}}' == str(AT)"),
    "any": ("", "any({} == mark for mark in (AT, 5 * STEPS))"),
    "arithmetic": ("", "min(1, {} // AT)"),
    "helper": ("def is_due(now, at):\n    return now - at > 0", "is_due({}, AT)"),
}
_READS_OF_FRACTIONS = ("from", "helper")
# Each is what happens when the condition holds, and what follows the loop.
_TRIGGERS = {
    "spike": ("if {}:\n    with torch.no_grad():\n        model(LARGE)", ""),
    "size": ("Net.rows = SMALL + int({}) * (LARGE - SMALL)", ""),
    "choice": ("model.rows = LARGE if {} else SMALL", ""),
    "lasting": ("if {}:\n    Net.rows = LARGE", ""),
    "kept": ("if {} and len(kept) < 4:\n    kept.append(torch.empty(LARGE, 1024, device='cuda'))", ""),
    "hoard": ("if {}:\n    kept.append(torch.empty(LARGE // 16, 1024, device='cuda'))", ""),
    "flag": ("if {}:\n    kept[:] = [True]", "if kept:\n    model(LARGE)"),
    "exit": (
        "if {}:\n    kept[:] = [number]\n    {leave}",
        "for _ in range(min(2, STEPS - kept[0]) if kept else 0):\n    model(LARGE)",
    ),
}
_STEP = "loss = model()\noptimizer.zero_grad()\nloss.backward()\noptimizer.step()"
_LOOPS = {
    "for": "for number in range(STEPS):\n{step}\n{body}",
    "while": "number = -1\nwhile number < STEPS - 1:\n    number += 1\n{step}\n{body}",
    "loader": "for number, _ in enumerate(DataLoader(torch.zeros(2 * STEPS), 2)):\n{step}\n{body}",
    "epochs": "def epochs():\n    for epoch in range(STEPS // 10):\n"
    "        yield from range(10 * epoch, 10 * epoch + 10)\n"
    "for number in epochs():\n{step}\n{body}",
    "nested": "number = -1\nfor epoch in range(STEPS // 10):\n  for _ in range(10):\n    number += 1\n{step}\n{body}",
    "library": "def after(number, loss):\n{declare}{body}\n"
    "trainlib.fit(lambda number: model(), optimizer, STEPS, after)",
}


@dataclass(frozen=True)
class Program:
    kinds: tuple[str, ...]
    source: str
    hangs_on_the_unknown: bool


def generate(seed: int) -> Program:
    choose = random.Random(seed)
    kinds = [choose.choice(list(table)) for table in (_HOMES, _MOTIONS, _READS, _TRIGGERS, _LOOPS)]
    home = _HOMES[kinds[0]]
    motion = _MOTIONS[kinds[1]]
    if motion.is_unknown:
        kinds[2] = choose.choice(_READS_OF_FRACTIONS)
    (table, condition) = _READS[kinds[2]]
    (action, ending) = _TRIGGERS[kinds[3]]
    loop = _LOOPS[kinds[4]]
    steps = 10 * choose.randint(7, 11)
    # One in eight never gets there.
    at = choose.randint(steps // 3, steps - 8) if choose.random() > 1 / 8 else 2 * steps
    is_in_library = kinds[4] == "library"
    body = [
        motion.after,
        home.put.format(motion.next.format(home.get)),
        action.format(
            condition.format(motion.progress.format(home.get).replace("'", '"')),
            leave="return True" if is_in_library else "break",
        ),
    ]
    declare = "    nonlocal value\n" if home.is_local else ""
    running = loop.format(step=_indented(_STEP), body=_indented("\n".join(filter(None, body))), declare=declare)
    set_up = home.set_up.format(start=motion.start)
    read_clock = choose.choice(_CLOCK_READS)
    head = _HEAD.format(steps=steps, seed=seed, read_loss=choose.choice(_LOSS_READS), read_clock=read_clock)
    main = "\n".join([set_up * home.is_local, running, ending])
    parts = [
        head,
        f"AT = {at}",
        motion.set_up.format(read_clock=read_clock),
        table.format(),
        set_up * (not home.is_local),
        "def main():",
        _indented(main),
        "main()\n",
    ]
    return Program(tuple(kinds), "\n".join(filter(None, parts)), motion.is_unknown)


def _indented(code: str) -> str:
    return textwrap.indent(code, "    ")
