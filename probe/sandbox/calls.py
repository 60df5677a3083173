"""Which system calls the tracer sees, and what answers each."""

from __future__ import annotations

import errno
import os
import socket
from collections import Counter
from pathlib import Path
from typing import Any, Callable

from zeromatrix.protocol.sandbox import Sandbox

from . import readers
from .asking import ASKING, TracerRequest
from .file_calls import AT_EMPTY_PATH, FileCalls, Name
from .journal import Journal
from .kernel import failure
from .overlay import DownloadOverlay, Overlay
from .own_processes import OwnProcesses
from .places import SandboxPlaces
from .process_calls import ProcessCalls
from .seccomp import IF_ANY_BIT, IF_EQUAL, Exemption
from .socket_calls import SocketCalls
from .tracer import Answer, Call
from .untouched import UNTRACED, Untouched

# A method, and the arguments that it takes after the call.
Handling = tuple[Any, ...]
PATH, LINK, AT, LINK_AT = Name(0), Name(0, follow=False), Name(1, 0), Name(1, 0, follow=False)
SECOND_LINK, SECOND_LINK_AT = Name(1, follow=False), Name(3, 2, follow=False)


def _all(names: str, handler: Callable[..., Answer], *details: Any) -> dict[str, Handling]:
    return dict.fromkeys(names.split(), (handler, *details))


READING_CALLS = {
    **_all("stat access execve statfs getxattr listxattr", FileCalls.read, PATH),
    **_all("lstat readlink lgetxattr llistxattr", FileCalls.read, LINK),
    **_all("newfstatat faccessat2", FileCalls.read, Name(1, 0, 3)),
    "inotify_add_watch": (FileCalls.read, Name(1)),
    "readlinkat": (FileCalls.read, LINK_AT),
    "faccessat": (FileCalls.read, AT),
    "execveat": (FileCalls.read, Name(1, 0, 4)),
    "statx": (FileCalls.read, Name(1, 0, 2)),
    "chdir": (FileCalls.change_folder, PATH),
    "fchdir": (FileCalls.change_folder, None),
    "getcwd": (FileCalls.working_folder,),
    "getdents64": (FileCalls.list_folder,),
}
WRITING_CALLS = {
    "open": (FileCalls.open, PATH, 1),
    "creat": (FileCalls.open, PATH, None),
    "openat": (FileCalls.open, AT, 2),
    "truncate": (FileCalls.truncate,),
    **_all("chmod chown utime utimes setxattr removexattr", FileCalls.set_attribute, PATH),
    **_all("lchown lsetxattr lremovexattr", FileCalls.set_attribute, LINK),
    **_all("futimesat fchmodat", FileCalls.set_attribute, AT),
    **_all("utimensat fchmodat2", FileCalls.set_attribute, Name(1, 0, 3)),
    "fchownat": (FileCalls.set_attribute, Name(1, 0, 4)),
    **_all("fchmod fchown fsetxattr fremovexattr", FileCalls.set_attribute_of_descriptor),
    "mkdir": (FileCalls.make_folder, LINK),
    "mkdirat": (FileCalls.make_folder, LINK_AT),
    "symlink": (FileCalls.make, SECOND_LINK),
    "symlinkat": (FileCalls.make, Name(2, 1, follow=False)),
    "mknod": (FileCalls.make, LINK),
    "mknodat": (FileCalls.make, LINK_AT),
    "rmdir": (FileCalls.remove, LINK, True),
    "unlink": (FileCalls.remove, LINK, False),
    "unlinkat": (FileCalls.remove, LINK_AT, None),
    "rename": (FileCalls.rename, LINK, SECOND_LINK),
    "renameat": (FileCalls.rename, LINK_AT, SECOND_LINK_AT),
    "renameat2": (FileCalls.rename, LINK_AT, SECOND_LINK_AT, 4),
    "link": (FileCalls.link, LINK, SECOND_LINK),
    "linkat": (FileCalls.link, Name(1, 0, 4, follow=False), SECOND_LINK_AT),
}
SOCKET_CALLS: dict[str, Handling] = {
    "socket": (SocketCalls.make_datagram_socket,),
    "bind": (SocketCalls.bind,),
    "getsockname": (SocketCalls.own_address,),
    "connect": (SocketCalls.reach, 1),
    "sendto": (SocketCalls.reach, 4),
    "sendmsg": (SocketCalls.send_messages,),
    "sendmmsg": (SocketCalls.send_messages, 2),
}
ADJUSTING = "prlimit64 sched_setaffinity sched_setscheduler sched_setparam sched_setattr migrate_pages"
PROCESS_CALLS = {
    "kill": (ProcessCalls.kill,),
    **_all("tkill rt_sigqueueinfo", ProcessCalls.signal_thread, 0, 1),
    **_all("tgkill rt_tgsigqueueinfo", ProcessCalls.signal_thread, 1, 2),
    "pidfd_send_signal": (ProcessCalls.signal_descriptor,),
    **_all(f"{ADJUSTING} process_vm_writev", ProcessCalls.adjust),
    "setpriority": (ProcessCalls.set_priority, os.PRIO_PROCESS),
    "ioprio_set": (ProcessCalls.set_priority, 1),
    "shmctl": (ProcessCalls.control_system_v, "shm", 1),
    "msgctl": (ProcessCalls.control_system_v, "msg", 1),
    "semctl": (ProcessCalls.control_system_v, "sem", 2),
    "shmat": (ProcessCalls.use_system_v, "shm"),
    **_all("msgsnd msgrcv", ProcessCalls.use_system_v, "msg"),
    **_all("mq_open mq_unlink", ProcessCalls.use_message_queue),
}
TRACED = [*READING_CALLS, *WRITING_CALLS, *SOCKET_CALLS, *PROCESS_CALLS]
EXEMPTIONS = [
    Exemption("newfstatat", 3, IF_ANY_BIT, AT_EMPTY_PATH),  # the C library's fstat
    Exemption("newfstatat", 0, IF_EQUAL, UNTRACED),
    Exemption("openat", 0, IF_EQUAL, UNTRACED),
    Exemption("socket", 1, IF_ANY_BIT, socket.SOCK_STREAM),  # raw and sequenced sockets have that bit too
    Exemption("sendto", 5, IF_EQUAL, 0),  # with no address
    *(Exemption(name, 0, IF_EQUAL, 0) for name in ADJUSTING.split()),  # of the caller itself
]
# These would get past the tables. Programs do without them, as they do on an older kernel or in a container.
ABSENT = (
    *("open_by_handle_at", "io_uring_setup", "openat2", "file_setattr"),
    *("setxattrat", "getxattrat", "listxattrat", "removexattrat"),
    *("mount", "umount2", "move_mount", "mount_setattr", "pivot_root", "chroot", "setns"),
    *("ptrace", "pidfd_getfd"),
)


