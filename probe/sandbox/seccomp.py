"""The filter that tells the kernel which system calls go to the tracer, and which a run doesn't have."""

from __future__ import annotations

import ctypes
import errno
import struct
from collections.abc import Iterable
from typing import NamedTuple

from .architectures import LAST_KNOWN_CALL, this_machine
from .kernel import gain_no_privileges, syscall

SET_MODE_FILTER, KEEP_SPECULATION = 1, 4
LOAD, IF_EQUAL, IF_ABOVE, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
ALLOW, TRACE, NO_SUCH_CALL = 0x7FFF0000, 0x7FF00000, 0x50000 | errno.ENOSYS
# Offsets in seccomp_data.
NUMBER, ARCHITECTURE, FIRST_ARGUMENT = 0, 4, 16


class Exemption(NamedTuple):
    """A traced call passes by itself where the low half of one argument meets a test."""

    call: str
    argument: int
    test: int
    value: int


def filter_calls(traced: Iterable[str], exemptions: Iterable[Exemption], absent: Iterable[str]) -> None:
    """For this thread and all that it starts. A call that is newer than our table is absent too."""
    machine = this_machine()
    program = [(LOAD, 0, 0, ARCHITECTURE), (IF_EQUAL, 1, 0, machine.audit_code), (RETURN, 0, 0, NO_SUCH_CALL)]
    program += [(LOAD, 0, 0, NUMBER), (IF_ABOVE, 0, 1, LAST_KNOWN_CALL), (RETURN, 0, 0, NO_SUCH_CALL)]
    for call, argument, test, value in exemptions:
        program += [(IF_EQUAL, 0, 4, machine.numbers[call]), (LOAD, 0, 0, FIRST_ARGUMENT + 8 * argument)]
        program += [(test, 0, 1, value), (RETURN, 0, 0, ALLOW), (LOAD, 0, 0, NUMBER)]
    for names, action in ((traced, TRACE), (absent, NO_SUCH_CALL)):
        for name in names:
            if name in machine.numbers:
                program += [(IF_EQUAL, 0, 1, machine.numbers[name]), (RETURN, 0, 0, action)]
    program.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    gain_no_privileges()
    try:
        syscall("seccomp", SET_MODE_FILTER, KEEP_SPECULATION, header)
    except OSError:  # that flag came with Linux 4.17
        syscall("seccomp", SET_MODE_FILTER, 0, header)
