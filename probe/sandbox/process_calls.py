"""Every system call that acts on another process, or on what another process shares."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
from pathlib import Path

from .journal import Journal
from .kernel import failure
from .own_processes import OwnProcesses, proc_fields
from .refusal import Refused
from .tracer import Answer, Call

EVERY_PROCESS = -1
SHM_RDONLY = 0o10000
# Of shmctl, semctl and msgctl: IPC_RMID, IPC_SET, SETVAL and SETALL.
CHANGING_COMMANDS = (0, 1, 16, 17)
SYSTEM_V = {"shm": "shared memory segment", "sem": "semaphore set", "msg": "message queue"}
ADVICE = "Have the script do without it"


class ProcessCalls:
    def __init__(self, processes: OwnProcesses, journal: Journal, spared: int | None) -> None:
        """`spared` is a process of the probe that the workload must not take for its own."""
        self._processes, self._journal, self._spared = processes, journal, spared
        self._earlier = {kind: _system_v_ids(kind) for kind in SYSTEM_V}

    def _reaches(self, call: Call, process: int, action: str) -> bool:
        """If not, the action is noted as discarded."""
        status = proc_fields(process, "status")
        if not status:
            return False
        if int(status["Tgid"]) == self._spared:
            return status["Tgid"] == proc_fields(call.thread, "status").get("Tgid")
        if self._processes.has(process) or status["State"].startswith("Z"):
            return True
        self._journal.discarded(f"{action} process {status['Tgid']} ({status['Name']})")
        return False

    def kill(self, call: Call) -> Answer:
        target, number = call.integer(0), call.integer(1)
        if number == 0:  # it only asks whether they exist, which Landlock would refuse
            os.kill(target or -os.getpgid(call.thread), 0)
            return 0
        if target == EVERY_PROCESS:
            self._journal.discarded(f"{_signal_name(number)} to every process")
            return 0
        targets = [target] if target > 0 else _group(-target or os.getpgid(call.thread))
        if not any(os.path.exists(f"/proc/{process}") for process in targets):
            raise failure(errno.ESRCH)
        reached = [process for process in targets if self._reaches(call, process, f"{_signal_name(number)} to")]
        if reached == targets and all(map(self._processes.is_traced_here, targets)):
            return None
        for process in reached:  # Landlock keeps one rank from signalling another
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)
        return 0

    def signal_thread(self, call: Call, thread_at: int, number_at: int) -> Answer:
        return self._on(call, call.integer(thread_at), f"{_signal_name(call.integer(number_at))} to")

    def signal_descriptor(self, call: Call) -> Answer:
        process = proc_fields(call.thread, f"fdinfo/{call.integer(0)}").get("Pid")
        if process is None or call.integer(3):  # flags widen it to a group
            raise failure(errno.ENOSYS)
        return self._on(call, int(process), f"{_signal_name(call.integer(1))} to")

    def adjust(self, call: Call) -> Answer:
        return self._on(call, call.integer(0), f"{call.name} of")

    def set_priority(self, call: Call, one_process: int) -> Answer:
        """`one_process` is the first argument's value where the second is a process, and no group or user."""
        if call.integer(0) != one_process:
            self._journal.discarded(f"{call.name} of a group of processes")
            return 0
        return self._on(call, call.integer(1) or call.thread, f"{call.name} of")

    def _on(self, call: Call, process: int, action: str) -> Answer:
        if not os.path.exists(f"/proc/{process}"):
            raise failure(errno.ESRCH)
        return None if self._reaches(call, process, action) else 0

    def control_system_v(self, call: Call, kind: str, command_at: int) -> Answer:
        if call.integer(0) in self._earlier[kind] and call.integer(command_at) & 0xFF in CHANGING_COMMANDS:
            self._journal.discarded(f"a change of the System V {SYSTEM_V[kind]} {call.integer(0)}")
            return 0
        return None

    def use_system_v(self, call: Call, kind: str) -> Answer:
        only_reads = kind == "shm" and call.integer(2) & SHM_RDONLY
        if call.integer(0) in self._earlier[kind] and not only_reads:
            raise Refused(f"used the System V {SYSTEM_V[kind]} {call.integer(0)}", "another program made it", ADVICE)
        return None

    def use_message_queue(self, call: Call) -> Answer:
        raise Refused(f"used the message queue /{call.text(0)}", "any program may read it", ADVICE)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _group(group: int) -> list[int]:
    members = []
    for process in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(process) == group:
                members.append(process)
    return members


def _system_v_ids(kind: str) -> set[int]:
    table = Path("/proc/sysvipc", kind)
    return {int(line.split()[1]) for line in table.read_text().splitlines()[1:]} if table.exists() else set()
