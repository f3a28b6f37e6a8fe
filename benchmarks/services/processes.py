"""Starts a server's process, waits for it, and kills it with its children."""

import os
import shutil
import socket
import subprocess
import time
import unittest
from collections.abc import Callable
from contextlib import contextmanager, suppress

import psutil

START_CHECKS: list[Callable[[], None]] = []
"""Functions to call before any server starts. The tests add one that requires the mark `server`."""


class MissingProgram(unittest.SkipTest):
    """A server is not installed. A test that meets this is skipped."""


def require_program(name, package):
    if not shutil.which(name):
        raise MissingProgram(f"`{name}` is not on PATH. conda-forge has it in {package}.")


def check_start():
    for check in START_CHECKS:
        check()


@contextmanager
def environment(**values):
    """Sets variables for the block, or with None unsets them. Unlike `patch.dict`, it restores no others."""

    def assign(variables):
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)


def wait_for(condition, seconds=180, every=0.02):
    """A costly condition is asked less often, to leave the cores to what it waits for."""
    deadline = (asked := time.monotonic()) + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(max(every, min(0.5, 4 * (time.monotonic() - asked))))
        asked = time.monotonic()
    return found


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(root):
    if root.poll() is None:
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        root.wait()


class Server:
    """A process that is killed, with its children, when the block ends."""

    def __init__(self, words, is_ready=lambda: True, **options):
        self.command, self.is_ready, self.options = list(map(str, words)), is_ready, options

    def start(self):
        check_start()
        self.process = psutil.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **self.options)
        try:
            wait_for(lambda: self.process.poll() is not None or self.is_ready())
            assert self.process.poll() is None, f"{self.command} ended at once"
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self, *_):
        kill_tree(self.process)

    __enter__, __exit__ = start, kill
