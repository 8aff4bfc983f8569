"""HTTP/1.1 over a blocking socket."""

import socket
from collections.abc import Iterable, Iterator
from typing import Any

import h11

CHUNK_BYTES = 2**18
Headers = list[tuple[bytes, bytes]]


class Peer:
    """The other end of one connection, towards which the relay has the role of `h11.CLIENT` or `h11.SERVER`."""

    def __init__(self, connection: socket.socket, role: Any) -> None:
        self.socket = connection
        self.http = h11.Connection(role)

    def send(self, *events: h11.Event) -> None:
        for event in events:
            self.socket.sendall(self.http.send(event) or b"")

    def next_event(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(self.socket.recv(CHUNK_BYTES))
        return event

    def response(self) -> h11.Response:
        while not isinstance(event := self.next_event(), h11.Response):
            if isinstance(event, h11.ConnectionClosed):
                raise ConnectionResetError("the server hung up")
        return event

    def body(self) -> Iterator[bytes]:
        if self.http.they_are_waiting_for_100_continue:
            self.send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := self.next_event(), h11.Data):
            yield bytes(event.data)

    def respond(self, status: int, headers: Headers, body: Iterable[bytes], reason: bytes = b"") -> None:
        self.send(h11.Response(status_code=status, headers=headers, reason=reason))
        for chunk in body:
            self.send(h11.Data(data=chunk))
        self.send(h11.EndOfMessage())


def without(headers: Iterable[tuple[bytes, bytes]], *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]
