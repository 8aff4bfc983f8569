"""The sizes other than the batch that `fit` can search."""

from enum import StrEnum

from memplan.errors import BadInputError


class Size(StrEnum):
    SEQ_LEN = "seq-len"
    NEW_TOKENS = "new-tokens"
    IMAGE_SIZE = "image-size"
    OWN = "size"
    """Whatever `{size}` stands for in a command line."""


def size_named(find: str | None) -> Size | None:
    """Return None for the batch size."""
    if find in (None, "batch", "batch-size"):
        return None
    try:
        return Size(str(find).lower().replace("_", "-"))
    except ValueError:
        raise BadInputError(f"--find cannot search {find!r}. Choose from {', '.join(Size)}.") from None
