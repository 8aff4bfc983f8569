"""To tell a read from a write, the relay has to open TLS. It does so with an authority that lasts for one run."""

import os
import ssl
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from memplan.guard import layout

# By these, OpenSSL, requests, curl, git, boto3, Node and httplib2 find the certificates to trust.
TRUST_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "HTTPLIB2_CA_CERTS",
)


class Certificates:
    def __init__(self, folder: str, environment: dict[str, str]) -> None:
        self._folder = folder
        self._users_files = [environment[name] for name in TRUST_VARIABLES if name in environment]
        self._authority: Any = None
        self._as_server: dict[str, ssl.SSLContext] = {}
        self._as_client: ssl.SSLContext | None = None
        self._loaded: set[str] = set()
        self._lock = threading.Lock()
        self.variables = dict.fromkeys(TRUST_VARIABLES, os.path.join(folder, layout.AUTHORITY))
        """Set for the program, these make it trust the relay."""

    def make_authority(self) -> None:
        import trustme  # slow, so it is loaded while the keeper starts

        self._authority = trustme.CA(organization_name="memplan")
        Path(self._folder, layout.AUTHORITY).write_bytes(self._authority.cert_pem.bytes())

    def as_server(self, host: str) -> ssl.SSLContext:
        with self._lock:
            if host not in self._as_server:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.set_alpn_protocols(["http/1.1"])
                self._authority.issue_cert(host).configure_cert(context)
                self._as_server[host] = context
            return self._as_server[host]

    def as_client(self) -> ssl.SSLContext:
        """Return a context that trusts what the system, the user's variables and the program's own code trust."""
        import certifi

        with self._lock:
            self._as_client = self._as_client or ssl.create_default_context()
            wanted = {certifi.where(), *self._users_files, *layout.logged(self._folder, layout.TRUSTED)}
            for path in wanted - self._loaded:
                with suppress(OSError):  # the request will fail, and say which certificate it lacks
                    self._as_client.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
            self._loaded |= wanted
            return self._as_client
