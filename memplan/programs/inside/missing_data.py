"""Tells a program that lacks its data from one that has a bug."""

import re

_MISSING_DATA_TYPES = re.compile(r"(File|Dataset|Entry)NotFound|NotADirectory|URLError|ConnectionError|ConnectError")
_MISSING_DATA_WORDS = re.compile(
    r"Dataset not found|not found or corrupted|Error downloading|The archive \S+ is not present|Found no valid file"
    r"|Found 0 (images|files)|couldn't connect to|num_samples=0"
)


def is_missing_data(error: BaseException) -> bool:
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    return bool(_MISSING_DATA_TYPES.search(kinds) or _MISSING_DATA_WORDS.search(str(error)))
