"""Stops a process and all its descendants at chosen system calls, by seccomp and ptrace. For x86-64 Linux."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import signal
import struct
from collections.abc import Iterable, Mapping
from typing import Callable, NamedTuple, Union

CONT, GETREGS, SETREGS, SYSCALL, SEIZE, LISTEN = 7, 12, 13, 24, 0x4206, 0x4208
# TRACESYSGOOD, FORK, VFORK, CLONE, EXEC and SECCOMP; and EXITKILL, so that nothing runs on without its tracer.
OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
EVENT_EXEC, EVENT_SECCOMP, EVENT_STOP, CALL_ENDED, WAIT_ALL = 4, 7, 128, signal.SIGTRAP | 0x80, 0x40000000
JOB_CONTROL = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# Positions in user_regs_struct.
ARGUMENTS, RESULT, NUMBER, STACK = (14, 13, 12, 7, 9, 8), 10, 15, 19
RED_ZONE, LONGEST_PATH = 128, 4096

PR_SET_NO_NEW_PRIVS, PR_SET_PTRACER = 38, 0x59616D61
SECCOMP, SET_MODE_FILTER, KEEP_SPECULATION = 317, 1, 4
LOAD, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
ALLOW, TRACE, NO_SUCH_CALL = 0x7FFF0000, 0x7FF00000, 0x50000 | errno.ENOSYS
X86_64, X32_CALLS = 0xC000003E, 0x40000000

libc = ctypes.CDLL(None, use_errno=True)
libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
Registers = ctypes.c_long * 27


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, value: int) -> int:
    return libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def filter_calls(traced: Iterable[int], unless: Iterable[tuple[int, int, int, int]], absent: Iterable[int]) -> None:
    """For this thread and all that it starts. Each of `unless` is a call, an argument, a test and its value."""
    program = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, X86_64), (RETURN, 0, 0, NO_SUCH_CALL)]
    program += [(LOAD, 0, 0, 0), (IF_AT_LEAST, 0, 1, X32_CALLS), (RETURN, 0, 0, NO_SUCH_CALL)]
    for number, argument, test, value in unless:
        program += [(IF_EQUAL, 0, 4, number), (LOAD, 0, 0, 16 + 8 * argument), (test, 0, 1, value)]
        program += [(RETURN, 0, 0, ALLOW), (LOAD, 0, 0, 0)]
    for numbers, action in ((traced, TRACE), (absent, NO_SUCH_CALL)):
        for number in numbers:
            program += [(IF_EQUAL, 0, 1, number), (RETURN, 0, 0, action)]
    program.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    checked(prctl(PR_SET_NO_NEW_PRIVS, 1))
    if libc.syscall(SECCOMP, SET_MODE_FILTER, KEEP_SPECULATION, header):  # that flag came with Linux 4.17
        checked(libc.syscall(SECCOMP, SET_MODE_FILTER, 0, header))


def attach(process: int) -> None:
    os.close(os.open(f"/proc/{process}/mem", os.O_RDWR))  # first: once attached, giving up would kill it
    checked(libc.ptrace(SEIZE, process, None, OPTIONS))


class Call:
    """A system call that a thread is about to make."""

    def __init__(self, thread: int, registers: ctypes.Array[ctypes.c_long]) -> None:
        self.thread, self.number = thread, registers[NUMBER]
        self.arguments: list[int] = [registers[at] for at in ARGUMENTS]

    def integer(self, position: int) -> int:
        return ctypes.c_int(self.arguments[position]).value

    def read(self, address: int, size: int) -> bytes:
        """It is shorter where the thread's memory ends."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        except OSError:
            raise OSError(errno.EFAULT, "bad address") from None
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            if os.pwrite(memory, data, address) != len(data):
                raise OSError(errno.EFAULT, "bad address")
        finally:
            os.close(memory)

    def text(self, position: int) -> str:
        text, end, _ = self.read(self.arguments[position], LONGEST_PATH).partition(b"\0")
        if not end:
            raise OSError(errno.ENAMETOOLONG, "too long")
        return os.fsdecode(text)


class Changed(NamedTuple):
    """Lets the call go ahead with other arguments. Bytes are passed by their address."""

    arguments: Mapping[int, bytes | int]
    # Called once it has ended, for the result to give in place of the kernel's.
    result: Callable[[], int] | None = None


# None lets the call go ahead. A number is its result, and the kernel does nothing.
Answer = Union[Changed, int, None]


class Tracer:
    def __init__(self, answer: Callable[[Call], Answer]) -> None:
        self._answer = answer
        self._under_way: dict[int, tuple[Call, Changed]] = {}

    def run(self) -> None:
        """Returns when the last traced thread has ended."""
        while True:
            try:
                thread, status = os.waitpid(-1, WAIT_ALL)
            except ChildProcessError:
                return
            if not os.WIFSTOPPED(status):
                self._under_way.pop(thread, None)
                continue
            event, number, request, passed_on = status >> 16, os.WSTOPSIG(status), CONT, 0
            if event == EVENT_SECCOMP:
                request = self._call_starts(thread)
            elif event == EVENT_EXEC:
                self._under_way.pop(thread, None)
            elif event == EVENT_STOP and number in JOB_CONTROL:
                request = LISTEN
            elif number == CALL_ENDED:
                self._call_ended(thread)
            elif not event:
                passed_on = number
            libc.ptrace(request, thread, None, passed_on)  # it fails only if the thread was killed meanwhile

    def _call_starts(self, thread: int) -> int:
        registers = Registers()
        if libc.ptrace(GETREGS, thread, None, registers):
            return CONT
        call, request = Call(thread, registers), CONT
        try:
            answer = self._answer(call)
            if isinstance(answer, Changed):
                self._pass(call, answer, registers)
                self._under_way[thread], request = (call, answer), SYSCALL
        except OSError as error:
            answer = -(error.errno or errno.EIO)
        if isinstance(answer, int):
            registers[NUMBER], registers[RESULT] = -1, answer
        if answer is not None:
            with contextlib.suppress(ProcessLookupError):
                checked(libc.ptrace(SETREGS, thread, None, registers))
        return request

    @staticmethod
    def _pass(call: Call, changed: Changed, registers: ctypes.Array[ctypes.c_long]) -> None:
        free, values = registers[STACK] - RED_ZONE, {}
        for position, value in changed.arguments.items():
            if isinstance(value, bytes):
                free = (free - len(value) - 1) & ~15
                call.write(free, value + b"\0")
            values[position] = free if isinstance(value, bytes) else value
        for position, number in values.items():
            registers[ARGUMENTS[position]] = number

    def _call_ended(self, thread: int) -> None:
        """A program may count on a system call to leave its arguments in their registers."""
        call, changed = self._under_way.pop(thread)
        registers = Registers()
        with contextlib.suppress(OSError):  # killed meanwhile
            checked(libc.ptrace(GETREGS, thread, None, registers))
            for position in changed.arguments:
                registers[ARGUMENTS[position]] = call.arguments[position]
            if changed.result and registers[RESULT] >= 0:
                registers[RESULT] = changed.result()
            checked(libc.ptrace(SETREGS, thread, None, registers))
