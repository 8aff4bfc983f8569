"""Makes the requests that only read, and remembers what really came back."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import h11

from memplan.guard.relay.certificates import Certificates
from memplan.guard.relay.messages import Headers, Peer, without
from memplan.guard.relay.route import Route
from memplan.guard.relay.store import Entry

# The Hub's client asks for the sizes of files with a POST, and `git clone` for its objects.
_READING_POSTS = re.compile(r"^/api/(models|datasets|spaces)/.+/paths-info/[^/]+$|/git-upload-pack$")
_OTHER_METHOD = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_OF_ONE_CONNECTION = (b"connection", b"keep-alive", b"proxy-connection", b"upgrade", b"expect")
_NOT_THE_WHOLE = (b"range", b"if-none-match", b"if-modified-since", b"content-length", b"transfer-encoding")


@dataclass
class Downloads:
    entries: dict[tuple[int, str], Path] = field(default_factory=dict)
    """By the size and SHA-256 of each body that arrived whole, where the relay's own store would have it."""
    commits: set[str] = field(default_factory=set)
    """Those that the Hub said its files are from."""


def only_reads(request: h11.Request) -> bool:
    headers = dict(request.headers)
    if headers.get(b"upgrade", b"").lower() == b"websocket" or any(name in headers for name in _OTHER_METHOD):
        return False
    if request.method == b"POST":
        return bool(_READING_POSTS.search(urlsplit(request.target.decode()).path))
    return request.method in (b"GET", b"HEAD")


class Reader:
    def __init__(self, certificates: Certificates) -> None:
        self._certificates = certificates
        self.downloads = Downloads()

    def pass_on(self, request: h11.Request, program: Peer, route: Route) -> None:
        is_whole = request.method == b"GET" and not any(name in _NOT_THE_WHOLE for name, _ in request.headers)
        entry = Entry(route.url_of(request), list(request.headers))
        with closing(entry), route.open(self._certificates.as_client) as connection:
            server = Peer(connection, h11.CLIENT)
            _ask(server, request, entry.conditions() if is_whole else [], program.body())
            response = server.response()
            self._note_commit(response)
            status = response.status_code
            headers = without(response.headers.raw_items(), *_OF_ONE_CONNECTION)
            if is_whole and status == 304 and entry.headers:
                program.respond(200, entry.headers, self._noting(entry.body(), entry), b"OK")
            elif is_whole and status == 200:
                body = entry.storing(without(response.headers, *_OF_ONE_CONNECTION), server.body())
                program.respond(status, headers, self._noting(body, entry), response.reason)
            else:
                program.respond(status, headers, server.body(), response.reason)

    def _note_commit(self, response: h11.Response) -> None:
        self.downloads.commits.update(value.decode() for name, value in response.headers if name == b"x-repo-commit")

    def _noting(self, body: Iterable[bytes], entry: Entry) -> Iterator[bytes]:
        digest = hashlib.sha256()
        size_bytes = 0
        for chunk in body:
            digest.update(chunk)
            size_bytes += len(chunk)
            yield chunk
        self.downloads.entries[size_bytes, digest.hexdigest()] = entry.path


def _ask(server: Peer, request: h11.Request, conditions: Headers, body: Iterable[bytes]) -> None:
    # A file is known for a download by its bytes, so they have to arrive as they will be saved.
    headers = [*without(request.headers.raw_items(), b"accept-encoding", *_OF_ONE_CONNECTION), *conditions]
    headers += [(b"Accept-Encoding", b"identity"), (b"Connection", b"close")]
    if b"host" not in dict(request.headers):  # HTTP/1.0 needs none
        headers.append((b"Host", b""))
    server.send(h11.Request(method=request.method, target=request.target, headers=headers))
    for chunk in body:
        server.send(h11.Data(data=chunk))
    server.send(h11.EndOfMessage())
