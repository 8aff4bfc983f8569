"""The guard on macOS: the system's sandbox refuses what Python's guard does not redirect."""

import json
import re
import subprocess

from memplan.guard.relay.greeting import relay_port

REFUSAL = "Operation not permitted"
"""What a program prints when the sandbox has refused it something. Nothing else tells of that."""

_ON_FILES = """
(version 1)
(allow default)
(deny file-write*)
(allow file-write* (subpath {folder}) (regex #"^/dev/(null|zero|dtracehelper|ptmx|tty.*|fd/.*)$"))
(deny appleevent-send)
(deny signal)
(allow signal (target same-sandbox))
"""
_ON_NETWORK = """
(deny network-outbound)
(allow network-outbound (remote ip "localhost:*") (subpath {folder}) (literal "/private/var/run/mDNSResponder"))
"""
# In a line of netstat, the first address is the local one, and its port follows the last dot.
_LOCAL_PORT = re.compile(r"^(?:tcp|udp)\S*\s+\d+\s+\d+\s+\S*\.(\d+)\s+\*\.\*", re.MULTILINE)


def in_sandbox(words: list[str], folder: str, relay: str) -> list[str]:
    """Return the command that runs these words in the sandbox. With no relay, the network is open."""
    quoted = json.dumps(folder, ensure_ascii=False)
    profile = _ON_FILES.format(folder=quoted)
    if relay:
        profile += _ON_NETWORK.format(folder=quoted)
        # The sandbox cannot tell whose a port is, so the program gets those on which nobody listens yet.
        for port in sorted(_ports_in_use() - {relay_port(relay)}):
            profile += f'(deny network-outbound (remote ip "localhost:{port}"))\n'
    return ["sandbox-exec", "-p", profile, *words]


def _ports_in_use() -> set[int]:
    listing = subprocess.run(["netstat", "-an"], capture_output=True, text=True, errors="replace").stdout
    return set(map(int, _LOCAL_PORT.findall(listing)))
