"""Checks a prediction with probes, and decides what to answer when the two differ."""

import math
from dataclasses import replace
from typing import Any

from memplan.cards.targets import Target
from memplan.errors import BadInputError
from memplan.findings import Doubt, Finding, Kind, Note, Obstacle, Reason, doubts_among
from memplan.jobs.kinds import job_for
from memplan.measuring.prober import Prober
from memplan.records.counts import LARGEST_COUNT
from memplan.records.results import Answer, Estimate, Fit, Grounds, Probe, ProbeOutcome, Standing, Verdict
from memplan.search.allowed import Multiples
from memplan.search.bisection import largest_passing
from memplan.search.search import GoOn, Stop, search, the_ceiling
from memplan.verdict.judge import AnyAnswer, judged, probe_overrules

_GUESS_WITHOUT_A_PREDICTION = 8
_NEAR_THE_PEAK = 0.97
_STEP_DOWN = 0.98


class _InconclusiveError(Exception):
    """A probe said nothing about memory, so the search cannot go on. Its argument is the finding."""


class _Probes:
    """Those of one question. No batch size is run twice."""

    def __init__(self, target: Target, prober: Prober) -> None:
        self.target = target
        self.prober = prober
        self.imitated = prober.imitates(target)
        self.by_size: dict[int, Probe] = {}

    def passes(self, batch_size: int) -> bool:
        if batch_size not in self.by_size:
            self.by_size[batch_size] = self.prober.run(self.target, batch_size)
        probe = self.by_size[batch_size]
        if probe.outcome is ProbeOutcome.NO_GPU and self.prober.insists:
            raise BadInputError(f"--probe found {self.prober.gpu.name}, but {probe.detail}.")
        if not probe.is_conclusive:
            is_about_gpu = probe.outcome in (ProbeOutcome.NO_GPU, ProbeOutcome.BUSY)
            raise _InconclusiveError(
                self.prober.unconfirmed("gpu" if is_about_gpu else "probe", batch_size, probe.detail)
            )
        return probe.outcome is ProbeOutcome.FITS

    def grounds(self, predicted: Answer, probed: Standing, stand_in: Kind = Note.STAND_IN) -> Grounds:
        grounds = replace(predicted.grounds, probed=probed)
        # Of a program that it did not finish, a probe speaks only if it got as far as the peak.
        passed = [probe for probe in self.by_size.values() if probe.outcome is ProbeOutcome.FITS and probe.is_partial]
        peak_bytes = getattr(predicted, "peak_allocated_bytes", None) or math.inf
        if passed and max(probe.peak_allocated_bytes or 0 for probe in passed) < _NEAR_THE_PEAK * peak_bytes:
            grounds = grounds.adding(Note.PROBE_CUT_SHORT())
        for probe in self.by_size.values():
            grounds = grounds.adding(*(found for found in probe.findings if _is_news(found, grounds)))
        if self.target.usage.ranks > 1:
            grounds = grounds.adding(Note.ONE_RANK_PROBED())
        if self.imitated:
            return grounds.adding(
                stand_in(gpu=self.prober.gpu.name, cap_bytes=self.target.cap_bytes, card=self.target.card.name)
            )
        return grounds

    def confirmed(self, answer: AnyAnswer, grounds: Grounds, **changes: Any) -> AnyAnswer:
        probes = tuple(self.by_size.values())
        return judged(
            answer,
            grounds,
            confirmed=True,
            confirmed_on=self.prober.gpu.name,
            imitated=self.imitated,
            probes=probes,
            **changes,
        )

    def unconfirmed(self, answer: AnyAnswer, why: Finding) -> AnyAnswer:
        """For a caller who insists on a probe, one that came to nothing leaves the answer in doubt."""
        why = replace(why, kind=Doubt.UNCONFIRMED) if self.by_size and self.prober.insists else why
        doubts = doubts_among(finding for probe in self.by_size.values() for finding in probe.findings)
        return judged(answer, answer.grounds.adding(why, *doubts), probes=tuple(self.by_size.values()))


def _is_news(finding: Finding, grounds: Grounds) -> bool:
    """Every run of a program has its own list of files and requests, and one of each kind is enough."""
    return grounds.find(finding.kind) is None


def confirm_estimate(predicted: Estimate, target: Target, prober: Prober) -> Estimate:
    probes = _Probes(target, prober)
    # A job that is small enough shows that it fits on a card bigger than the local one.
    if why := prober.cannot_stand_in(target, min(target.cap_bytes, predicted.peak_reserved_bytes or target.cap_bytes)):
        return probes.unconfirmed(predicted, why)
    try:
        passed = probes.passes(predicted.batch_size)
    except _InconclusiveError as error:
        return probes.unconfirmed(predicted, *error.args)
    probe = probes.by_size[predicted.batch_size]
    grounds = probes.grounds(predicted, Standing.SAFE)
    if probe.outcome is ProbeOutcome.SIZE_LIMIT:
        return probes.confirmed(predicted, grounds.adding(_size_limit(Doubt.PROBE_SIZE_LIMIT, probe)))
    if passed:
        is_all_there_is = probes.imitated and grounds.replayed is None
        return probes.confirmed(predicted, grounds.adding(Reason.ONLY_ON_STAND_IN()) if is_all_there_is else grounds)
    if why := prober.cannot_stand_in(target, target.cap_bytes):
        return probes.unconfirmed(predicted, why)
    return probes.confirmed(
        predicted, replace(grounds, probed=Standing.FAILS).adding(Reason.PROBE_RAN_OUT(step=probe.steps + 1))
    )


