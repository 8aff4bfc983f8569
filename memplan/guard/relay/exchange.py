"""One connection of the program, from its first byte to its last."""

import hashlib
import json
import re
import socket
import ssl
from contextlib import suppress

import h11

from memplan.guard import layout
from memplan.guard.relay.certificates import Certificates
from memplan.guard.relay.messages import CHUNK_BYTES, Peer
from memplan.guard.relay.reads import Reader, only_reads
from memplan.guard.relay.route import ProxyRefusedError, Route

_REQUEST_LINE = re.compile(rb"[A-Z]+ \S+ HTTP/1\.[01]\r?\n")
_TLS_HANDSHAKE = b"\x16\x03"
_WEB_PORTS = (80, 443)
# A client that is silent for so long is taken to wait for the server's first word, as those of MySQL and SMTP do.
_SILENCE_S = 5


class Exchange:
    def __init__(self, folder: str, certificates: Certificates, reader: Reader) -> None:
        self._folder = folder
        self._certificates = certificates
        self._reader = reader

    def carry(self, connection: socket.socket, route: Route) -> None:
        start = _first_bytes(connection, is_web=route.port in _WEB_PORTS or route.tunnel is not None)
        if start == b"":
            self._hold_back(f"a connection to {route}")
        elif start and start.startswith(_TLS_HANDSHAKE):
            self._carry_tls(connection, route)
        elif start and _REQUEST_LINE.match(start):
            self._carry_http(connection, route)
        else:
            self._swallow(connection, route)

    def _carry_tls(self, connection: socket.socket, route: Route) -> None:
        names = [route.host]

        def choose_certificate(secured: ssl.SSLSocket, name: str | None, context: object) -> None:
            names.append(name or route.host)
            secured.context = self._certificates.as_server(names[-1])

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = choose_certificate  # type: ignore[assignment]
        try:
            secured = context.wrap_socket(connection, server_side=True)
        except OSError:  # the client pins its server's certificate, or speaks only HTTP/2
            self._leave_unanswered(f"TLS to {route.secured(names[-1])}")
            return
        with secured:
            self._carry_http(secured, route.secured(names[-1]))

    def _carry_http(self, connection: socket.socket, route: Route) -> None:
        program = Peer(connection, h11.SERVER)
        while request := self._next_request(program, route):
            if request.method == b"CONNECT":
                self._carry_tunnel(request, program, route)
                return
            if not only_reads(request):
                self._pretend(request, program, route)
            elif route.port is None:  # a daemon's reads need not be harmless, nor are they downloads
                self._leave_unanswered(route.describe(request))
                return
            else:
                self._read(request, program, route)
            if program.http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                return
            program.http.start_next_cycle()

    def _next_request(self, program: Peer, route: Route) -> h11.Request | None:
        try:
            event = program.next_event()
        except h11.RemoteProtocolError:
            self._leave_unanswered(f"a connection to {route}")
            return None
        return event if isinstance(event, h11.Request) else None

    def _carry_tunnel(self, request: h11.Request, program: Peer, route: Route) -> None:
        if route.tunnel or route.tls_name or route.port is None:  # the relay follows one plain proxy alone
            self._leave_unanswered(f"a tunnel through {route}")
            return
        program.next_event()
        program.send(h11.Response(status_code=200, headers=[], reason=b"Connection established"))
        self.carry(program.socket, route.through(request))

    def _read(self, request: h11.Request, program: Peer, route: Route) -> None:
        try:
            self._reader.pass_on(request, program, route)
        except (OSError, h11.ProtocolError, ProxyRefusedError) as error:
            if program.http.our_state is not h11.SEND_RESPONSE:  # one side hung up halfway, and the other will see it
                return
            if isinstance(error, ssl.SSLError):  # the program may check certificates less, or have one of its own
                self._leave_unanswered(f"{route.describe(request)} ({error.reason})")
            else:
                layout.log(self._folder, layout.UNREACHABLE, route.describe(request))
            status = error.args[0] if isinstance(error, ProxyRefusedError) else 502
            program.respond(status, [(b"Content-Length", b"0"), (b"Connection", b"close")], [], b"Not reached")

    def _pretend(self, request: h11.Request, program: Peer, route: Route) -> None:
        """Take the request, and answer as if it had worked."""
        what = route.describe(request)
        self._hold_back(what)
        digest = hashlib.md5(usedforsecurity=False)  # object stores answer with it, and their clients may check
        for chunk in program.body():
            digest.update(chunk)
        if request.method in (b"GET", b"HEAD", b"OPTIONS"):  # these are made for their answer
            self._leave_unanswered(what)
        headers = [(b"ETag", f'"{digest.hexdigest()}"'.encode())]
        body = b""
        if request.method in (b"POST", b"PATCH"):
            body = json.dumps({layout.MADE_UP_KEY: what}).encode()
            headers.append((b"Content-Type", b"application/json"))
        program.respond(200, [*headers, (b"Content-Length", str(len(body)).encode())], [body], b"OK")

    def _swallow(self, connection: socket.socket, route: Route) -> None:
        """Take whatever is sent, and find out whether the program wanted an answer.

        It is sent one byte. TCP resets a connection that is closed with a byte unread, and else ends it cleanly.
        """
        what = f"a connection to {route}"
        self._hold_back(what)
        with suppress(OSError):
            connection.sendall(b"\n")
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(CHUNK_BYTES):
                pass
            if not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._leave_unanswered(what)

    def _hold_back(self, what: str) -> None:
        layout.log(self._folder, layout.HELD_BACK, what)

    def _leave_unanswered(self, what: str) -> None:
        self._hold_back(what)
        layout.log(self._folder, layout.UNANSWERED, what)


def _first_bytes(connection: socket.socket, is_web: bool) -> bytes | None:
    """Return them without taking them, or None if the client stays silent."""
    connection.settimeout(None if is_web else _SILENCE_S)
    try:
        return connection.recv(CHUNK_BYTES, socket.MSG_PEEK)
    except TimeoutError:
        return None
    finally:
        connection.settimeout(None)
