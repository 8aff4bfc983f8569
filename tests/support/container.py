"""Runs its arguments with some system calls refused, as a container refuses namespaces and mounts."""

import ctypes
import errno
import os
import struct
import sys

# For x86-64 and for 64-bit Arm.
NUMBERS = {"mount": (165, 40), "unshare": (272, 97), "setns": (308, 268), "landlock_create_ruleset": (444, 444)}
IN_CONTAINER = [sys.executable, __file__, "mount,unshare,setns"]
WITHOUT_LANDLOCK = [sys.executable, __file__, "landlock_create_ruleset"]
WITHOUT_ANY_GUARD = [sys.executable, __file__, ",".join(NUMBERS)]


def instruction(operation, operand, skip_unless_true=0):
    return struct.pack("HBBI", operation, 0, skip_unless_true, operand)


def refuse(names):
    load_number, if_equal, answer = 0x20, 0x15, 0x06
    code = instruction(load_number, 0)
    for name in names:
        code += instruction(if_equal, NUMBERS[name][os.uname().machine == "aarch64"], skip_unless_true=1)
        code += instruction(answer, 0x50000 | errno.EPERM)
    code += instruction(answer, 0x7FFF0000)
    buffer = ctypes.create_string_buffer(code)
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, 1, 0, 0, 0) == 0  # no new privileges, without which only root may add a filter
    assert prctl(22, 2, struct.pack("HP", len(code) // 8, ctypes.addressof(buffer)), 0, 0) == 0


if __name__ == "__main__":
    refuse(sys.argv[1].split(","))
    os.execvp(sys.argv[2], sys.argv[2:])
