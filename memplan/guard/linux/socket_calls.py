"""Keeps the sockets of every process among the program's own processes.

A stream to any other socket is swapped for one to the relay, and a datagram is dropped. Neither fails, so a program
that only reports to a server carries on.
"""

import errno
import os
import socket
import struct
import threading
from collections.abc import Callable
from functools import partial

from memplan.guard import layout
from memplan.guard.linux import addresses
from memplan.guard.linux.addresses import Address, parse_address
from memplan.guard.linux.file_calls import FileCalls
from memplan.guard.linux.paths import place_of
from memplan.guard.linux.seccomp import Call, as_int
from memplan.guard.linux.supervisor import Handler
from memplan.guard.linux.system import AT_FDCWD
from memplan.guard.overlay import os_error
from memplan.guard.relay.greeting import connect_to_relay

_MESSAGE = struct.Struct("PIPNPNi4x")
_MESSAGE_IN_BATCH_BYTES = _MESSAGE.size + 8
_LONGEST_ADDRESS_BYTES = 128
_INTERNET_PROTOCOLS = (0, socket.IPPROTO_TCP, socket.IPPROTO_UDP)
# The C library and the GPU's driver try these by themselves, and do without them.
_OPTIONAL_SERVICES = ("/nscd/", "/sss/pipes/", "/run/systemd/", "/dbus", "/nvidia-", "/.X11-unix/")


class SocketCalls:
    def __init__(self, folder: str, relay: str, files: FileCalls | None) -> None:
        """With no relay the network is open, and only sockets in redirected folders need any help."""
        self._folder = folder
        self._relay = relay
        self._paths = files and files.paths
        self._own_inodes: set[int] = set()
        self._own_paths: set[str] = set()
        self._name_servers = addresses.name_servers()
        self._drains: dict[Address, socket.socket] = {}

    def handlers(self) -> dict[str, Handler]:
        on_paths: dict[str, Handler] = {"bind": self._bind, "connect": self._connect}
        if not self._relay:
            return on_paths
        return on_paths | {
            "socket": self._make,
            "listen": self._remember,
            "sendto": self._send_to,
            "sendmsg": self._send_message,
            "sendmmsg": self._send_messages,
        }

    def _make(self, call: Call, family: int, kind: int, protocol: int, *_: int) -> None:
        if as_int(family) in (socket.AF_UNIX, socket.AF_NETLINK):
            return
        is_internet = as_int(family) in (socket.AF_INET, socket.AF_INET6)
        is_plain = kind & 0xF in (socket.SOCK_STREAM, socket.SOCK_DGRAM) and as_int(protocol) in _INTERNET_PROTOCOLS
        if not (is_internet and is_plain):
            raise os_error(errno.EAFNOSUPPORT)

    def _remember(self, call: Call, descriptor: int, *_: int) -> None:
        self._own_inodes.add(_inode(call, descriptor))

    def _bind(self, call: Call, descriptor: int, pointer: int, size_bytes: int, *_: int) -> int | None:
        self._remember(call, descriptor)
        address = self._address(call, pointer, size_bytes)
        if address is None or not address.is_path:
            return None
        if self._paths and not self._paths.overlay.is_exempt(address.name):
            if os.path.lexists(self._paths.overlay.seen(address.name)):
                raise os_error(errno.EADDRINUSE)
            return _on_redirected_path(call, descriptor, self._paths.overlay.to_make(address.name), socket.socket.bind)
        if not os.path.lexists(address.name):
            self._own_paths.add(address.name)
        return None

    def _connect(self, call: Call, descriptor: int, pointer: int, size_bytes: int, *_: int) -> int | None:
        address = self._address(call, pointer, size_bytes)
        if address is None:
            return None
        if file := self._redirected(address):
            return _on_redirected_path(call, descriptor, file, socket.socket.connect)
        if self._may_reach(call, descriptor, address):
            return None
        if _is_datagram(call, descriptor):
            with socket.socket(type=socket.SOCK_DGRAM) as stand_in:
                stand_in.connect(self._drain_for(address).getsockname())
                return _swap(call, descriptor, stand_in)
        with connect_to_relay(self._relay, address.name, address.port) as stand_in:
            return _swap(call, descriptor, stand_in)

    def _send_to(
        self, call: Call, descriptor: int, buffer: int, count: int, flags: int, pointer: int, size_bytes: int
    ) -> int | None:
        address = self._address(call, pointer, size_bytes)
        if address and (file := self._redirected(address)):
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
                content = call.read(buffer, count)
                _with_short_path(file, partial(sender.sendto, content))
            return count
        return count if self._drops(call, descriptor, address) else None

    def _send_message(self, call: Call, descriptor: int, message: int, *_: int) -> int | None:
        pointer, size_bytes, parts, part_count = _MESSAGE.unpack(call.read(message, _MESSAGE.size))[:4]
        if not self._drops(call, descriptor, self._address(call, pointer, size_bytes)):
            return None
        return sum(count for _, count in struct.iter_unpack("PN", call.read(parts, 16 * part_count)))

    def _send_messages(self, call: Call, descriptor: int, messages: int, count: int, *_: int) -> int | None:
        starts = [messages + index * _MESSAGE_IN_BATCH_BYTES for index in range(as_int(count))]
        dropped = [self._send_message(call, descriptor, start) for start in starts]
        return None if all(size_bytes is None for size_bytes in dropped) else len(starts)

    def _drops(self, call: Call, descriptor: int, address: Address | None) -> bool:
        if address is None or self._may_reach(call, descriptor, address):
            return False
        self._hold_back(address)
        return True

    def _address(self, call: Call, pointer: int, size_bytes: int) -> Address | None:
        if not pointer:
            return None
        address = parse_address(call.read(pointer, min(as_int(size_bytes), _LONGEST_ADDRESS_BYTES)))
        if address is None or not address.is_path:
            return address
        if self._paths:
            return Address(self._paths.resolved_name(call, AT_FDCWD, address.name, follow=True))
        return Address(os.path.realpath(os.path.join(place_of(call, AT_FDCWD), address.name)))

    def _redirected(self, address: Address) -> str | None:
        if self._paths and address.is_path and (file := self._paths.overlay.seen(address.name)) != address.name:
            return file
        return None

    def _may_reach(self, call: Call, descriptor: int, address: Address) -> bool:
        """Raise the kernel's own error for a connection to an address of this machine at which nobody listens."""
        self._remember(call, descriptor)  # it may get a port now, at which another of the program's sockets answers
        if not self._relay or address in self._name_servers:
            return True
        if address.port is None:
            return self._may_reach_unix(address)
        if not addresses.is_this_machine(address.name):
            return False
        datagrams = _is_datagram(call, descriptor)
        listeners = addresses.inodes_on_port(address.port, datagrams=datagrams)
        if not listeners and not datagrams:
            raise os_error(errno.ECONNREFUSED)
        return bool(listeners) and listeners <= self._own_inodes

    def _may_reach_unix(self, address: Address) -> bool:
        if address.is_path:
            if address.name in self._own_paths or layout.is_within(address.name, [self._folder]):
                return True
            os.stat(address.name)
        else:
            named = addresses.inodes_named(address.name)
            if named & self._own_inodes:
                return True
            if not named:
                raise os_error(errno.ECONNREFUSED)
        if any(service in address.name for service in _OPTIONAL_SERVICES):
            raise os_error(errno.ECONNREFUSED)
        return False

    def _drain_for(self, address: Address) -> socket.socket:
        """Programs connect such a socket just to learn their own address, so only a datagram counts as held back."""
        if address not in self._drains:
            drain = self._drains[address] = socket.socket(type=socket.SOCK_DGRAM)
            drain.bind(("127.0.0.1", 0))
            threading.Thread(target=self._watch_drain, args=(drain, address), daemon=True).start()
        return self._drains[address]

    def _watch_drain(self, drain: socket.socket, address: Address) -> None:
        while True:
            drain.recv(1)
            self._hold_back(address)

    def _hold_back(self, address: Address) -> None:
        what = f"datagrams to {address}"
        if what not in layout.logged(self._folder, layout.HELD_BACK):
            layout.log(self._folder, layout.HELD_BACK, what)


