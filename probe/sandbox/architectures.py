"""What differs between processors: the numbers of the system calls, and the registers that carry them."""

from __future__ import annotations

import platform
from typing import NamedTuple

# On x86-64 and on aarch64, which lacks the older forms.
NUMBERS: dict[str, tuple[int, int | None]] = {
    "access": (21, None),
    "bind": (49, 200),
    "capget": (125, 90),
    "capset": (126, 91),
    "chdir": (80, 49),
    "chmod": (90, None),
    "chown": (92, None),
    "chroot": (161, 51),
    "connect": (42, 203),
    "creat": (85, None),
    "execve": (59, 221),
    "execveat": (322, 281),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "fchdir": (81, 50),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "file_setattr": (469, 469),
    "fremovexattr": (199, 16),
    "fsetxattr": (190, 7),
    "futimesat": (261, None),
    "getcwd": (79, 17),
    "getdents64": (217, 61),
    "getsockname": (51, 204),
    "getxattr": (191, 8),
    "getxattrat": (464, 464),
    "inotify_add_watch": (254, 27),
    "io_uring_setup": (425, 425),
    "ioprio_set": (251, 30),
    "kill": (62, 129),
    "lchown": (94, None),
    "lgetxattr": (192, 9),
    "link": (86, None),
    "linkat": (265, 37),
    "listxattr": (194, 11),
    "listxattrat": (465, 465),
    "llistxattr": (195, 12),
    "lremovexattr": (198, 15),
    "lsetxattr": (189, 6),
    "lstat": (6, None),
    "migrate_pages": (256, 238),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "mount": (165, 40),
    "mount_setattr": (442, 442),
    "move_mount": (429, 429),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "msgctl": (71, 187),
    "msgrcv": (70, 188),
    "msgsnd": (69, 189),
    "newfstatat": (262, 79),
    "open": (2, None),
    "open_by_handle_at": (304, 265),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pidfd_getfd": (438, 438),
    "pidfd_send_signal": (424, 424),
    "pivot_root": (155, 41),
    "prlimit64": (302, 261),
    "process_vm_writev": (311, 271),
    "ptrace": (101, 117),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "removexattr": (197, 14),
    "removexattrat": (466, 466),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "seccomp": (317, 277),
    "semctl": (66, 191),
    "sendmmsg": (307, 269),
    "sendmsg": (46, 211),
    "sendto": (44, 206),
    "setns": (308, 268),
    "setpriority": (141, 140),
    "setxattr": (188, 5),
    "setxattrat": (463, 463),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "socket": (41, 198),
    "stat": (4, None),
    "statfs": (137, 43),
    "statx": (332, 291),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "tgkill": (234, 131),
    "tkill": (200, 130),
    "truncate": (76, 45),
    "umount2": (166, 39),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "utime": (132, None),
    "utimensat": (280, 88),
    "utimes": (235, None),
}
# The last call of Linux 6.17. Nobody has checked what a later one can change.
LAST_KNOWN_CALL = 469


class Architecture(NamedTuple):
    # As seccomp names it.
    audit_code: int
    numbers: dict[str, int]
    # The length of the kernel's array of registers, and positions in it.
    register_count: int
    arguments: tuple[int, ...]
    result: int
    call_number: int
    stack_pointer: int
    # Whether the number of the call under way is kept apart from the registers.
    has_call_register_set: bool


ARCHITECTURES = {
    "x86_64": Architecture(
        audit_code=0xC000003E,
        numbers={name: number for name, (number, _) in NUMBERS.items()},
        register_count=27,
        arguments=(14, 13, 12, 7, 9, 8),
        result=10,
        call_number=15,
        stack_pointer=19,
        has_call_register_set=False,
    ),
    "aarch64": Architecture(
        audit_code=0xC00000B7,
        numbers={name: number for name, (_, number) in NUMBERS.items() if number is not None},
        register_count=34,
        arguments=(0, 1, 2, 3, 4, 5),
        result=0,
        call_number=8,
        stack_pointer=31,
        has_call_register_set=True,
    ),
}


def this_machine() -> Architecture:
    return ARCHITECTURES[platform.machine()]
