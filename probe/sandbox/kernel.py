"""System calls that Python has no function for."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from .architectures import this_machine

PR_SET_NO_NEW_PRIVS, PR_SET_PTRACER = 38, 0x59616D61
CAPABILITIES_VERSION = 0x20080522
# With these, root changes the machine itself: LINUX_IMMUTABLE, NET_ADMIN, SYS_MODULE, SYS_RAWIO, SYS_PACCT, SYS_ADMIN,
# SYS_BOOT, SYS_TIME, MKNOD and AUDIT_CONTROL.
OVER_THE_MACHINE = (9, 12, 16, 17, 20, 21, 22, 25, 27, 30)

libc = ctypes.CDLL(None, use_errno=True)
libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def syscall(name: str, *arguments: Any) -> int:
    return checked(libc.syscall(this_machine().numbers[name], *arguments))


def prctl(option: int, value: int) -> int:
    return libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def gain_no_privileges() -> None:
    checked(prctl(PR_SET_NO_NEW_PRIVS, 1))


def give_up_the_machine() -> None:
    """After `gain_no_privileges`, no program that root starts gets these capabilities back."""
    header = (ctypes.c_uint32 * 2)(CAPABILITIES_VERSION, 0)
    sets = (ctypes.c_uint32 * 6)()
    syscall("capget", header, sets)
    dropped = sum(1 << capability for capability in OVER_THE_MACHINE)
    for position in range(3):  # effective, permitted and inheritable
        sets[position] &= ~dropped
    syscall("capset", header, sets)
