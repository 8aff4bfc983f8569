"""Takes from root what would let it reach past a guard, and says which devices a program may write to."""

import ctypes
import glob
import struct

from memplan.guard.linux.system import checked, libc

_SET_NO_NEW_PRIVS = 38
_CAPABILITIES_VERSION_3 = 0x20080522
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, NET_BIND_SERVICE, IPC_LOCK, SYS_NICE and SYS_RESOURCE:
# those for files, for the program's own processes and for pinned memory. The rest mount, reboot or set the clock.
_KEPT_CAPABILITIES = sum(1 << number for number in (0, 1, 3, 4, 5, 6, 7, 10, 14, 23, 24))
_HARMLESS_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
_GPU_DEVICES = ("nvidia*", "gdrdrv", "kfd", "dri", "dxg", "infiniband")


def drop_privileges() -> None:
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_VERSION_3, 0))
    sets = ctypes.create_string_buffer(24)  # effective, permitted and inheritable, in a lower and an upper half
    checked(libc.capget(header, sets), "capget")
    kept = [lower_half & _KEPT_CAPABILITIES for lower_half in struct.unpack_from("3I", sets)]
    checked(libc.capset(header, struct.pack("6I", *kept, 0, 0, 0)), "capset")


def forbid_new_privileges() -> None:
    """Neither a setuid program nor one that root starts gets back what was dropped."""
    checked(libc.prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl")


def writable_devices() -> list[str]:
    return [path for pattern in (*_HARMLESS_DEVICES, *_GPU_DEVICES) for path in glob.glob(f"/dev/{pattern}")]
