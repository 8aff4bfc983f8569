"""The report of `memplan explain`."""

from dataclasses import replace
from typing import Any

from gpu_catalog import GIB
from memplan.diagnosis.causes import Cause
from memplan.diagnosis.explanation import Explanation
from memplan.diagnosis.refit import Refit
from memplan.reports.fit import render_fits
from memplan.reports.text import paragraph, sections, size, table
from memplan.reports.wording import sentences, worded

_NOTHING_FOUND = (
    "No out-of-memory error was found. A job that ends without a word may have run out of the host's memory: "
    "look in `dmesg`, or in the scheduler's record of the job."
)
_TITLES = {
    Cause.TOO_LARGE: "THE JOB IS TOO LARGE",
    Cause.FRAGMENTATION: "FRAGMENTATION",
    Cause.OTHER_PROCESS: "ANOTHER PROCESS",
    Cause.SINGLE_HUGE_ALLOCATION: "ONE HUGE ALLOCATION",
    Cause.MEMORY_CAP: "A MEMORY CAP",
    Cause.HOST_MEMORY: "HOST MEMORY",
    Cause.UNKNOWN: "CAUSE UNKNOWN",
}
_NEXT_STEPS = {
    Cause.TOO_LARGE: "Use a smaller batch, mixed precision or checkpointing.",
    Cause.FRAGMENTATION: (
        "Run with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or before torch 2.1 and on Windows "
        "with max_split_size_mb:128."
    ),
    Cause.OTHER_PROCESS: (
        "Find it with nvidia-smi or rocm-smi and stop it, or pick a free GPU with CUDA_VISIBLE_DEVICES. "
        "If it is another rank, call torch.cuda.set_device first and give torch.load a map_location."
    ),
    Cause.SINGLE_HUGE_ALLOCATION: (
        "Check the shapes at the last line of the traceback, for a broadcast that was not meant or an input that is "
        "far too long. If they are right, work in chunks."
    ),
    Cause.MEMORY_CAP: (
        "Raise or remove the cap: look for set_per_process_memory_fraction, and for per_process_memory_fraction in "
        "PYTORCH_CUDA_ALLOC_CONF."
    ),
    Cause.HOST_MEMORY: (
        "Use fewer DataLoader workers or load less at once, or give the job more RAM (--mem in Slurm) and more shared "
        "memory (--shm-size in Docker)."
    ),
    Cause.UNKNOWN: (
        "Watch nvidia-smi or its like while the job starts, to see whether the card fills and who fills it. "
        "If a smaller batch runs, the job was too large."
    ),
}


def explanation_to_dict(found: Explanation, after: Refit) -> dict[str, Any]:
    return {
        **worded_explanation(found).to_dict(),
        "reason": _reason(found) if found.cause else _NOTHING_FOUND,
        "next_step": _NEXT_STEPS[found.cause] if found.cause else "",
        "fit": after.fit and worded(after.fit).to_dict(),
        "estimate": after.estimate and worded(after.estimate).to_dict(),
        "fit_obstacle": sentences([after.obstacle]),
    }


def render_explanation(found: Explanation, after: Refit) -> str:
    if found.cause is None:
        return paragraph(_NOTHING_FOUND)
    return sections(
        f"{paragraph(_place(found))}\n{paragraph(found.message, '  ')}",
        paragraph(f"{_TITLES[found.cause]}. {_reason(found)} {sentences([found.ambiguity])}"),
        _figures(found),
        paragraph(_card(found)),
        paragraph(f"Next: {_NEXT_STEPS[found.cause]}"),
        paragraph(sentences([after.obstacle])),
        _failed_batch(after),
        render_fits([after.fit]) if after.fit else "",
    )


def _place(found: Explanation) -> str:
    rank, device = ("" if n is None else f", {name} {n}" for name, n in (("rank", found.rank), ("GPU", found.device)))
    ranks = f" from {len(found.ranks)} ranks" if len(found.ranks) > 1 else ""
    among = f" (one of {found.occurrences:,} messages{ranks})" if found.occurrences > 1 else ""
    return f"Line {found.line:,}{rank}{device}{among}:"


def _reason(found: Explanation) -> str:
    request = "the request" if found.requested_bytes is None else f"a request for {size(found.requested_bytes)}"
    match found.cause:
        case Cause.TOO_LARGE:
            return f"Its tensors took {size(found.allocated_bytes)}, which left no room for {request}.{_aside(found)}"
        case Cause.FRAGMENTATION:
            idle = size((found.reserved_bytes or 0) - (found.allocated_bytes or 0))
            return f"PyTorch held {idle} that it was not using, but in pieces too small for {request}."
        case Cause.OTHER_PROCESS:
            return f"About {size(found.other_processes_bytes)} of the card was not this job's, so {request} failed."
        case Cause.SINGLE_HUGE_ALLOCATION:
            return f"Whatever else is freed, {request} is too much for this device, or takes nearly all of it."
        case Cause.MEMORY_CAP:
            cap = f" of {size(found.allowed_bytes)}" if found.allowed_bytes else ""
            return f"The process has a cap{cap}, and {request} would have passed it."
        case Cause.HOST_MEMORY:
            return "It was the computer's own memory that ran out, not the GPU's."
    if found.capacity_bytes and found.allocated_bytes is not None:
        return (
            f"By these figures there was room for {request}. That happens when another process has just let memory go, "
            "when the driver limits single allocations, and on Windows when the host's memory is full."
        )
    return "The message has too few figures to tell why."


def _aside(found: Explanation) -> str:
    outside_bytes = (found.process_bytes or 0) - (found.reserved_bytes or found.allocated_bytes or 0)
    return f" The process also held {size(outside_bytes)} outside PyTorch." if outside_bytes > 2 * GIB else ""


def _figures(found: Explanation) -> str:
    figures = {
        "Requested": found.requested_bytes,
        "Free": found.free_bytes,
        "Allocated to tensors": found.allocated_bytes,
        "Reserved by PyTorch, in all": found.reserved_bytes,
        "Held by this process": found.process_bytes,
        "Held by other processes": found.other_processes_bytes,
        "Allowed": found.allowed_bytes,
        "Capacity": found.capacity_bytes,
    }
    rows = [(name, size(size_bytes)) for name, size_bytes in figures.items() if size_bytes is not None]
    return table(rows, ["At the failure", "Memory"], "lr") if rows else ""


def _card(found: Explanation) -> str:
    return f"By its capacity, the card is likely {' or '.join(found.likely_gpus)}." if found.likely_gpus else ""


def _failed_batch(after: Refit) -> str:
    failed = after.estimate
    if failed is None or failed.needed_bytes is None:
        return ""
    need = f"{size(failed.needed_bytes)} of {size(failed.available_bytes)}"
    return paragraph(f"Batch {failed.batch_size} is predicted to need {need}.")


def worded_explanation(found: Explanation) -> Explanation:
    return replace(found, doubt=sentences([found.ambiguity]))
