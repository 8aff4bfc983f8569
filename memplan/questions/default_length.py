"""A language model fills its whole context unless a length is given. That alone is often why it does not fit."""

from dataclasses import replace
from typing import TypeVar

from memplan.cards.targets import Hardware
from memplan.errors import BadInputError
from memplan.findings import Finding, Reason
from memplan.jobs.kinds import job_for
from memplan.questions.estimate import estimate_on
from memplan.questions.fit import axis_to_fit, fit_on
from memplan.records.model_reference import ModelKind
from memplan.records.results import Estimate, Fit, Verdict
from memplan.records.sizes import Size
from memplan.records.trace import Sample
from memplan.records.workload import Workload
from memplan.tracing.traces import Traces

_Answer = TypeVar("_Answer", Estimate, Fit)
_SHORTEST = 16


def default_length(workload: Workload, sample: Sample | None) -> Finding | None:
    """Return which length the user left open, and what it was taken to be."""
    size = _size_left_open(workload)
    if size is None or sample is None:
        return None
    tokens = sample.new_tokens if size is Size.NEW_TOKENS else sample.tokens
    if tokens <= _SHORTEST or sample.shape:
        return None
    return Reason.DEFAULT_LENGTH(size=size.value, tokens=tokens)


def with_default_length(found: Estimate, hardware: Hardware, traces: Traces, batch_size: int) -> Estimate:
    """For an answer that a shorter length would change even though the job fits, such as a number of GPUs."""
    default = _default_length_of(found, hardware, traces, batch_size) if found.fits else None
    if default is None:
        return with_length_that_fits(found, hardware, traces, batch_size)
    return replace(found, grounds=found.grounds.adding(default))


def with_length_that_fits(found: _Answer, hardware: Hardware | None, traces: Traces, batch_size: int) -> _Answer:
    """Put before its other reasons how long a sample could be. The verdict stays that of the job as it was asked."""
    if hardware is None or found.verdict not in (Verdict.OOM, Verdict.TIGHT):
        return found
    default = _default_length_of(found, hardware, traces, batch_size)
    if default is None:
        return found
    reason = _what_a_length_does(found.workload, hardware, traces, batch_size, default)
    if reason is None:
        return found
    return replace(found, grounds=found.grounds.without(Reason.SMALLEST_FAILS).adding(reason))


def with_length(workload: Workload, size: str, tokens: int) -> Workload:
    """`size` is as in a finding about the default length."""
    if size == Size.NEW_TOKENS:
        return replace(workload, new_tokens=tokens)
    return replace(workload, seq_len=tokens)


def _size_left_open(workload: Workload) -> Size | None:
    if workload.reference.kind is not ModelKind.HUGGING_FACE or workload.input_shape or workload.recipe:
        return None
    if workload.generates:
        return Size.NEW_TOKENS if workload.new_tokens is None else None
    return Size.SEQ_LEN if workload.seq_len is None else None


def _default_length_of(found: Estimate | Fit, hardware: Hardware, traces: Traces, batch_size: int) -> Finding | None:
    if _size_left_open(found.workload) is None:  # spares a trace
        return None
    trace = traces.true(job_for(found.workload, batch_size), hardware.target_of(found.gpu).card)
    return default_length(found.workload, trace.sample)


def _what_a_length_does(
    workload: Workload, hardware: Hardware, traces: Traces, batch_size: int, default: Finding
) -> Finding | None:
    size = default["size"]
    tokens = default["tokens"]
    try:
        shortest = estimate_on(job_for(with_length(workload, size, _SHORTEST), batch_size), hardware, traces)
    except BadInputError:  # its images alone take more tokens
        return None
    if shortest.verdict is Verdict.OOM:
        return Reason.NO_LENGTH_FITS(
            size=size,
            tokens=tokens,
            batch_size=batch_size,
            shortest=_SHORTEST,
            precision=workload.precision,
            needed_bytes=shortest.needed_bytes,
            available_bytes=shortest.available_bytes,
        )
    longest = fit_on(axis_to_fit(workload, traces, size, batch_size), hardware)
    if not longest.fits:
        return None
    return Reason.DEFAULT_LENGTH_DECIDES(
        size=size, tokens=tokens, batch_size=batch_size, longest=longest.recommendation
    )
