"""Sizes for property tests."""

from hypothesis import strategies as st

from gpu_catalog import GIB, MIB


def sizes_up_to(gibibytes):
    """Mostly of a card's order. Drawn as one wide range of bytes, more than half would be under a MiB."""
    parts = st.tuples(st.sampled_from(range(gibibytes)), st.sampled_from(range(1024)), st.integers(0, MIB - 1))
    return parts.map(lambda part: part[0] * GIB + part[1] * MIB + part[2]) | st.integers(0, gibibytes * GIB)
