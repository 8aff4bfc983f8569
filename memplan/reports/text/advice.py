"""The report of `memplan advise`."""

import shlex

from memplan.advice.options import Advice, Change, Option
from memplan.reports.text.estimate import PARTS, estimate_headline, verdict_text
from memplan.reports.text.layout import accept_hint, assumption_list, paragraph, printable, sections, size, titled_list

_INDENT = "   "


def render_advice(advice: Advice) -> str:
    """It must have been worded."""
    return sections(
        estimate_headline(advice.estimate),
        paragraph(verdict_text(advice.estimate)),
        accept_hint([advice.estimate]),
        _peak_tensors(advice),
        paragraph(_introduction(advice)),
        *(_option(number, option) for number, option in enumerate(advice.options, start=1)),
        titled_list("Not proven by simulation, but worth a try", map(_unproven, advice.unproven)),
        assumption_list([advice.estimate]),
    )


def _peak_tensors(advice: Advice) -> str:
    lines = []
    for group in advice.peak_tensors:
        tensors = group.largest if group.count == 1 else f"{group.count:,} tensors up to {group.largest}"
        what = ", ".join(filter(None, [PARTS[f"{group.role}_bytes"][0].lower(), group.largest and tensors]))
        lines.append(printable(f"{size(group.size_bytes):>12}  {what}"))
        lines += [printable(f"{'':14}{group.line}: {group.line.code}")] if group.line else []
    return "\n".join(["What makes the peak", *lines]) if lines else ""


def _unproven(change: Change) -> str:
    return f"Use {change.title}. Cost: {change.cost} {change.warning}"


def _introduction(advice: Advice) -> str:
    if advice.options:
        return "Each of these fits in simulation, with the safety margin. Those that change least come first."
    if advice.estimate.fits:
        return "Nothing needs to change."
    if advice.obstacle:
        return "No fix can be proven. " + ("" if advice.obstacle == advice.estimate.reason else advice.obstacle)
    if advice.estimate.workload.command:
        return "No change from outside is enough. With {batch} in the command, batch sizes are tried too."
    return "No fix was found, and no catalogued card would do. Try a smaller input or a smaller model."


def _option(number: int, option: Option) -> str:
    estimate = option.estimate
    lines = [
        paragraph(option.title[0].upper() + option.title[1:], f"{number}. "),
        _field("Memory", f"needs {size(estimate.needed_bytes)} of {size(estimate.available_bytes)}"),
        *([] if estimate.workload.command else [_field("Flags", shlex.join(option.flags))]),
    ]
    for change in option.changes:
        lines += _change(change, is_alone=len(option.changes) == 1)
    return "\n".join(lines)


def _change(change: Change, is_alone: bool) -> list[str]:
    lines = [_field("Cost", change.cost if is_alone else f"{change.title}: {change.cost}")]
    if change.warning:
        lines.append(_field("Warning", change.warning))
    return lines + [f"{_INDENT}| {printable(line)}" for line in change.code]


def _field(name: str, text: str) -> str:
    return paragraph(text, f"{_INDENT}{name + ':':<9}")
