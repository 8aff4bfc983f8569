"""The report of `memplan fit`."""

from collections.abc import Sequence

from memplan.findings import Reason
from memplan.records.flags import flag
from memplan.records.results import Estimate, Fit, Verdict
from memplan.records.sizes import Size
from memplan.reports.text.estimate import VERDICT_WORDS, render_estimate
from memplan.reports.text.layout import (
    accept_hint,
    assumption_list,
    basis,
    batch_text,
    card_label,
    headline,
    paragraph,
    sections,
    size,
    table,
)
from memplan.reports.text.probes import probes_in_brief, render_probes
from memplan.reports.text.time import fit_time_text, rate_text
from memplan.reports.verbosity import is_verbose
from memplan.reports.wording import sentences


def render_fits(fits: Sequence[Fit]) -> str:
    deciding = worst_fit(fits)
    headers = ["GPU", "Available", "Limit", "Recommended", "Margin", "Basis"]
    has_table = len(fits) > 1 or is_verbose()
    job = _headline(deciding) if deciding.find else headline(deciding)
    confirmations = [_confirmation(found, _prefix(found, fits)) for found in fits if _is_confirmed(found)]
    return sections(
        paragraph(_answer(deciding, is_one_of_several=len(fits) > 1)),
        "\n".join(filter(None, [job, _cause(deciding), *confirmations])),
        table(map(_row, fits), headers, "lrrrrl") if has_table else "",
        paragraph(fit_time_text(deciding) if len(fits) == 1 else _rates(fits)),
        "\n".join(paragraph(line) for line in _remarks(fits, deciding)),
        accept_hint(fits),
        *(render_probes(found) for found in fits if is_verbose() or not _is_confirmed(found)),
        assumption_list(fits),
    )


def _answer(found: Fit, *, is_one_of_several: bool) -> str:
    reason = sentences(found.reasons)
    if not found.fits:
        assert found.verdict is not None
        return f"{VERDICT_WORDS[found.verdict]} on {card_label(found)}. {reason}"
    if is_one_of_several:
        return f"Use {_advice(found)} to fit on all of them. {reason}"
    return f"Use {_advice(found)} on {card_label(found)}. The {basis(found)} limit is {found.limit:,}. {reason}"


def _cause(found: Fit) -> str:
    if not found.fits or found.peak_allocated_bytes is None:
        return ""
    tensors = f"Its tensors take {size(found.peak_allocated_bytes)} of {size(found.available_bytes)}"
    return paragraph(f"{tensors}, with a safety margin of {found.margin:.1%}.")


def _is_confirmed(found: Fit) -> bool:
    """Return whether probes bore out a recommendation. Any other probes are worth their whole table."""
    return found.fits and found.confirmed


def _confirmation(found: Fit, prefix: str) -> str:
    text = prefix + probes_in_brief(found)
    predicted = found.predicted_max_batch_size
    if predicted and not found.find and predicted != found.measured_max_batch_size:
        text += f" The predicted limit was {predicted:,}."
    return paragraph(text)


def _prefix(found: Fit, fits: Sequence[Fit]) -> str:
    return f"{card_label(found)}: " if len(fits) > 1 else ""


def render_world(found: Estimate) -> str:
    """The answer to how many cards a job needs."""
    gpus = found.workload.gpus
    if found.verdict is Verdict.UNKNOWN:
        return render_estimate(found, 1)
    answer = f"Use {gpus} x {card_label(found)}." if found.fits else f"Not even {gpus:,} cards are enough."
    if not (found.fits or found.grounds.find(Reason.DEFAULT_LENGTH_DECIDES)):
        answer += " Each must hold one block and the activations: try --checkpointing, or a smaller batch."
    return sections(paragraph(answer), render_estimate(found, 1))


def _headline(found: Fit) -> str:
    if not found.batch_size:
        return headline(found)
    return headline(found, f"batch {batch_text(found.workload, found.batch_size)}")


def _advice(found: Fit) -> str:
    if not found.find:
        return f"batch size {batch_text(found.workload, found.batch_size)}"
    if found.workload.command:
        return f"size {found.value}"
    name = "input_shape" if found.find == Size.IMAGE_SIZE else found.find.replace("-", "_")
    return " ".join(flag(name, getattr(found.workload, name)))


def worst_fit(fits: Sequence[Fit]) -> Fit:
    return min(fits, key=lambda found: (found.verdict is not Verdict.OOM, found.fits, found.recommendation))


def _row(found: Fit) -> list[str]:
    has_no_answer = found.verdict is Verdict.UNKNOWN and not found.limit
    counts = ["?" if has_no_answer else f"{count:,}" for count in (found.limit, found.recommendation)]
    return [card_label(found), size(found.available_bytes), *counts, f"{found.margin:.1%}", basis(found)]


def _rates(fits: Sequence[Fit]) -> str:
    rates = [f"{rate_text(found)} on {card_label(found)}" for found in fits if found.samples_per_second]
    return f"At its recommended batch: about {', '.join(rates)}." if rates else ""


def _remarks(fits: Sequence[Fit], deciding: Fit) -> list[str]:
    """Return the reasons of the cards that the first line does not speak of."""
    lines = []
    for found in fits:
        if found.reasons and found is not deciding:
            doubt = "Could not tell. " if found.verdict is Verdict.UNKNOWN else ""
            lines.append(_prefix(found, fits) + doubt + sentences(found.reasons))
    return lines
