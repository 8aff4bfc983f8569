"""A replay told event by event, with addresses, as PyTorch's own memory history tells a real run."""

from typing import Literal, NamedTuple

from memplan.allocator.pool import address_of, size_of
from memplan.replay.player import Player


class Moment(NamedTuple):
    action: Literal["alloc", "free", "segment_alloc", "segment_free", "oom"]
    number: int
    """The allocation that is made, freed or refused, or for whose sake a segment comes or goes."""
    address: int
    size_bytes: int
    stream: int


def history_of(player: Player, events: list[int]) -> list[Moment]:
    moments: list[Moment] = []
    segment_streams: dict[int, int] = {}

    def tell_segment(address: int, change_bytes: int) -> None:
        if change_bytes > 0:
            segment_streams[address] = stream
            moments.append(Moment("segment_alloc", number, _short(address), change_bytes, stream))
        else:
            owner = segment_streams.get(address, stream)
            moments.append(Moment("segment_free", number, _short(address), -change_bytes, owner))

    player.allocator.on_reserve = tell_segment
    for event in events:
        number = max(event, ~event)
        stream = player.trace.placements.get(number, (0,))[0]
        if not player.play([event]):
            return [*moments, Moment("oom", number, 0, player.sizes[number], stream)]
        if block := player.held[number]:
            address = _short(address_of(block))
            moments.append(Moment("alloc" if event >= 0 else "free", number, address, size_of(block), stream))
    return moments


def _short(address: int) -> int:
    """The model's addresses have 90 bits, nearly all of them equal. Viewers need ones that fit in a double."""
    return address % 2**44 + (address >> 86 << 44)
