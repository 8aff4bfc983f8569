"""Has the kernel refuse every write outside the scratch folder. It needs no privilege and no namespace."""

import os
import struct

from memplan.guard.linux.privileges import writable_devices
from memplan.guard.linux.system import syscall

_ASK_FOR_VERSION = 1
_PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_REFER = 1 << 13
_TRUNCATE = 1 << 14


def version() -> int:
    """Raise OSError if this kernel has no Landlock."""
    return syscall("landlock_create_ruleset", None, 0, _ASK_FOR_VERSION)


def forbid_writes_outside(folder: str) -> None:
    """No version covers a file's mode, owner and times, so the supervisor has to."""
    on_files = _WRITE_FILE
    on_folders = _REMOVE_AND_MAKE
    if version() >= 2:
        on_folders |= _REFER
    if version() >= 3:
        on_files |= _TRUNCATE
    ruleset = syscall("landlock_create_ruleset", struct.pack("Q", on_files | on_folders), 8, 0)
    try:
        _allow(ruleset, folder, on_files | on_folders)
        # CUDA names its threads through /proc. The supervisor keeps the program from the rest of that.
        for path in ("/proc", *writable_devices()):
            _allow(ruleset, path, on_files)
        syscall("landlock_restrict_self", ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        syscall("landlock_add_rule", ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)
