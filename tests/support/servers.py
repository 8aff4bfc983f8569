"""Servers on loopback that remember what reached them."""

import hashlib
import select
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        body = self.server.files.get(urlsplit(self.path).path)
        etag = f'"{hashlib.sha256(body or b"").hexdigest()}"'
        status = 404 if body is None else 304 if self.headers.get("if-none-match") == etag else 200
        self.server.seen.append((self.command, self.path, status))
        self.server.headers_seen.append(self.headers)
        self.send_response(status)
        self.send_header("ETag", etag)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("Content-Length", str(len(body) if status == 200 else 0))
        self.end_headers()
        if status == 200 and self.command != "HEAD":
            with suppress(OSError):
                self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_PATCH = answer

    def do_CONNECT(self):
        """As a proxy, whose every tunnel leads to the one port on loopback that the test chose."""
        self.server.seen.append((self.command, self.path, 200))
        self.server.headers_seen.append(self.headers)
        self.send_response(200)
        self.end_headers()
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", self.server.tunnel_port)) as far, suppress(OSError):
            other_end = {self.connection: far, far: self.connection}
            while True:
                ready = select.select(list(other_end), [], [])[0][0]
                if not (data := ready.recv(2**16)):
                    return
                other_end[ready].sendall(data)

    def log_message(self, *arguments):
        pass


@contextmanager
def web_server(files, certificate=None, handler=Handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.files = files
        server.seen = []
        server.headers_seen = []
        server.url = f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def was_reached(listener):
    return bool(select.select([listener], [], [], 0)[0])
