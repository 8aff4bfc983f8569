"""Checks a prediction with probes, and decides what to answer when the two differ."""

from dataclasses import replace
from typing import Any, TypeVar

from gpu_catalog import format_bytes
from memplan.cards.targets import Target
from memplan.errors import BadInputError
from memplan.measuring.prober import Prober
from memplan.planning.search import largest_passing
from memplan.records.counts import LARGEST_COUNT
from memplan.records.results import Answer, Estimate, Fit, Probe, ProbeOutcome, Verdict

_Answer = TypeVar("_Answer", bound=Answer)
_GUESS_WITHOUT_A_PREDICTION = 8


class _InconclusiveError(Exception):
    """A probe said nothing about memory, so the search cannot go on."""


class _Session:
    """The probes of one question. No batch size is run twice."""

    def __init__(self, target: Target, prober: Prober) -> None:
        self.target, self.prober, self.imitated = target, prober, prober.imitates(target)
        self.probes: dict[int, Probe] = {}

    def passes(self, batch_size: int) -> bool:
        if batch_size not in self.probes:
            self.probes[batch_size] = self.prober.run(self.target, batch_size)
        probe = self.probes[batch_size]
        if probe.outcome is ProbeOutcome.NO_GPU and self.prober.insists:
            raise BadInputError(f"--probe found {self.prober.gpu.name}, but {probe.detail}.")
        if not probe.is_conclusive:
            is_about_gpu = probe.outcome in (ProbeOutcome.NO_GPU, ProbeOutcome.BUSY)
            subject = f"{self.prober.gpu.name} is here, but" if is_about_gpu else f"the probe of batch {batch_size}"
            raise _InconclusiveError(f"{subject} {probe.detail}")
        return probe.outcome is ProbeOutcome.FITS

    def confirmed(self, answer: _Answer, **changes: Any) -> _Answer:
        notes = []
        if self.imitated:
            notes.append(
                f"{self.prober.gpu.name}, capped at {format_bytes(self.target.cap_bytes)}, stood in for "
                f"{self.target.card.name}. Their kernels may differ, so the lower of prediction and probe counts."
            )
        if self.target.usage.ranks > 1:
            notes.append("The probe ran one rank with no peers. Its kernels are real, and NCCL's share is assumed.")
        return replace(
            answer,
            confirmed=True,
            confirmed_on=self.prober.gpu.name,
            imitated=self.imitated,
            probes=tuple(self.probes.values()),
            assumptions=(*notes, *answer.assumptions),
            **changes,
        )

    def unconfirmed(self, answer: _Answer, why: str) -> _Answer:
        note = f"The answer is unconfirmed: {why.rstrip('.')}."
        answer = replace(answer, probes=tuple(self.probes.values()))
        if self.probes and self.prober.insists and answer.verdict is not Verdict.OOM:
            return replace(answer, verdict=Verdict.UNKNOWN, reason=note)
        return replace(answer, assumptions=(note, *answer.assumptions))


def confirm_estimate(predicted: Estimate, target: Target, prober: Prober) -> Estimate:
    session = _Session(target, prober)
    # A job that is small enough shows that it fits on a card bigger than the local one.
    if why := prober.obstacle(target, min(target.cap_bytes, predicted.peak_reserved_bytes or target.cap_bytes)):
        return session.unconfirmed(predicted, why)
    try:
        passed = session.passes(predicted.batch_size)
    except _InconclusiveError as error:
        return session.unconfirmed(predicted, str(error))
    probe = session.probes[predicted.batch_size]
    if probe.outcome is ProbeOutcome.SIZE_LIMIT:
        return session.confirmed(predicted, verdict=Verdict.UNKNOWN, reason=_size_limit_reason(probe))
    if not passed:
        if why := prober.obstacle(target, target.cap_bytes):
            return session.unconfirmed(predicted, why)
        return session.confirmed(
            predicted, verdict=Verdict.OOM, reason=f"It ran out of memory in step {probe.steps + 1}."
        )
    # Thirty good steps settle `tight`, but not a doubt about longer runs or other data, nor another card's kernels.
    has_doubt = target.usage.grows or (predicted.verdict is Verdict.UNKNOWN and predicted.total_bytes is not None)
    if has_doubt or (session.imitated and predicted.verdict is not Verdict.UNKNOWN):
        return session.confirmed(predicted)
    if session.imitated:
        return session.confirmed(predicted, reason=f"It ran, but only on a stand-in. {predicted.reason}")
    return session.confirmed(predicted, verdict=Verdict.FITS, reason="")


def confirm_fit(predicted: Fit, target: Target, multiple_of: int, prober: Prober) -> Fit:
    session = _Session(target, prober)
    if why := prober.obstacle(target, target.cap_bytes):
        return session.unconfirmed(predicted, why)
    if _is_hopeless(predicted):
        return session.unconfirmed(predicted, "it is too far from fitting to be worth a probe")
    try:
        return _search(predicted, multiple_of, session)
    except _InconclusiveError as error:
        return session.unconfirmed(_below_failures(predicted, multiple_of, session), str(error))


