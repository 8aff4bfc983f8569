"""The traces of one workload at one batch size, as a length, an image's side or a script's own size varies."""

import math
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from functools import partial

from gpu_catalog import Card
from memplan.errors import BadInputError
from memplan.records.command import SIZE_PLACEHOLDER
from memplan.records.trace import Role, Sample, Trace
from memplan.records.workload import Workload
from memplan.tracing.scaling import blend, have_same_shape
from memplan.tracing.traces import Traces

# A prime, so that how often it divides the size of a tensor shows how that tensor grows with it.
_FIRST_LENGTH = 2039
_FIRST_OWN_SIZE = 64


class Axis(StrEnum):
    SEQ_LEN = "seq-len"
    NEW_TOKENS = "new-tokens"
    IMAGE_SIZE = "image-size"
    SIZE = "size"


class SizeTraces:
    def __init__(self, workload: Workload, find: str, batch_size: int, *, detailed: bool = False) -> None:
        self.axis = _checked_axis(find, workload)
        self.workload = replace(workload, mode="generate") if self.axis is Axis.NEW_TOKENS else workload
        self.batch_size, self._detailed = batch_size, detailed
        self._by_value: dict[int, Traces] = {}
        self.sample = Sample()
        """Of the first trace."""

    def begin(self, card: Card, multiple_of: int) -> int:
        """Trace a value that the job takes, and return it."""
        if self.axis is Axis.SIZE:
            value = -(-_FIRST_OWN_SIZE // multiple_of) * multiple_of
            self.traced(card, value)
            return value
        if self.axis is not Axis.IMAGE_SIZE:
            with suppress(BadInputError):  # the model still has its own length to try
                self.sample = self.traced(card, _FIRST_LENGTH).sample or Sample()
                return _FIRST_LENGTH
        traces = Traces(self.workload, detailed=self._detailed)
        self.sample = traces.traced(card, self.batch_size).sample or Sample()
        is_image = len(self.sample.shape) > 2
        own = {Axis.SEQ_LEN: self.sample.tokens, Axis.NEW_TOKENS: self.sample.new_tokens}
        if not (value := own.get(self.axis, self.sample.shape[-1] if is_image else 0)):
            raise BadInputError(f"{self.workload.name} takes {self.sample}, so it has no {self.axis} to search.")
        self.traced(card, value)
        return value

    @property
    def own_limit(self) -> int:
        """What the model's context allows. 0 if that is not known."""
        return {Axis.SEQ_LEN: self.sample.most_tokens, Axis.NEW_TOKENS: self.sample.most_new_tokens}.get(self.axis, 0)

    def workload_at(self, value: int) -> Workload:
        workload, shape = self.workload, self.sample.shape
        if workload.command:
            return Workload(replace(workload.command, size=value))
        if self.axis is Axis.IMAGE_SIZE:  # the value is the width, and the height keeps its proportion
            return replace(workload, input_shape=(*shape[:-2], max(1, value * shape[-2] // shape[-1]), value))
        return replace(workload, **{self.axis.name.lower(): value})  # type: ignore[arg-type]

    def at(self, value: int) -> Traces:
        if value not in self._by_value:
            self._by_value[value] = Traces(self.workload_at(value), detailed=self._detailed)
        return self._by_value[value]

    def traced(self, card: Card, value: int) -> Trace:
        return self.at(value).traced(card, self.batch_size)

    def known(self, card: Card) -> list[int]:
        return sorted(value for value, traces in self._by_value.items() if self.batch_size in traces.sizes_traced(card))

    def guessed(self, card: Card, value: int) -> Trace:
        """From the nearest traces, of which there must be one."""
        near, *others = self._nearest(card, value)
        trace = self.traced(card, near)
        if near == value:
            return trace
        if not others:
            return _stretched(trace, near, value, is_area=self.axis is Axis.IMAGE_SIZE)
        other, along = self.traced(card, others[0]), partial(_on_curve, others[0], near, value)
        if have_same_shape(other, trace):
            return blend(other, trace, along)
        factor = along(other.highest_tensor_bytes(), trace.highest_tensor_bytes()) / trace.highest_tensor_bytes()
        sizes = [max(0, round(size * factor)) if isinstance(size, int) else size for size in trace.sizes]
        return replace(trace, sizes=sizes)

    def is_settled(self, card: Card, value: int) -> bool:
        """Whether it was traced, or follows from two traces, as it does for a length that changes no kernel."""
        near, *others = self._nearest(card, value)
        if near == value or not others or self.axis not in (Axis.SEQ_LEN, Axis.NEW_TOKENS):
            return near == value
        return have_same_shape(self.traced(card, near), self.traced(card, others[0]))

    def _nearest(self, card: Card, value: int) -> list[int]:
        return sorted(self.known(card), key=lambda known: abs(known - value))


def _on_curve(first: int, second: int, value: int, start: int, end: int) -> int:
    """Through (first, start) and (second, end): a line, or a power for what grows faster than in proportion."""
    power = math.log(end / start) / math.log(second / first) if start and end else 0
    if power < 1.01:
        return start + (end - start) * (value - first) // (second - first)
    return round(end * (value / second) ** power)


def _stretched(trace: Trace, traced: int, value: int, *, is_area: bool) -> Trace:
    def stretched(size: int, role: Role) -> int:
        if role in (Role.PARAMETERS, Role.GRADIENTS, Role.OPTIMIZER_STATE):
            return size
        power = 2 if is_area or not size % traced**2 else int(role is Role.KV_CACHE or not size % traced)
        return size * value**power // traced**power

    pairs = zip(trace.sizes, trace.roles, strict=True)
    return replace(trace, sizes=[stretched(size, role) if isinstance(size, int) else size for size, role in pairs])


def _checked_axis(find: str, workload: Workload) -> Axis:
    try:
        axis = Axis(str(find).lower().replace("_", "-"))
    except ValueError:
        raise BadInputError(f"--find cannot search {find!r}. Choose from {', '.join(Axis)}.") from None
    if workload.command and (axis is not Axis.SIZE or SIZE_PLACEHOLDER not in workload.name):
        raise BadInputError(f"For a script, use --find size, and put {SIZE_PLACEHOLDER} where the size goes.")
    if not workload.command and axis is Axis.SIZE:
        raise BadInputError("--find size is for a script. For a model, use seq-len, new-tokens or image-size.")
    if axis is Axis.SEQ_LEN and workload.generates and not workload.new_tokens:
        raise BadInputError("To find the longest prompt, say how many tokens follow it with --new-tokens.")
    if axis is Axis.NEW_TOKENS and workload.mode == "infer":
        raise BadInputError("--find new-tokens is for --mode generate.")
    return axis
