"""Probes search a size as they do a batch, in units that are coarse enough to need few of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from memplan.cards.targets import Target
from memplan.jobs.job import Job
from memplan.measuring.prober import Prober
from memplan.questions.confirmation import confirm_fit
from memplan.records.results import Fit, Probe
from memplan.search.size_axis import SizeAxis
from memplan.search.size_range import SizeRange


def confirm_size(predicted: Fit, target: Target, prober: Prober, axis: SizeAxis, values: SizeRange) -> Fit:
    """The fields on the batch hold the values of the size, in the prediction and in the result."""
    grain = values.grain(predicted.batch_size)

    def value_of(units: int) -> int:
        return min(units * grain, values.top)

    def units_in(value: int) -> int:
        return math.ceil(value / grain) if value == values.top else value // grain

    limit = units_in(predicted.max_batch_size)
    in_units = replace(
        predicted, max_batch_size=limit, predicted_max_batch_size=limit, batch_size=units_in(predicted.batch_size)
    )
    options = {field.name: getattr(prober, field.name) for field in fields(prober)}
    options["largest"] = units_in(values.top)
    in_units_prober = _SizeProber(**options, plain=prober, job_at=axis.job_at, value_of=value_of)
    probed = confirm_fit(in_units, target, 1, in_units_prober)
    measured = probed.measured_max_batch_size
    return replace(
        probed,
        max_batch_size=value_of(probed.max_batch_size),
        batch_size=value_of(probed.batch_size),
        measured_max_batch_size=None if measured is None else value_of(measured),
    )


@dataclass(frozen=True, kw_only=True)
class _SizeProber(Prober):
    plain: Prober
    job_at: Callable[[int], Job]
    value_of: Callable[[int], int]

    def run(self, target: Target, batch_size: int) -> Probe:
        """What it is given as a batch size is a number of units."""
        value = self.value_of(batch_size)
        job = self.job_at(value)
        return replace(replace(self.plain, workload=job.workload).run(target, job.batch_size), value=value)
