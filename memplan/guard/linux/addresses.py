"""Reads a socket's address, and finds out who is behind it."""

import ipaddress
import os
import re
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

_LISTENING = "0A"
_UNIX_DATAGRAMS = "0002"


class Address(NamedTuple):
    name: str
    """A host's number, a Unix socket's path, or @ and its abstract name."""
    port: int | None = None

    def __str__(self) -> str:
        return self.name if self.port is None else f"{self.name}:{self.port}"

    @property
    def is_path(self) -> bool:
        return self.port is None and not self.name.startswith("@")


def parse_address(raw: bytes) -> Address | None:
    """Return None for one that names no other socket, such as that of the kernel's netlink."""
    (family,) = struct.unpack_from("H", raw.ljust(2, b"\0"))
    if family == socket.AF_UNIX and len(raw) > 2:
        if raw[2] == 0:
            return Address(os.fsdecode(raw[2:].replace(b"\0", b"@")))  # as /proc/net/unix writes it
        path = os.fsdecode(raw[2:].partition(b"\0")[0])
        return Address(f"./{path}" if path.startswith("@") else path)
    port = int.from_bytes(raw[2:4], "big")
    if family == socket.AF_INET and len(raw) >= 8:
        return Address(str(ipaddress.IPv4Address(raw[4:8])), port)
    if family == socket.AF_INET6 and len(raw) >= 24:
        host = ipaddress.IPv6Address(raw[8:24])
        return Address(str(host.ipv4_mapped or host), port)
    return None


def is_this_machine(host: str) -> bool:
    address = ipaddress.ip_address(host)
    if address.is_loopback or address.is_unspecified:
        return True
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    # The route to one of this machine's addresses starts from that very address. Nothing is sent to learn it.
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return ipaddress.ip_address(probe.getsockname()[0]) == address
    return False


def inodes_on_port(port: int, *, datagrams: bool) -> set[int]:
    """Return the sockets of this machine that would receive on a port."""
    protocol = "udp" if datagrams else "tcp"
    rows = [*_table(protocol), *_table(f"{protocol}6")]
    on_port = (row for row in rows if int(row[1].rpartition(":")[2], 16) == port)
    return {int(row[9]) for row in on_port if datagrams or row[3] == _LISTENING}


def inodes_named(abstract_name: str) -> set[int]:
    return {int(row[6]) for row in _table("unix", columns=8) if row[7:] == [abstract_name]}


def is_unix_datagram(inode: int) -> bool:
    return any(int(row[6]) == inode and row[4] == _UNIX_DATAGRAMS for row in _table("unix", columns=8))


def name_servers() -> set[Address]:
    with suppress(OSError), open("/etc/resolv.conf", errors="replace") as file:
        return {Address(host, 53) for host in re.findall(r"^nameserver\s+([\w.:]+)", file.read(), re.MULTILINE)}
    return set()


def _table(name: str, columns: int = 11) -> list[list[str]]:
    try:
        with open(f"/proc/net/{name}", errors="surrogateescape") as file:
            lines = file.read().split("\n")[1:-1]
    except FileNotFoundError:  # a kernel without IPv6
        return []
    rows = (line.split(maxsplit=columns - 1) for line in lines)
    return [row for row in rows if len(row) >= columns - 1]
