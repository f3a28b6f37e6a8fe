"""What confines a sandbox process.

`Limits` are resource limits on CPU time, memory and output. `Isolation` is Linux's part: Landlock chooses the files
that a process may read, and seccomp its system calls.
"""

import ctypes
import math
import os
import platform
import resource
import signal
import struct
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

MB = 1 << 20
MAX_FILES = 64

# Only Landlock's first ABI is used, so that every kernel since 5.13 enforces the same rules.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF, RULE_PATH_BENEATH = 444, 445, 446, 1
READ_FILE, READ_DIR, EVERY_ACCESS = 1 << 2, 1 << 3, (1 << 13) - 1
O_PATH = 0o10000000  # `os` lacks it on macOS.
SET_PDEATHSIG, SET_DUMPABLE, SET_SECCOMP, SET_NO_NEW_PRIVS, MODE_FILTER = 1, 4, 22, 38, 2
LOAD, JUMP_IF_EQUAL, JUMP_IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
ALLOW, REFUSE, ABSENT = 0x7FFF0000, 0x00050001, 0x00050026  # The last two fail a call with EPERM and ENOSYS.
CLONE3, CLONE_THREAD, PTHREAD_FLAGS = 435, 0x10000, 0x7D0F00

AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# Every call that is allowed, with its number on each machine above.
SYSCALLS = {
    "read": (0, 63), "write": (1, 64), "readv": (19, 65), "writev": (20, 66), "lseek": (8, 62), "close": (3, 57),
    "open": (2, None), "openat": (257, 56), "getdents64": (217, 61), "getcwd": (79, 17),
    "stat": (4, None), "lstat": (6, None), "fstat": (5, 80), "newfstatat": (262, 79), "statx": (332, 291),
    "brk": (12, 214), "mmap": (9, 222), "mremap": (25, 216), "munmap": (11, 215), "mprotect": (10, 226),
    "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135), "rt_sigreturn": (15, 139), "futex": (202, 98),
    "clock_gettime": (228, 113), "clock_nanosleep": (230, 115), "nanosleep": (35, 101), "gettimeofday": (96, 169),
    "getpid": (39, 172), "gettid": (186, 178), "getrandom": (318, 278),
    "restart_syscall": (219, 128), "exit": (60, 93), "exit_group": (231, 94),
    "clone": (56, 220), "set_robust_list": (273, 99), "rseq": (334, 293),
}  # fmt: skip
# Landlock's first ABI lets a read-only open with O_TRUNC empty a file.
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For some calls: an argument's position, and the bits that it must not have.
FORBIDDEN_BITS = {
    "open": (1, WRITING),
    "openat": (2, WRITING),
    "mmap": (3, 0x1),  # MAP_SHARED pages outlive their mapping, and so escape the memory limit.
    "clock_gettime": (0, 1 << 31),  # Negative clocks are the CPU times of other processes.
    "clock_nanosleep": (0, 1 << 31),
    "clone": (0, ~PTHREAD_FLAGS & 0xFFFFFFFF),
}

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Limits:
    """What one sample may use. The candidate and the judge each get these."""

    cpu_seconds: float = 5.0
    memory_mb: int = 1024
    output_mb: int = 8
    wall_seconds: float | None = None
    threads: int = 64

    def __post_init__(self) -> None:
        if not all(0 < value < math.inf for value in (self.cpu_seconds, self.output_mb, self.idle_seconds)):
            raise ValueError("cpu_seconds, output_mb and wall_seconds must be positive")
        if self.memory_mb < 64:
            raise ValueError("memory_mb must be at least 64, or the interpreter itself does not fit")

    @property
    def idle_seconds(self) -> float:
        """The seconds for which a sample may sleep or block. Waiting for a core does not count."""
        default = max(10.0, min(10 * self.cpu_seconds, 30 + self.cpu_seconds))
        return default if self.wall_seconds is None else self.wall_seconds

    @property
    def starved_seconds(self) -> float:
        """The seconds after which a sample that has reached no limit counts as starved."""
        return 30 + 20 * self.idle_seconds

    def impose(self, package_bytes: int = 0) -> None:
        """Limits the calling process. The address space of its preloaded packages comes on top of `memory_mb`."""
        sizes = {
            # Whole seconds only, but it ends a program that ignores the finer timer below.
            resource.RLIMIT_CPU: math.ceil(self.cpu_seconds) + 1,
            resource.RLIMIT_FSIZE: self.output_mb * MB,
            resource.RLIMIT_NOFILE: MAX_FILES,
            resource.RLIMIT_CORE: 0,
        }
        if sys.platform == "linux":  # macOS rejects a limit on address space.
            sizes[resource.RLIMIT_AS] = self.memory_mb * MB + package_bytes
        for kind, size in sizes.items():
            resource.setrlimit(kind, (size, size))
        for number in (signal.SIGPROF, signal.SIGXFSZ, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, self.cpu_seconds)


