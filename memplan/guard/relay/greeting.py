"""How a connection tells the relay where it was meant to go. Must be valid in Python 3.8.

The relay's address is its port and a secret, which keeps other users of the machine from it.
"""

from __future__ import annotations

import json
import socket

HOST = "127.0.0.1"
_LONGEST_BYTES = 8192


def relay_port(relay: str) -> int:
    return int(relay.partition(":")[0])


def greeting(relay: str, name: str, port: int | None) -> bytes:
    """`name` is a host, or with no port a Unix socket."""
    return json.dumps([relay, name, port]).encode() + b"\n"


def connect_to_relay(relay: str, name: str, port: int | None) -> socket.socket:
    connection = socket.create_connection((HOST, relay_port(relay)))
    connection.sendall(greeting(relay, name, port))
    return connection


def read_greeting(connection: socket.socket, relay: str) -> tuple[str, int | None]:
    """Raise ValueError for a stranger."""
    with connection.makefile("rb", buffering=0) as unbuffered:
        claimed, name, port = json.loads(unbuffered.readline(_LONGEST_BYTES))
    if claimed != relay:
        raise ValueError("the secret is wrong")
    return name, port