def confirm_fit(predicted: Fit, target: Target, multiple_of: int, prober: Prober) -> Fit:
    probes = _Probes(target, prober)
    if why := prober.cannot_stand_in(target, target.cap_bytes):
        return probes.unconfirmed(predicted, why)
    if _is_hopeless(predicted):
        return probes.unconfirmed(predicted, prober.unconfirmed("hopeless"))
    try:
        return _search(predicted, multiple_of, probes)
    except _InconclusiveError as error:
        return probes.unconfirmed(_below_failures(predicted, multiple_of, probes), *error.args)


def _is_hopeless(predicted: Fit) -> bool:
    """A probe builds the real weights on the host, which a model far too large for the card may bring down."""
    return (predicted.needed_bytes or 0) > 1.25 * (predicted.available_bytes or 0)


def _search(predicted: Fit, multiple_of: int, probes: _Probes) -> Fit:
    measured = _measured_limit(predicted, probes)
    is_black_box = predicted.grounds.find(Obstacle.BLACK_BOX)  # which has no prediction to be lower
    grounds = probes.grounds(predicted, Standing.SAFE, Note.BLACK_BOX_STAND_IN if is_black_box else Note.STAND_IN)
    limit = min(measured, predicted.max_batch_size)
    if measured and not judged(predicted, grounds).fits:
        return probes.confirmed(predicted, grounds, max_batch_size=limit, measured_max_batch_size=measured)
    if probe_overrules(grounds):
        limit = measured
    recommended = _proven_batch(_safe_share_of(limit, predicted), multiple_of, probes)
    sizes = {"max_batch_size": limit, "measured_max_batch_size": measured, "batch_size": recommended}
    if limit:
        grounds = grounds.without(Reason.SMALLEST_FAILS, Reason.SMALLEST_IS_TIGHT)
    if not recommended:
        return probes.confirmed(predicted, _with_none_proven(grounds, predicted, limit), **sizes)
    stopper = probes.by_size.get(measured + 1)
    if stopper and stopper.outcome is ProbeOutcome.SIZE_LIMIT:
        grounds = grounds.without(Reason.SIZE_LIMIT).adding(_size_limit(Reason.PROBE_SIZE_LIMIT, stopper))
    return probes.confirmed(predicted, grounds, needed_bytes=None, **sizes)


def _measured_limit(predicted: Fit, probes: _Probes) -> int:
    guess = predicted.predicted_max_batch_size
    first_step = 1  # a prediction is mostly exact
    if not guess and predicted.verdict is Verdict.UNKNOWN:
        guess = _measured_guess(probes)
        first_step += guess // 256
    # Past a predicted size limit, kernels fail in ways that cannot be told from bugs.
    ceiling = guess if predicted.grounds.find(Reason.SIZE_LIMIT) else probes.prober.largest
    return largest_passing(probes.passes, guess, ceiling, first_step)


def _measured_guess(probes: _Probes) -> int:
    """Return where the line through two probes meets the cap. The second grows until memory clearly grows with it."""
    is_whole_process = job_for(probes.prober.workload).is_black_box
    room_bytes = probes.target.available_bytes if is_whole_process else probes.target.cap_bytes
    small = large = _GUESS_WITHOUT_A_PREDICTION
    while probes.passes(large) and large < LARGEST_COUNT // 8:
        low_bytes = probes.by_size[small].peak_reserved_bytes or 0
        high_bytes = probes.by_size[large].peak_reserved_bytes or 0
        if high_bytes - low_bytes > room_bytes // 20:
            return large + (room_bytes - high_bytes) * (large - small) // (high_bytes - low_bytes)
        large *= 8
    return large


def _proven_batch(wanted: int, multiple_of: int, probes: _Probes) -> int:
    """Fitting is not monotonic, so a recommendation has to prove itself."""

    def verify(batch_size: int) -> Stop | GoOn:
        return Stop(batch_size) if probes.passes(batch_size) else GoOn(int(batch_size * _STEP_DOWN))

    return search(Multiples(multiple_of, or_smaller=True), the_ceiling, verify, wanted)


def _with_none_proven(grounds: Grounds, predicted: Fit, limit: int) -> Grounds:
    if limit:
        return replace(grounds, probed=Standing.SURVIVES).adding(Reason.NO_PROBE_IS_SAFE())
    if predicted.verdict is not Verdict.OOM:
        grounds = grounds.without(Reason.SMALLEST_IS_TIGHT).adding(Reason.NO_PROBE_RAN())
    return replace(grounds, probed=Standing.FAILS)


def _safe_share_of(limit: int, predicted: Fit) -> int:
    """Return the batch that is as far below this limit as the predicted recommendation is below the predicted one."""
    if predicted.batch_size:
        share = limit * predicted.batch_size // predicted.max_batch_size
    else:
        share = int(limit * (1 - 2 * (predicted.margin or 0)))
    return max(share, min(limit, 1))


def _below_failures(predicted: Fit, multiple_of: int, probes: _Probes) -> Fit:
    """A search that was cut short may still have seen batches fail, and nothing at or above those may be offered."""
    conclusive = {size: probe for size, probe in probes.by_size.items() if probe.is_conclusive}
    failed = [size for size, probe in conclusive.items() if probe.outcome is not ProbeOutcome.FITS]
    if not failed or min(failed) > predicted.max_batch_size:
        return predicted
    limit = min(failed) - 1
    recommended = Multiples(multiple_of, or_smaller=True).at_most(_safe_share_of(limit, predicted))
    grounds = predicted.grounds.adding(Doubt.PROBE_CONTRADICTS(batch_size=min(failed)))
    return judged(predicted, grounds, max_batch_size=limit, batch_size=recommended)


def _size_limit(kind: Kind, probe: Probe) -> Finding:
    return kind(batch_size=probe.batch_size, detail=probe.detail)
