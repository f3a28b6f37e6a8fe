"""Grades generated programs in a sandbox. Start reading here.

    Sandbox.grade ─ server ─┬─ judge       runs the tests of a `suite`, with pytest's `runner`, and forms the verdict
                            └─ candidate   holds the program, and trades only `plain` data with the judge

A `Sandbox` keeps a pool of fork servers, one for each thread that is grading. `isolation` confines their children.
"""

import json
import os
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from multiprocessing.connection import Pipe
from pathlib import Path
from weakref import WeakSet

from tokenloom.errors import RecipeError

from .isolation import Limits
from .judge import PASSED, is_shown
from .suite import Pairs, Suite

__all__ = ["GraderFault", "Limits", "Sandbox", "Verdict", "check_isolation", "check_packages"]

# The server sees no site-packages, so it imports this folder as a package of its own. Hence the relative imports.
LAUNCH = """
import sys
sys.path.append({folder!r})
from sandbox.server import main
sys.path.pop()
main({fd}, {parent}, {isolated!r}, {imports!r})
"""
# Some interpreters cannot start without these.
LOADER_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONHOME")
# After these a script's other pairs are not tried: they would fail too, or cost as much again.
FINAL = ("syntax error", "cpu limit", "time limit")
_LONGEST_POLL = 2_000_000  # seconds, since `poll` takes milliseconds in 32 bits
PROBE = f"""
import os, socket
def refused(action, *arguments):
    try:
        action(*arguments)
    except PermissionError:
        return True
def works():
    return refused(open, {__file__!r}) and refused(socket.socket) and refused(os.kill, os.getpid(), 0)
"""


@dataclass(frozen=True)
class Verdict:
    passed: bool
    reason: str
    share: float = field(default=0.0, compare=False)
    """The share of tests that passed if it was asked for, and otherwise 0 or 1. It is 1 only if `passed`."""
    cpu_seconds: float = field(default=0.0, compare=False, repr=False)
    """The most CPU time that one process took."""


class GraderFault(RuntimeError):
    """The grader failed, which says nothing about the program. Grading it again may work."""


class Sandbox(AbstractContextManager["Sandbox"]):
    """Any thread may call `grade`, and calls at the same time run in parallel. Programs may import `packages`."""

    def __init__(self, limits: Limits, isolated: bool = True, packages: Sequence[str] = ()) -> None:
        self.limits, self.isolated, self.packages = limits, isolated, tuple(packages)
        self._lock = threading.Lock()
        self._servers: WeakSet[_Server] = WeakSet()
        self._idle: defaultdict[tuple[str, ...], list[_Server]] = defaultdict(list)
        """The servers that wait for work, by the packages that only their tests may import."""
        self._closed = False

    def __exit__(self, *_: object) -> None:
        self.close()

    def grade(
        self, program: str, suite: Suite | Pairs, share: bool = False, limits: Limits | None = None, prompt: str = ""
    ) -> Verdict:
        """Runs the tests on a program. `limits` replace the sandbox's own.

        With `share`, the tests go on after a failure, and one that the `prompt` shows counts only if it fails.
        """
        limits = limits or self.limits
        if isinstance(suite, Suite):
            packages = tuple(name for name in suite.packages if name == "pytest" or name not in self.packages)
            job = {"program": program, "share": share, "prompt": prompt, **asdict(suite)}
            return self._ask(packages, limits, job, is_script=False)
        verdicts, earned, free = [], 0, 0
        for given, expected in suite.pairs:
            verdicts.append(last := self._ask((), limits, [program, given, expected, suite.tolerance], is_script=True))
            if not last.passed and (not share or last.reason in FINAL):
                break
            if last.passed and share and is_shown(f"{given} {expected}", prompt):
                free += 1
            else:
                earned += last.passed
        seconds = max(each.cpu_seconds for each in verdicts)
        if failed := next((each for each in verdicts if not each.passed), None):
            return Verdict(False, failed.reason, earned / (len(suite.pairs) - free) if share else 0.0, seconds)
        return Verdict(True, PASSED, 1.0, seconds)

    def _ask(self, test_packages: tuple[str, ...], limits: Limits, job: object, is_script: bool) -> Verdict:
        server = self._take(test_packages)
        try:
            verdict = server.grade(json.dumps(job).encode(), is_script, limits)
        except BaseException:
            server.stop()
            raise
        with self._lock:
            self._idle[test_packages].append(server)
        return verdict

    def close(self) -> None:
        """Ends every process. A `grade` that is still running raises `GraderFault`."""
        with self._lock:
            self._closed = True
            for server in self._servers:
                server.stop()
            self._idle.clear()

    def _take(self, test_packages: tuple[str, ...]) -> "_Server":
        with self._lock:
            if self._closed:
                raise GraderFault("The sandbox is closed.")
            while self._idle[test_packages]:
                if (server := self._idle[test_packages].pop()).process.poll() is None:
                    return server
            try:
                server = _Server(self.isolated, _imports(self.packages, test_packages))
            except OSError as error:
                raise GraderFault(f"The sandbox could not start: {error}.") from error
            self._servers.add(server)
            return server


