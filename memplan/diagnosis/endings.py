"""Whether a message ended the job, or the job got over it."""

import re
from collections.abc import Iterable, Iterator

from memplan.diagnosis.scanner import Message, readable
from memplan.findings import Note

_TAIL_BYTES = 2**14
_LINES_OF_PROGRESS = 3
# NCCL calls even its last words a warning.
_WARNS = re.compile(r"(?<!nccl )\bwarn(ing)?\b|\wwarning:|\[w[\d ]|\bw\d{4} |\b(caught|ignoring|skipping|retrying)\b")
_GOES_ON = re.compile(r"ignoring this choice|\b(retrying|skipping|falling back|trying again)\b")
_PROGRESS = re.compile(r"\b(step|epoch|iter\w*|batch)\W{0,3}\d|\bloss\W{1,4}\d|\d ?(it/s|s/it)")
_LAST_ERROR = re.compile(r"^(?:\[\w+\]: ?)?([\w.]*(?:Error|Exception): .*)", re.MULTILINE)
# What launchers and peers say when another process has failed.
_AFTERMATH = re.compile(
    r"(?i)memory|\boom\b|nccl|gloo|cuda|cudnn|cublas|child|process|signal|connection|engine|worker|actor"
)
_STOPPED_ON_PURPOSE = re.compile(r"DUE TO (TIME LIMIT|PREEMPTION)")


def is_warning(message: Message) -> bool:
    is_retry = message.error.ambiguity is not None and message.error.ambiguity.kind is Note.ALLOCATOR_RETRIES
    first_line = message.rest.splitlines()[0].lower()
    return is_retry or bool(_WARNS.search(message.lead.lower()) or _GOES_ON.search(first_line))


def was_survived(message: Message) -> bool:
    after = message.rest.lower().partition("traceback")[0].splitlines()[1:]
    return is_warning(message) or sum(bool(_PROGRESS.search(line)) for line in after) >= _LINES_OF_PROGRESS


def is_kill_on_purpose(message: Message) -> bool:
    is_kill = message.error.ambiguity is not None and message.error.ambiguity.kind is Note.KILLED_BY_ANYONE
    return is_kill and bool(_STOPPED_ON_PURPOSE.search(message.above + message.rest))


class Tail:
    """Keeps the end of a log as it streams by."""

    def __init__(self) -> None:
        self._data = b""

    def of(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._data = (self._data + block[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            yield block

    def other_error_after(self, message: Message) -> str:
        """The exception that the log ends with, if it has nothing to do with memory."""
        after = readable(self._data).rpartition(message.rest[:40])[2].partition("Traceback")[2]
        errors = [error for error in _LAST_ERROR.findall(after) if "ChildFailedError" not in error]
        return errors[-1] if errors and not _AFTERMATH.search(errors[-1]) else ""
