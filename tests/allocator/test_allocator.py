"""The allocator model, against allocator histories recorded on an H100 and against its invariants."""

import gzip
import json
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_catalog import MIB
from memplan import BadInputError
from memplan.allocator import UNLIMITED, AllocatorSettings, DriverAddresses, OldestFirst, block_size, make_allocator
from memplan.allocator.pool import address_of, size_of

HISTORIES = {
    path.name.removesuffix(".json.gz"): json.loads(gzip.decompress(path.read_bytes()))
    for path in sorted((Path(__file__).parents[1] / "data" / "allocator").iterdir())
}
PLAIN = [name for name, history in HISTORIES.items() if not {"cap_bytes", "alloc_conf"} & history["case"].keys()]
OTHER = [name for name in HISTORIES if name not in PLAIN]


class RecordedAddresses:
    def __init__(self, history):
        self._addresses = (address for action, address, _ in history["events"] if action == "segment_alloc")

    def reserve(self, size_bytes):
        return next(self._addresses)

    def release(self, address, size_bytes):
        pass


def replay(history, addresses):
    """Returns the peaks, and for each request whether it was met."""
    case, held, met = history["case"], {}, []
    settings = AllocatorSettings.parse(case.get("alloc_conf"))
    allocator = make_allocator(settings, addresses, case.get("cap_bytes", UNLIMITED))
    for action, address, size in history["events"]:
        if action in ("alloc", "oom"):
            held[address] = allocator.allocate(block_size(size))
            met.append(held[address] is not None)
        elif action == "free_completed":
            allocator.free(held.pop(address))
    return (allocator.peak_allocated_bytes, allocator.peak_reserved_bytes), met


def real_peaks(history):
    return history["result"]["peak_allocated_bytes"], history["result"]["peak_reserved_bytes"]


def test_all_histories_are_here():
    assert (len(PLAIN), len(OTHER)) == (11, 5)


@pytest.mark.parametrize("name", PLAIN + OTHER)
def test_a_history_replays_to_the_byte_given_its_addresses(name):
    history = HISTORIES[name]
    peaks, met = replay(history, RecordedAddresses(history))
    assert peaks == real_peaks(history)
    assert met == [action == "alloc" for action, _, _ in history["events"] if action in ("alloc", "oom")]
    assert met[-1] == history["result"]["fits"]


@pytest.mark.parametrize("name", PLAIN + OTHER)
def test_the_modelled_addresses_serve_nearly_as_well(name):
    peaks, met = replay(HISTORIES[name], DriverAddresses())
    assert peaks == pytest.approx(real_peaks(HISTORIES[name]), rel=0.001)
    assert met[-1] == HISTORIES[name]["result"]["fits"]


def new_allocator(alloc_conf=None, cap_bytes=UNLIMITED):
    return make_allocator(AllocatorSettings.parse(alloc_conf), OldestFirst(), cap_bytes)


@pytest.mark.parametrize(("size", "segment"), [(512, 2), (MIB, 2), (MIB + 512, 20), (10 * MIB, 10), (11 * MIB, 12)])
def test_segment_sizes(size, segment):
    allocator = new_allocator()
    allocator.allocate(size)
    assert allocator.reserved_bytes == segment * MIB


def test_a_block_with_a_small_remainder_counts_whole():
    assert size_of(new_allocator().allocate(11 * MIB)) == 12 * MIB


@pytest.mark.parametrize(("alloc_conf", "fits"), [(None, False), ("expandable_segments:True", True)])
def test_one_live_block_pins_its_segment_unless_segments_are_expandable(alloc_conf, fits):
    allocator = new_allocator(alloc_conf, cap_bytes=200 * MIB)
    allocator.free(allocator.allocate(100 * MIB))
    allocator.allocate(20 * MIB)
    assert (allocator.allocate(120 * MIB) is not None) == fits


def test_max_split_size_keeps_a_large_block_whole():
    allocator = new_allocator("max_split_size_mb:64", cap_bytes=200 * MIB)
    allocator.free(allocator.allocate(100 * MIB))
    allocator.allocate(20 * MIB)
    assert allocator.allocate(120 * MIB) is not None


@pytest.mark.parametrize("alloc_conf", [None, "expandable_segments:True"])
@pytest.mark.parametrize(("cap_bytes", "blocks"), [(200 * MIB, 10), (200 * MIB - 1, 9)])
def test_the_cap_can_be_filled_to_the_byte(alloc_conf, cap_bytes, blocks):
    allocator = new_allocator(alloc_conf, cap_bytes)
    assert sum(allocator.allocate(20 * MIB) is not None for _ in range(11)) == blocks


def bytes_up_to(mebibytes):
    """Drawn in MiB, since from a wide range Hypothesis mostly draws small numbers."""
    return st.builds(lambda whole, less: whole * MIB - less, st.integers(1, mebibytes), st.integers(0, MIB - 1))


@given(
    requests=st.lists(
        st.one_of(st.integers(1, 2 * MIB), bytes_up_to(90), st.integers(-50, -1)), min_size=20, max_size=120
    ),
    alloc_conf=st.sampled_from([None, "expandable_segments:True", "max_split_size_mb:32"]),
    addresses=st.sampled_from([DriverAddresses, OldestFirst]),
    cap_bytes=bytes_up_to(400),
)
def test_invariants(requests, alloc_conf, addresses, cap_bytes):
    """A negative request frees one of the live blocks."""
    allocator, live = make_allocator(AllocatorSettings.parse(alloc_conf), addresses(), cap_bytes), []
    for request in requests:
        if request < 0 and live:
            allocator.free(live.pop(request % len(live)))
        elif request > 0 and (block := allocator.allocate(block_size(request))):
            assert size_of(block) >= request
            live.append(block)
        elif request > 0:  # rounding up to segments or pages never adds as much as 40 MiB
            assert allocator.reserved_bytes + request + 40 * MIB > cap_bytes, "refused, though there was room"
        blocks = sorted([*live, *allocator.small.blocks, *allocator.large.blocks], key=address_of)
        assert all(address_of(a) + size_of(a) <= address_of(b) for a, b in pairwise(blocks))
        assert sum(map(size_of, live)) == allocator.allocated_bytes <= allocator.reserved_bytes <= cap_bytes
        assert sum(map(size_of, blocks)) == allocator.reserved_bytes
    for block in live:
        allocator.free(block)
    allocator.empty_cache()
    assert allocator.reserved_bytes == 0


def test_settings_are_spelled_as_for_pytorch():
    settings = AllocatorSettings.parse(" max_split_size_mb:128, roundup_power2_divisions:[256:1,>:2],backend:native")
    assert (settings.max_split_bytes, settings.unmodelled) == (128 * MIB, ("roundup_power2_divisions",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("expandable_segment:True", "Did you mean expandable_segments"),
        ("expandable_segments:yes", "True or False"),
        ("expandable_segments=True", "option:value"),
        ("max_split_size_mb:5", "at least 20"),
    ],
)
def test_bad_settings_are_named(text, message):
    with pytest.raises(BadInputError, match=message):
        AllocatorSettings.parse(text)