class Isolation:
    """Rules that are built once, and entered by each forked process."""

    ruleset: int
    _filters: dict[bool, bytes]

    def __init__(self, packages: Iterable[Path] = ()) -> None:
        """Builds rules under which only the standard library and the folders of `packages` can be read."""
        if sys.platform != "linux" or platform.machine() not in AUDIT_ARCH or sys.maxsize < 1 << 32:
            raise OSError(f"isolation needs Linux on x86_64 or aarch64, not {platform.system()} {platform.machine()}")
        self._filters = {threads: seccomp_filter(platform.machine(), threads) for threads in (False, True)}
        self.ruleset = _call("Landlock", _libc.syscall, CREATE_RULESET, struct.pack("Q", EVERY_ACCESS), 8, 0)
        for folder in filter(Path.is_dir, map(Path, sys.path)):
            self._allow(folder, READ_DIR)
            for entry in folder.iterdir():
                # Installed packages are the user's files, and may hold a benchmark's solutions.
                if entry.exists() and entry.name not in ("site-packages", "dist-packages"):
                    self._allow(entry, READ_FILE)
        for folder in packages:
            self._allow(folder, READ_DIR | READ_FILE)

    def enter(self, threads: bool) -> None:
        """Confines the calling process for good."""
        _call("prctl", _libc.prctl, SET_DUMPABLE, 0, 0, 0, 0)  # A crash reporter would ignore RLIMIT_CORE.
        _call("prctl", _libc.prctl, SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _call("Landlock", _libc.syscall, RESTRICT_SELF, self.ruleset, 0)
        os.close(self.ruleset)
        code = ctypes.create_string_buffer(self._filters[threads])
        program = struct.pack("HP", len(self._filters[threads]) // 8, ctypes.addressof(code))
        _call("seccomp", _libc.prctl, SET_SECCOMP, MODE_FILTER, program, 0, 0)

    def _allow(self, path: Path, access: int) -> None:
        fd = os.open(path, O_PATH)
        _call("Landlock", _libc.syscall, ADD_RULE, self.ruleset, RULE_PATH_BENEATH, struct.pack("=Qi", access, fd), 0)
        os.close(fd)


def seccomp_filter(machine: str, threads: bool) -> bytes:
    """Returns a BPF program over `seccomp_data`: the call's number at 0, the machine at 4, and arguments from 16."""
    column = list(AUDIT_ARCH).index(machine)
    allow, refuse = (RETURN, 0, 0, ALLOW), (RETURN, 0, 0, REFUSE)
    code = [(LOAD, 0, 0, 4), (JUMP_IF_EQUAL, 1, 0, AUDIT_ARCH[machine]), refuse, (LOAD, 0, 0, 0)]
    # A filter cannot read the flags of `clone3`. Where that is absent, the C library calls `clone`.
    code += [(JUMP_IF_EQUAL, 0, 1, CLONE3), (RETURN, 0, 0, ABSENT)]
    for name, numbers in SYSCALLS.items():
        body = [allow]
        if name in FORBIDDEN_BITS:
            position, bits = FORBIDDEN_BITS[name]
            body = [(LOAD, 0, 0, 16 + 8 * position), (JUMP_IF_ANY_BIT, 0, 1, bits), refuse, allow]
        if name == "clone":  # It may start a thread, which shares its process's limits, and never a process.
            body[-1:] = [(JUMP_IF_ANY_BIT, 1, 0, CLONE_THREAD), refuse, allow if threads else refuse]
        if (number := numbers[column]) is not None:
            code += [(JUMP_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*code, refuse])


def die_with(parent: int) -> None:
    """Has the kernel kill this process when the thread that forked it ends. So `parent` must have only one thread."""
    if sys.platform == "linux":
        _call("prctl", _libc.prctl, SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def _call(feature: str, function: Callable[..., int], *arguments: int | bytes) -> int:
    result = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        raise OSError(f"the kernel refused {feature} ({os.strerror(ctypes.get_errno())})")
    return result