def _inode(call: Call, descriptor: int) -> int:
    name = call.opened_at(descriptor)
    if not name.startswith("socket:["):
        raise os_error(errno.ENOTSOCK)
    return int(name.removeprefix("socket:[").removesuffix("]"))


def _is_datagram(call: Call, descriptor: int) -> bool:
    protocol = os.getxattr(f"/proc/{call.pid}/fd/{as_int(descriptor)}", "system.sockprotoname")
    if protocol.startswith(b"UNIX"):
        return addresses.is_unix_datagram(_inode(call, descriptor))
    return protocol.startswith(b"UDP")


def _swap(call: Call, descriptor: int, stand_in: socket.socket) -> int:
    flags = int(call.details_of(descriptor)["flags"], 8)
    stand_in.setblocking(not flags & os.O_NONBLOCK)
    call.give(stand_in.fileno(), flags, in_place_of=descriptor)
    return 0


def _on_redirected_path(call: Call, descriptor: int, file: str, act: Callable[[socket.socket, str], None]) -> int:
    """Bind or connect a Unix socket in the process's place."""
    kind = socket.SOCK_DGRAM if _is_datagram(call, descriptor) else socket.SOCK_STREAM
    with socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK) as stand_in:
        _with_short_path(file, partial(act, stand_in))
        return _swap(call, descriptor, stand_in)


def _with_short_path(file: str, act: Callable[[str], object]) -> None:
    """A socket's path may have only 107 bytes, which the scratch folder could use up."""
    folder = os.open(os.path.dirname(file), os.O_PATH)
    try:
        act(f"/proc/self/fd/{folder}/{os.path.basename(file)}")
    finally:
        os.close(folder)
