"""The fork server. For each sample it forks a confined candidate and a confined judge, and reports how they ended.

`main` imports once whatever the children may use, and `Server` then grades one sample at a time. The server never
reads a job: only the judge does, after the candidate has been forked, so a candidate inherits no tests.
"""

import gc
import importlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, NoReturn

from . import plain
from .candidate import answer
from .isolation import MAX_FILES, MB, Isolation, Limits, die_with
from .judge import EXITED, PASSED, WRONG, Link, Scoreboard, judge, judge_output, judge_script

TICK = 0.05
# The first row is slow to import. The second links to shared libraries, which a confined process cannot open.
PRELOADED = (
    *("bisect", "cmath", "copy", "datetime", "heapq", "statistics", "string", "typing"),
    *("binascii", "bz2", "hashlib", "lzma", "pyexpat", "sqlite3", "uuid", "zlib"),
)
# A fork has none of its parent's threads, and their number would make a verdict depend on the machine.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def main(fd: int, parent: int, isolated: bool, imports: dict[str, list[str]]) -> None:
    """Serves the client at `fd` until its process `parent` ends. `imports` holds the arguments of `Packages.load`."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, _leave)
    os.environ.clear()
    sys.set_int_max_str_digits(0)  # Contest problems are older than this limit, and the CPU limit does its job.
    for name in PRELOADED:
        with suppress(ImportError):
            importlib.import_module(name)
    client = Connection(fd)
    try:
        packages = Packages.load(**imports)
        readable = packages.of_answers, packages.of_answers + packages.only_of_tests
        for_candidate, for_judge = (Isolation(_folders_of(modules)) if isolated else None for modules in readable)
        gc.freeze()  # A collection in a child would otherwise copy every inherited page.
        Server(client, parent, packages, for_candidate, for_judge).serve()
    except Exception as error:
        with suppress(OSError):
            client.send_bytes(json.dumps({"fault": str(error) or type(error).__name__}).encode())


def _leave(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Both `close` and a failed `grade` send one.
    sys.exit()


@dataclass(frozen=True)
class Packages:
    """The installed packages that a server imports before it forks, as the names of all modules that they load."""

    of_answers: tuple[str, ...] = ()
    only_of_tests: tuple[str, ...] = ()
    address_space: int = 0
    """The bytes that the packages take, which do not count against a program's memory limit."""

    @classmethod
    def load(cls, of_answers: Sequence[str], of_tests: Sequence[str], folders: Sequence[str]) -> "Packages":
        """Imports the packages. `folders` are searched now and never again, so nothing else in them can be imported."""
        path, size = sys.path.copy(), _address_space()
        sys.path += folders
        os.environ.update(_ONE_THREAD, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        try:
            runner = [f"{__package__}.runner"] if "pytest" in of_tests else []
            loaded = _import(of_answers), _import([*of_tests, *runner])
        finally:
            sys.path[:] = path
            os.environ.clear()
        return cls(*loaded, _address_space() - size)

    def hide_from_answer(self) -> None:
        """Unloads the tests' packages, so that a verdict does not depend on what the tests happen to import."""
        for name in self.only_of_tests:
            del sys.modules[name]


@dataclass
class Fork:
    """A child of the server, with the pipe on which it reports."""

    pid: int
    report: Connection
    status: int | None = None
    cpu_seconds: float = 0.0
    killed: bool = False

    def ends_within(self, seconds: float) -> bool:
        for _ in range(round(seconds * 1000)):
            if self.reap(os.WNOHANG):
                return True
            time.sleep(0.001)
        return False

    def reap(self, options: int = 0) -> bool:
        if self.status is None:
            pid, status, usage = os.wait4(self.pid, options)
            if pid:
                self.status, self.cpu_seconds = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
        return self.status is not None

    def threads(self) -> list[tuple[bytes, int]]:
        """Returns each thread's state and CPU time, where the system has `/proc`."""
        found, folder = [], f"/proc/{self.pid}/task"
        with suppress(OSError):
            for thread in os.listdir(folder) if self.status is None else ():
                with suppress(OSError):
                    state, *fields = Path(folder, thread, "stat").read_bytes().rpartition(b")")[2].split()
                    found.append((state, int(fields[10]) + int(fields[11])))
        return found

    def stop(self) -> None:
        self.killed = self.status is None
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies.
            os.killpg(self.pid, signal.SIGKILL)
        if self.killed:
            os.kill(self.pid, signal.SIGKILL)  # It may not have its group yet.
        self.reap()
        self.report.close()


@dataclass
class Server:
    client: Connection
    parent: int
    packages: Packages
    candidate_isolation: Isolation | None
    judge_isolation: Isolation | None
    limits: Limits = field(default_factory=Limits)
    """The limits of the sample that is being graded."""

    def serve(self) -> NoReturn:
        while True:
            while not self.client.poll(TICK):
                self._require_parent()
            is_script, limits = json.loads(self.client.recv_bytes())
            self.limits = Limits(**limits)
            self.client.send_bytes(json.dumps(self._grade(is_script)).encode())

    def _grade(self, is_script: bool) -> dict[str, object]:
        with ExitStack() as stack:
            folder = "/" if self.candidate_isolation else stack.enter_context(tempfile.TemporaryDirectory())
            streams = [stack.enter_context(_nameless_file()).fileno() for _ in ("stdin", "stdout") if is_script]
            ours, theirs = Pipe()
            with ours, theirs:
                candidate = stack.enter_context(self._fork(partial(self._candidate, streams), theirs, folder))
                scoreboard = stack.enter_context(closing(Scoreboard()))  # Made now, so that the candidate lacks it.
                work = partial(self._judge_script, streams) if is_script else partial(self._judge, scoreboard)
                tester = stack.enter_context(self._fork(work, ours, folder))
            reason = self._wait(candidate, tester, (PASSED, WRONG) if is_script else (EXITED,))
            share = scoreboard.share()
        seconds = max(candidate.cpu_seconds, tester.cpu_seconds)
        return {"reason": self._explain(reason, candidate, tester), "share": share, "cpu_seconds": seconds}

    def _explain(self, reason: str | None, candidate: Fork, tester: Fork) -> str:
        for child in (candidate, tester):
            if child.status == -signal.SIGPROF or child.cpu_seconds >= self.limits.cpu_seconds:
                return "cpu limit"
            if child.status == -signal.SIGXFSZ:
                return "output limit"
            # A confined process can send no signal, so this came from a person or from the kernel's OOM killer.
            if not child.killed and child.status in (-signal.SIGKILL, -signal.SIGTERM):
                raise OSError("a sandbox process was killed from outside")
        if reason is None:
            raise OSError(f"the judge ended without a verdict (status {tester.status})")
        return "crashed" if reason == EXITED and candidate.status and candidate.status < 0 else reason

    def _wait(self, candidate: Fork, tester: Fork, endings: Sequence[str]) -> str | None:
        """Returns the judge's reason, or None if it died. It gives one of `endings` once the candidate has left."""
        if limit := self._until(tester.report.poll, candidate, tester):
            return limit
        try:
            reason = tester.report.recv_bytes().decode()
        except EOFError:
            tester.reap()
            return None
        # The pipe closes just before the process ends, and its status says why.
        if reason in endings and (limit := self._until(candidate.ends_within, candidate)):
            return limit
        return EXITED if reason in endings and candidate.status else reason

    def _until(self, happened: Callable[[float], bool], *children: Fork) -> str | None:
        """Waits, and returns the limit that was reached first, if any. Raises if the children were starved."""
        # Ticks are counted and no clock is read, so that time spent suspended is not held against a sample.
        asleep, before = 0.0, None
        for _ in range(round(self.limits.starved_seconds / TICK)):
            if happened(TICK):
                return None
            self._require_parent()
            now = [child.threads() for child in children]
            if self.candidate_isolation and max(map(len, now)) > self.limits.threads:
                return "thread limit"
            # A thread in any other state is running, or is kept from it by the machine.
            if now == before and all(state in b"SZ" for threads in now for state, _ in threads):
                asleep += TICK
            if asleep >= self.limits.idle_seconds:
                return "time limit"
            before = now
        raise OSError("a program was starved of CPU time by other work")

    def _require_parent(self) -> None:
        # A parent-death signal would come when the thread that started this server ends, which is too early.
        if os.getppid() != self.parent:
            sys.exit()

    @contextmanager
    def _fork(self, work: Callable[..., NoReturn], pipe: Connection, folder: str) -> Iterator[Fork]:
        """Forks a child, and waits for its first report: empty once it is confined, or else why it could not be."""
        server = os.getpid()
        reader, writer = Pipe(duplex=False)
        if (pid := os.fork()) == 0:
            try:
                die_with(server)
                os.setpgid(0, 0)
                os.chdir(folder)
                work(pipe, writer)
            except Exception as error:
                writer.send_bytes((str(error) or type(error).__name__).encode())
            finally:
                os._exit(1)
        child = Fork(pid, reader)
        try:
            writer.close()
            if problem := reader.recv_bytes():
                raise OSError(problem.decode())
            yield child
        finally:
            child.stop()

    def _candidate(self, streams: Sequence[int], pipe: Connection, report: Connection) -> NoReturn:
        self.packages.hide_from_answer()
        self._confine(self.candidate_isolation, pipe, report, streams)
        report.close()
        answer(pipe)

    def _judge(self, scoreboard: Scoreboard, pipe: Connection, report: Connection) -> NoReturn:
        finish = partial(_finish, report)
        # Read here and never by the server, so that no candidate finds expected values in the memory it inherits.
        job = json.loads(self.client.recv_bytes())
        self._confine(self.judge_isolation, pipe, report)
        finish(judge(Link(pipe, self.limits.memory_mb * MB, finish), scoreboard, **job))

    def _judge_script(self, streams: Sequence[int], pipe: Connection, report: Connection) -> NoReturn:
        def finish(reason: str) -> NoReturn:
            if reason == EXITED:
                with open(0, "rb") as printed:
                    printed.seek(0)
                    reason = judge_output(printed, expected.encode(errors="replace"), tolerance)
            _finish(report, reason)

        stdin, stdout = streams
        program, given, expected, tolerance = json.loads(self.client.recv_bytes())
        os.pwrite(stdin, given.encode(errors="replace"), 0)
        self._confine(self.judge_isolation, pipe, report, [stdout])
        finish(judge_script(Link(pipe, self.limits.memory_mb * MB, finish), program))

    def _confine(
        self, isolation: Isolation | None, pipe: Connection, report: Connection, streams: Sequence[int] = ()
    ) -> None:
        """Drops all other files, and imposes the limits and the isolation. `streams` become stdin and stdout."""
        # Printed text goes to a nameless file, where the limit on file size applies to it.
        with _nameless_file() as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        self.client.close()
        keep = {2, pipe.fileno(), report.fileno(), isolation.ruleset if isolation else 2, MAX_FILES}
        for low, high in pairwise(sorted(keep)):
            os.closerange(low + 1, high)
        random.seed(0)
        self.limits.impose(self.packages.address_space)
        if isolation:
            isolation.enter(threads=self.limits.threads > 1)
        report.send_bytes(b"")


def _finish(report: Connection, reason: str) -> NoReturn:
    report.send_bytes(reason.encode())
    os._exit(0)


def _nameless_file() -> IO[bytes]:
    if sys.platform == "linux":
        return open(os.memfd_create("output"), "wb")  # In memory, so that a full disk changes no verdict.
    return tempfile.TemporaryFile()


def _folders_of(modules: Iterable[str]) -> list[Path]:
    """Returns the folders of the top-level modules, and of the shared libraries that their wheels bring."""
    found: list[Path] = []
    for module in (sys.modules[name] for name in modules if "." not in name):
        folders = [Path(each) for each in getattr(module, "__path__", ())]
        found += [*folders, *(each.with_suffix(".libs") for each in folders)]
    return [path for path in found if path.is_dir()]


def _import(names: Sequence[str]) -> tuple[str, ...]:
    """Imports packages, and returns the modules that are new, apart from the standard library's."""
    before = set(sys.modules)
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise ImportError(f"the package {name} cannot be imported ({error})") from None
    if "numpy" in sys.modules.keys() - before:
        importlib.import_module("numpy.random").seed(0)
        plain.add_numpy()
    return tuple(name for name in sys.modules.keys() - before if name.partition(".")[0] not in sys.stdlib_module_names)


def _address_space() -> int:
    if sys.platform != "linux":
        return 0
    return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