def _is_hopeless(predicted: Fit) -> bool:
    """A probe builds the real weights on the host, which a model far too large for the card may bring down."""
    return (predicted.needed_bytes or 0) > 1.25 * (predicted.available_bytes or 0)


def _search(predicted: Fit, multiple_of: int, session: _Session) -> Fit:
    guess = predicted.predicted_max_batch_size
    if not guess and predicted.verdict is Verdict.UNKNOWN:
        guess = _measured_guess(session)
    # Past a predicted size limit, kernels fail in ways that cannot be told from bugs.
    ceiling = guess if predicted.fits and predicted.reason else LARGEST_COUNT
    measured = largest_passing(session.passes, guess, ceiling, first_step=max(1, round(guess / 256)))
    command = predicted.workload.command
    is_imitated = session.imitated and not (command and command.black_box)  # which has no prediction to be lower
    has_doubt = predicted.verdict is Verdict.UNKNOWN and (predicted.predicted_max_batch_size or is_imitated)
    if has_doubt and measured:
        return session.confirmed(predicted, measured_max_batch_size=measured)
    limit = min(measured, predicted.max_batch_size) if is_imitated or session.target.usage.grows else measured
    recommended = _rounded(_safe_share_of(limit, predicted), multiple_of)
    # Fitting is not monotonic, so the recommendation has to prove itself.
    while recommended and not session.passes(recommended):
        recommended = _rounded(min(recommended - 1, int(recommended * 0.98)), multiple_of)
    sizes = {"max_batch_size": limit, "measured_max_batch_size": measured, "batch_size": recommended}
    if recommended:
        stopper = session.probes.get(measured + 1)
        is_size_limit = stopper is not None and stopper.outcome is ProbeOutcome.SIZE_LIMIT
        reason = _size_limit_reason(stopper) if stopper and is_size_limit else predicted.reason * predicted.fits
        return session.confirmed(predicted, verdict=Verdict.FITS, reason=reason, needed_bytes=None, **sizes)
    if limit:
        return session.confirmed(predicted, verdict=Verdict.TIGHT, reason="No batch leaves the safety margin.", **sizes)
    reason = predicted.reason if predicted.verdict is Verdict.OOM else "Not even batch 1 ran on the GPU."
    return session.confirmed(predicted, verdict=Verdict.OOM, reason=reason, **sizes)


def _measured_guess(session: _Session) -> int:
    """Where the line through two probes meets the cap. The second grows until memory clearly grows with it."""
    command, target = session.prober.workload.command, session.target
    room_bytes = target.available_bytes if command and command.black_box else target.cap_bytes  # with its context
    small = large = _GUESS_WITHOUT_A_PREDICTION
    while session.passes(large) and large < LARGEST_COUNT // 8:
        low_bytes, high_bytes = (session.probes[size].peak_reserved_bytes or 0 for size in (small, large))
        if high_bytes - low_bytes > room_bytes // 20:
            return large + (room_bytes - high_bytes) * (large - small) // (high_bytes - low_bytes)
        large *= 8
    return large


def _safe_share_of(limit: int, predicted: Fit) -> int:
    """As far below this limit as the predicted recommendation is below the predicted one."""
    if predicted.batch_size and limit >= predicted.max_batch_size:
        return (
            predicted.batch_size + (limit - predicted.max_batch_size) * predicted.batch_size // predicted.max_batch_size
        )
    if predicted.batch_size:
        return max(limit * predicted.batch_size // predicted.max_batch_size, min(limit, 1))
    return max(int(limit * (1 - 2 * (predicted.margin or 0))), min(limit, 1))


def _rounded(batch_size: int, multiple_of: int) -> int:
    return batch_size // multiple_of * multiple_of or batch_size


def _below_failures(predicted: Fit, multiple_of: int, session: _Session) -> Fit:
    """A search that was cut short may still have seen batches fail, and nothing at or above those may be offered."""
    failed = [
        size for size, probe in session.probes.items() if probe.is_conclusive and probe.outcome != ProbeOutcome.FITS
    ]
    if not failed or min(failed) > predicted.max_batch_size:
        return predicted
    limit = min(failed) - 1
    recommended = _rounded(_safe_share_of(limit, predicted), multiple_of)
    reason = f"Batch {min(failed)} failed on the GPU, against the prediction."
    return replace(predicted, verdict=Verdict.UNKNOWN, reason=reason, max_batch_size=limit, batch_size=recommended)


def _size_limit_reason(probe: Probe) -> str:
    return f"A kernel's size limit, not memory, stopped batch {probe.batch_size}: {probe.detail}"
