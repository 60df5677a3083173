"""Stops a process and all its descendants at the system calls that seccomp hands over, by ptrace."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import signal
import struct
from collections.abc import Mapping
from typing import Callable, NamedTuple, Union

from .architectures import Architecture, this_machine
from .kernel import checked, failure, libc

POKEDATA, CONT, SYSCALL, GETREGSET, SETREGSET, SEIZE, LISTEN = 5, 7, 24, 0x4204, 0x4205, 0x4206, 0x4208
GENERAL_REGISTERS, CALL_REGISTER = 1, 0x404
# TRACESYSGOOD, FORK, VFORK, CLONE, EXEC and SECCOMP; and EXITKILL, so that nothing runs on without its tracer.
OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
EVENT_EXEC, EVENT_SECCOMP, EVENT_STOP, IN_A_CALL, WAIT_ALL = 4, 7, 128, signal.SIGTRAP | 0x80, 0x40000000
JOB_CONTROL = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
RED_ZONE, LONGEST_PATH = 128, 4096
WORD = struct.Struct("Q")


def attach(process: int) -> None:
    os.close(os.open(f"/proc/{process}/mem", os.O_RDONLY))  # first: once attached, giving up would kill it
    checked(libc.ptrace(SEIZE, process, None, OPTIONS))


class Call:
    """A system call that a thread is about to make."""

    def __init__(self, thread: int, name: str, arguments: list[int]) -> None:
        self.thread, self.name, self.arguments = thread, name, arguments

    def integer(self, position: int) -> int:
        return ctypes.c_int(self.arguments[position]).value

    def read(self, address: int, size: int) -> bytes:
        """It is shorter where the thread's memory ends."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        except OSError:
            raise failure(errno.EFAULT) from None
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        """Word by word, as gVisor lets nothing be written through /proc."""
        if missing := -len(data) % WORD.size:
            data += self.read(address + len(data), missing).ljust(missing)
        for count, (word,) in enumerate(WORD.iter_unpack(data)):
            if libc.ptrace(POKEDATA, self.thread, address + count * WORD.size, word):
                raise failure(errno.EFAULT)

    def text(self, position: int) -> str:
        text, end, _ = self.read(self.arguments[position], LONGEST_PATH).partition(b"\0")
        if not end:
            raise failure(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def opened(self, descriptor: int) -> str:
        """What one of the thread's descriptors leads to, as /proc names it."""
        try:
            return os.readlink(f"/proc/{self.thread}/fd/{descriptor}")
        except FileNotFoundError:
            raise failure(errno.EBADF) from None


class Changed(NamedTuple):
    """Lets the call go ahead with other arguments. Bytes are passed by their address."""

    arguments: Mapping[int, bytes | int]
    # Called with the kernel's result if the call has succeeded. It gives the result that the thread gets.
    result: Callable[[int], int] | None = None


# None lets the call go ahead. A number is its result, and the kernel does nothing.
Answer = Union[Changed, int, None]


class _Registers:
    """Those of the one thread that is being served."""

    def __init__(self, machine: Architecture) -> None:
        self.values = (ctypes.c_long * machine.register_count)()
        self._machine = machine
        self._vector = _vector_of(self.values)
        self._size = ctypes.sizeof(self.values)

    def load(self, thread: int) -> None:
        self._vector[1] = self._size  # gVisor leaves 0 there after `store`
        checked(libc.ptrace(GETREGSET, thread, GENERAL_REGISTERS, self._vector))

    def store(self, thread: int) -> None:
        checked(libc.ptrace(SETREGSET, thread, GENERAL_REGISTERS, self._vector))

    def skip_the_call(self, thread: int, result: int) -> None:
        if self._machine.has_call_register_set:
            no_call = ctypes.c_int(-1)
            checked(libc.ptrace(SETREGSET, thread, CALL_REGISTER, _vector_of(no_call)))
        else:
            self.values[self._machine.call_number] = -1
        self.values[self._machine.result] = result


def _vector_of(data: ctypes.Array[ctypes.c_long] | ctypes.c_int) -> ctypes.Array[ctypes.c_size_t]:
    return (ctypes.c_size_t * 2)(ctypes.addressof(data), ctypes.sizeof(data))


class Tracer:
    def __init__(self, answer: Callable[[Call], Answer]) -> None:
        self._answer = answer
        self._machine = this_machine()
        self._names = {number: name for name, number in self._machine.numbers.items()}
        self._registers = _Registers(self._machine)
        self._under_way: dict[int, tuple[Call, Changed]] = {}
        # gVisor and Linux before 4.8 stop at a call's entry after seccomp has. The first followed call shows it.
        self._stops_at_entry: bool | None = None
        self._entered: set[int] = set()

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
            with contextlib.suppress(ProcessLookupError):  # killed meanwhile
                if event == EVENT_SECCOMP:
                    request = self._call_starts(thread)
                elif event == EVENT_EXEC:
                    self._under_way.pop(thread, None)
                elif event == EVENT_STOP and number in JOB_CONTROL:
                    request = LISTEN
                elif number == IN_A_CALL:
                    request = self._in_a_call(thread)
                elif not event:
                    passed_on = number
                libc.ptrace(request, thread, None, passed_on)

    def _call_starts(self, thread: int) -> int:
        machine, registers = self._machine, self._registers
        registers.load(thread)
        name = self._names[registers.values[machine.call_number]]
        call = Call(thread, name, [registers.values[position] for position in machine.arguments])
        try:
            answer = self._answer(call)
            if isinstance(answer, Changed):
                self._pass(call, answer)
        except OSError as error:
            answer = -(error.errno or errno.EIO)
        if answer is None:
            return CONT
        if isinstance(answer, int):
            registers.skip_the_call(thread, answer)
            registers.store(thread)
            return CONT
        registers.store(thread)
        self._under_way[thread] = call, answer
        self._entered.discard(thread)
        return SYSCALL

    def _pass(self, call: Call, changed: Changed) -> None:
        registers = self._registers.values
        free, values = registers[self._machine.stack_pointer] - RED_ZONE, {}
        for position, value in changed.arguments.items():
            if isinstance(value, bytes):
                free = (free - len(value) - 1) & ~15
                call.write(free, value + b"\0")
            values[position] = free if isinstance(value, bytes) else value
        for position, number in values.items():
            registers[self._machine.arguments[position]] = number

    def _in_a_call(self, thread: int) -> int:
        self._registers.load(thread)
        result = self._registers.values[self._machine.result]
        if self._stops_at_entry is None:
            self._stops_at_entry = result == -errno.ENOSYS
        if self._stops_at_entry and thread not in self._entered:
            self._entered.add(thread)
            return SYSCALL
        self._call_ended(thread, result)
        return CONT

    def _call_ended(self, thread: int, result: int) -> None:
        """A program may count on a system call to leave its arguments in their registers."""
        call, changed = self._under_way.pop(thread)
        registers = self._registers.values
        for position in changed.arguments:
            registers[self._machine.arguments[position]] = call.arguments[position]
        if changed.result and result >= 0:
            try:
                result = changed.result(result)
            except OSError as error:
                result = -(error.errno or errno.EIO)
        registers[self._machine.result] = result  # last: on aarch64 it shares a register with the first argument
        self._registers.store(thread)