class Calls:
    """Make it in the tracer."""

    def __init__(self, sandbox: Sandbox, places: SandboxPlaces, job_folder: Path, spared: int | None) -> None:
        journal, processes = Journal(job_folder), OwnProcesses(job_folder)
        self._overlay = Overlay(sandbox, places)
        untouched = Untouched(sandbox, lambda folder: self._overlay.state_of(folder, os.getpid()))
        self._files = FileCalls(self._overlay, untouched, processes, journal)
        self._download_files = FileCalls(DownloadOverlay(sandbox, places), untouched, processes, journal)
        self._sockets = SocketCalls(sandbox, job_folder, self._overlay, self._files)
        self._processes = ProcessCalls(processes, journal, spared)
        self._downloading: Counter[int] = Counter()

    def answer(self, call: Call) -> Answer:
        owner: object
        if call.name == "faccessat" and call.integer(0) == ASKING:
            return self._grant(call, call.integer(2))
        if call.name in READING_CALLS:
            owner, (handler, *details) = self._files, READING_CALLS[call.name]
        elif call.name in WRITING_CALLS:
            owner, (handler, *details) = self._files_for(call), WRITING_CALLS[call.name]
        elif call.name in SOCKET_CALLS:
            owner, (handler, *details) = self._sockets, SOCKET_CALLS[call.name]
        else:
            owner, (handler, *details) = self._processes, PROCESS_CALLS[call.name]
        return handler(owner, call, *details)

    def _files_for(self, call: Call) -> FileCalls:
        if self._downloading and (call.thread in self._downloading or readers.is_xet(call.thread)):
            return self._download_files
        return self._files

    def _grant(self, call: Call, request: int) -> int:
        asker = Counter([call.thread])
        if request == TracerRequest.SURVEY:
            return self._overlay.state_of(call.text(1), call.thread)
        if request == TracerRequest.START_HTTP:
            self._sockets.guarded_clients += asker
        elif request == TracerRequest.END_HTTP:
            self._sockets.guarded_clients -= asker
        elif request == TracerRequest.START_DOWNLOAD:
            self._downloading += asker
        elif request == TracerRequest.END_DOWNLOAD:
            self._downloading -= asker
        else:
            raise failure(errno.EINVAL)
        return 0