def _imports(of_answers: Sequence[str], of_tests: Sequence[str]) -> dict[str, list[str]]:
    """Returns what a server is to import, and the folders where this process would find that and its dependencies."""
    specs = filter(None, map(find_spec, [*of_answers, *of_tests]))
    places = [place for spec in specs for place in spec.submodule_search_locations or [str(spec.origin)]]
    installed = [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
    folders = list(dict.fromkeys([*map(os.path.dirname, places), *installed]))
    return {"of_answers": list(of_answers), "of_tests": list(of_tests), "folders": folders}


class _Server:
    """The caller's end of one fork server."""

    def __init__(self, isolated: bool, imports: dict[str, list[str]]) -> None:
        # It closes when collected. Closing it in `stop` could hand its number on while another thread still reads it.
        self._pipe, theirs = Pipe()
        loader = {name: os.environ[name] for name in LOADER_VARIABLES if name in os.environ}
        with theirs:
            folder, fd = str(Path(__file__).parent.parent), theirs.fileno()
            launch = LAUNCH.format(folder=folder, fd=fd, parent=os.getpid(), isolated=isolated, imports=imports)
            self.process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-B", "-X", "utf8", "-W", "ignore", "-c", launch],
                # An arena of its own would cost each thread 64 MB of address space.
                env={"PYTHONHASHSEED": "0", "TZ": "UTC0", "MALLOC_ARENA_MAX": "1", **loader},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[fd],
                start_new_session=True,
            )

    def grade(self, job: bytes, is_script: bool, limits: Limits) -> Verdict:
        try:
            with suppress(ConnectionError):  # A server that has given up still left its reason.
                # Wakes the server, which leaves the job for the judge to read.
                self._pipe.send_bytes(json.dumps([is_script, asdict(limits)]).encode())
                self._pipe.send_bytes(job)
            if not self._pipe.poll(min(3 * limits.starved_seconds, _LONGEST_POLL)):
                raise GraderFault("The sandbox's server stopped answering.")
            reply = json.loads(self._pipe.recv_bytes())
        except (EOFError, OSError) as error:
            raise GraderFault("The sandbox's server ended without a verdict.") from error
        if "fault" in reply:
            raise GraderFault(f"The sandbox failed: {reply['fault']}.")
        passed = reply["reason"] == PASSED
        return Verdict(passed, reply["reason"], 1.0 if passed else reply["share"], reply["cpu_seconds"])

    def stop(self) -> None:
        self.process.terminate()  # The server then kills and reaps its children.
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def check_packages(packages: Sequence[str], isolated: bool = True, key: str = "rl.sandbox.packages") -> None:
    """Raises `RecipeError` unless a program in the sandbox can import each of them."""
    program = "".join(f"import {name}\n" for name in packages) + "def works(): return True"
    if cause := _trial(Sandbox(Limits(), isolated, packages), program, "failed"):
        raise RecipeError(
            f"`{key}` names a package that answers cannot use. {cause} "
            "Give the name that `import` takes, and install it beside Tokenloom. Or remove it."
        )


def check_isolation(opt_out: str = "rl.sandbox.isolation: none") -> None:
    """Raises `RecipeError` unless a confined program really is refused a file, a socket and a signal."""
    if cause := _trial(Sandbox(Limits()), PROBE, "was not confined"):
        raise RecipeError(
            f"Generated code cannot be isolated on this machine. {cause}\n"
            "Use Linux 5.13 or later with Landlock enabled, also in the container's seccomp profile. "
            f"Or set `{opt_out}`, which lets generated code reach your files and the network."
        )


def _trial(sandbox: Sandbox, program: str, failure: str) -> str | None:
    """Returns why the program's `works()` does not return true, if it does not."""
    try:
        with sandbox:
            verdict = sandbox.grade(program, Suite.mbpp("", ["assert works()"]))
    except GraderFault as fault:
        return str(fault)
    return None if verdict.passed else f"A trial program {failure} ({verdict.reason})."
