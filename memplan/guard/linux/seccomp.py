"""A seccomp filter that stops some system calls until another process has answered them."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterable
from contextlib import suppress

from memplan.guard.linux.system import AT_EMPTY_PATH, for_this_machine, number_of, syscall

# Instructions of classic BPF, and where the filter finds its input.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06
_NUMBER_OFFSET = 0
_MACHINE_OFFSET = 4
_ARGUMENTS_OFFSET = 16

_ALLOW = 0x7FFF0000
_NOTIFY = 0x7FC00000
_NO_SUCH_CALL = 0x00050000 | errno.ENOSYS

_SET_MODE_FILTER = 1
_NEW_LISTENER = 8
_WAIT_KILLABLE = 32
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_ADD_DESCRIPTOR = 0x40182103
_SET_FLAGS = 0x40082104
_CONTINUE = 1
_AT_THIS_NUMBER = 1
_WAKE_UP_ON_SAME_CORE = 1

_NOTIFICATION = struct.Struct("QIIiIQ6q")
_RESPONSE = struct.Struct("QqiI")
_LONGEST_PATH_BYTES = 4096

# These would do the work of a supervised call unseen. Their callers all fall back on the older ones.
_WITHHELD = ("io_uring_setup", "openat2")
_FIRST_TOO_NEW = "setxattrat"
# Calls that need no supervisor if this argument is zero: no address is given, or no signal sent.
_HARMLESS_IF_ZERO = {"sendto": 5, "kill": 1}
# Calls that only look at an open file if this argument says so.
_HARMLESS_IF_EMPTY_PATH = {"newfstatat": 3, "statx": 2}

_Instruction = tuple[int, int, int, int]


def install_filter(supervised: Iterable[str]) -> int:
    """Filter this thread and all that it starts. Return the descriptor on which the calls arrive."""
    instructions = _program(supervised)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in instructions))
    header = struct.pack("HP", len(instructions), ctypes.addressof(code))
    with suppress(OSError):  # from Linux 5.19 on, a signal need not restart a call that is being answered
        return syscall("seccomp", _SET_MODE_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, header)
    return syscall("seccomp", _SET_MODE_FILTER, _NEW_LISTENER, header)


def _program(supervised: Iterable[str]) -> list[_Instruction]:
    program = [
        (_LOAD, 0, 0, _MACHINE_OFFSET),
        (_JUMP_IF_EQUAL, 1, 0, for_this_machine(0xC000003E, 0xC00000B7) or 0),
        (_RETURN, 0, 0, _NO_SUCH_CALL),  # a 32-bit program has other numbers
        (_LOAD, 0, 0, _NUMBER_OFFSET),
        (_JUMP_IF_AT_LEAST, 0, 1, number_of(_FIRST_TOO_NEW) or 0),
        (_RETURN, 0, 0, _NO_SUCH_CALL),
    ]
    for name in (*_WITHHELD, *supervised):
        if (number := number_of(name)) is not None:
            decision = _decision(name)
            program += [(_JUMP_IF_EQUAL, 0, len(decision), number), *decision]
    return [*program, (_RETURN, 0, 0, _ALLOW)]


def _decision(name: str) -> list[_Instruction]:
    if name in _WITHHELD:
        return [(_RETURN, 0, 0, _NO_SUCH_CALL)]
    if name in _HARMLESS_IF_ZERO:
        argument = _HARMLESS_IF_ZERO[name]
        test = (_JUMP_IF_EQUAL, 0, 1, 0)
    elif name in _HARMLESS_IF_EMPTY_PATH:
        argument = _HARMLESS_IF_EMPTY_PATH[name]
        test = (_JUMP_IF_ANY_BIT, 0, 1, AT_EMPTY_PATH)
    else:
        return [(_RETURN, 0, 0, _NOTIFY)]
    load = (_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * argument)
    return [load, test, (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]


def hurry(listener: int) -> None:
    with suppress(OSError):  # Linux 6.6 and later
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_UP_ON_SAME_CORE)


def as_int(argument: int) -> int:
    """Return an argument of C's type `int`, whose register may hold anything in its upper half."""
    return (argument + 2**31) % 2**32 - 2**31


class UnreadableError(Exception):
    """The process does not let its memory be read, as after it has changed its user."""


class Call:
    """One system call, whose thread waits for the answer."""

    def __init__(self, listener: int) -> None:
        """Wait for the next."""
        received = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _RECEIVE, received)
        self._listener = listener
        self._id, self.pid, _, self.number, _, _, *self.arguments = _NOTIFICATION.unpack(received)

    def read(self, address: int, size_bytes: int) -> bytes:
        memory = self._open_memory(os.O_RDONLY)
        try:
            return os.pread(memory, size_bytes, address)
        except OSError:
            raise OSError(errno.EFAULT, "") from None
        finally:
            os.close(memory)

    def text(self, address: int) -> str:
        return os.fsdecode(self.read(address, _LONGEST_PATH_BYTES).partition(b"\0")[0])

    def write(self, address: int, content: bytes) -> None:
        memory = self._open_memory(os.O_WRONLY)
        try:
            os.pwrite(memory, content, address)
        finally:
            os.close(memory)

    def opened_at(self, descriptor: int) -> str:
        """Return the path of one of its descriptors, or a name such as `socket:[123]`."""
        try:
            return os.readlink(f"/proc/{self.pid}/fd/{as_int(descriptor)}")
        except FileNotFoundError:
            raise OSError(errno.EBADF, "") from None

    def details_of(self, descriptor: int) -> dict[str, str]:
        with open(f"/proc/{self.pid}/fdinfo/{as_int(descriptor)}") as file:
            fields = (line.partition(":") for line in file)
            return {name: value.strip() for name, _, value in fields}

    def give(self, descriptor: int, flags: int, in_place_of: int | None = None) -> int:
        """Give the process a copy of one of the supervisor's descriptors, and return its number there."""
        how = 0 if in_place_of is None else _AT_THIS_NUMBER
        request = struct.pack("QIIII", self._id, how, descriptor, as_int(in_place_of or 0), flags & os.O_CLOEXEC)
        return fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(request))

    def answer(self, result: int | None, error_number: int = 0) -> None:
        """With neither a result nor an error, the kernel carries the call out."""
        flags = _CONTINUE if result is None and not error_number else 0
        fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._id, result or 0, -error_number, flags))

    def _open_memory(self, flags: int) -> int:
        try:
            return os.open(f"/proc/{self.pid}/mem", flags)
        except PermissionError:
            raise UnreadableError from None
