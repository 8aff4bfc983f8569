"""The way that a connection has taken so far: to an address, perhaps through a proxy's tunnel, perhaps into TLS."""

import re
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

import h11

from memplan.guard.relay.messages import Peer

_CONNECT_S = 60
# Tokens travel in paths too, as those of webhooks do, and a report may end up in a public log.
_POSSIBLE_SECRET = re.compile(r"[\w:-]{20,}")


class ProxyRefusedError(Exception):
    """Its argument is the status with which the proxy answered."""


@dataclass(frozen=True)
class Route:
    name: str
    port: int | None
    """None for a Unix socket."""
    tunnel: h11.Request | None = None
    """The program's own CONNECT, with the credentials for its proxy."""
    tls_name: str = ""

    def __str__(self) -> str:
        if self.tunnel:
            return self.tunnel.target.decode()
        return self.name if self.port is None else f"{self.tls_name or self.name}:{self.port}"

    @property
    def host(self) -> str:
        return (urlsplit(f"//{self}").hostname or "") if self.tunnel else self.name

    def through(self, tunnel: h11.Request) -> "Route":
        return replace(self, tunnel=tunnel)

    def secured(self, tls_name: str) -> "Route":
        return replace(self, tls_name=tls_name)

    def url_of(self, request: h11.Request) -> str:
        target = request.target.decode()
        if not target.startswith("/"):  # a proxy is given the whole address
            return target
        host = dict(request.headers).get(b"host", b"").decode("latin-1")
        place = host if host and self.port else str(self)
        return f"{'https' if self.tls_name else 'http'}://{place}{target}"

    def describe(self, request: h11.Request) -> str:
        url = urlsplit(self.url_of(request))
        place = url.netloc.rpartition("@")[2]
        return f"{request.method.decode()} {place}{_POSSIBLE_SECRET.sub('...', url.path)}"

    def open(self, trusted: Callable[[], ssl.SSLContext]) -> socket.socket:
        """Take the same way, to the real server."""
        connection = socket.create_connection((self.name, self.port or 0), timeout=_CONNECT_S)
        try:
            if self.tunnel:
                _dig_tunnel(connection, self.tunnel)
            if self.tls_name:
                connection = trusted().wrap_socket(connection, server_hostname=self.tls_name)
        except BaseException:
            connection.close()
            raise
        connection.settimeout(None)  # how long to wait for an answer is up to the program
        return connection


def _dig_tunnel(connection: socket.socket, tunnel: h11.Request) -> None:
    proxy = Peer(connection, h11.CLIENT)
    headers = {b"host": tunnel.target, **dict(tunnel.headers)}
    proxy.send(h11.Request(method="CONNECT", target=tunnel.target, headers=list(headers.items())), h11.EndOfMessage())
    status = proxy.response().status_code
    if status != 200:
        raise ProxyRefusedError(status)
