"""After kills, failed uploads, a full disk or a second writer, the mixture is the one that an unbroken run makes."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from servers import Running
from support import build_mixture, cli, command, exact_digest, kill_when, project

from tokenloom.storage.locks import LockedError
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.tasks.stages.checks import set_aside

pytestmark = pytest.mark.usefixtures("api")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def prepare(home, *overrides):
    """The small project, and the arguments that materialize it."""
    options = [word for each in overrides for word in ("--set", each)]
    return project(home, *overrides), ("materialize", "recipe.yaml", *options)


def uploads(proxy, pattern):
    return Counter(
        found[0] for method, path in proxy.requests if method == "PUT" and (found := re.search(pattern, path))
    )


def test_a_kill_in_the_first_pass_loses_no_piece_and_keeps_no_lock(home, bucket, proxy, unbroken):
    recipe, arguments = prepare(home, f"store={bucket}")
    held, killed = threading.Event(), threading.Event()

    def hold_the_third_piece(method, path):
        if method == "PUT" and path.endswith("frames.parquet") and len(uploads(proxy, r"\w+/piece\.json")) == 2:
            held.set()
            killed.wait(180)
            return "cut"
        return None

    def is_held():
        if not held.is_set():
            return False
        with pytest.raises(LockedError):
            set_aside(recipe, "mixture")
        return True

    proxy.fault = hold_the_third_piece
    kill_when(is_held, *arguments)
    proxy.fault = lambda method, path: None
    killed.set()
    assert not mixture_folder(recipe).plan()
    cli(*arguments)
    assert set(uploads(proxy, r"\w+/piece\.json").values()) == {1}
    assert exact_digest(recipe) == unbroken
    assert set_aside(recipe, "mixture")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_command_leaves_no_task_running_and_says_how_to_go_on(home, bucket, proxy, api, stop):
    _, arguments = prepare(home, f"store={bucket}", f"name={stop.name.lower()}-{{time}}")
    stopped = threading.Event()

    def hold_shards(method, path):
        if method == "PUT" and "/shards/" in path:
            stopped.wait(180)
            return "cut"
        return None

    def name():
        return re.search(r"mixtures/([^/]+)/shards/", next(iter(uploads(proxy, ".*/shards/"))))[1]

    def states():
        return {task: run["state_name"] for task, run in api.task_runs(f"{name()}-mixture").items()}

    proxy.fault = hold_shards
    with Running(*arguments) as running:
        running.wait_for(lambda: uploads(proxy, "shards/") and states().get("shard-00000") == "Running")
        running.process.send_signal(stop)
        assert running.process.wait(120)
        stopped.set()
        assert re.search(f"Continue with: .* materialize recipe.yaml .*name={name()}", running.output()), (
            running.output()
        )
        assert not re.search("Traceback|Warning", running.output())
    assert states()["shard-00000"] == "Cancelled" and set(states().values()) == {"Completed", "Cancelled"}
    assert api.flow_runs(f"{name()}-mixture")[0]["state_name"] != "Running"


def test_failed_uploads_and_killed_workers_cost_only_their_own_shards(home, bucket, proxy, api, unbroken):
    recipe, arguments = prepare(home, f"store={bucket}", "mixture.shard_rows=21")
    folder = mixture_folder(recipe)

    def uses_store(worker):
        with suppress(psutil.Error):
            return any(each.raddr and each.raddr.port == proxy.server_port for each in worker.net_connections())

    def by_shard(method, path):
        """Shard 1 is cut three times and 2 refused. Shard 4 kills one worker, and 5 every one that it meets."""
        if method != "PUT" or not (found := re.search(r"shards/shard-0*(\d+)", path)):
            return None
        number, tries = int(found[1]), uploads(proxy, r"shards/shard-\d+")[found[0]]
        if number == 5 or (number, tries) == (4, 1):
            for worker in filter(uses_store, running.workers()):
                worker.kill()
            return "cut"
        return "cut" if number == 1 and tries <= 3 else 403 if number == 2 else None

    proxy.fault = by_shard
    # Dask gives up on a worker that is absent at the end of this time. With its 15 s, that would be left to chance.
    with Running(*arguments, env={"DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT": "1ms"}) as running:
        output = running.finish(status=1)
    assert re.search(r"shard-00002: .*AccessDenied", output)
    assert "shard-00005: 8 workers died" in output
    assert (folder.built_shards(), folder.manifest()) == ({0, 1, 3, 4, 6, 7}, None)
    assert (folder.receipt(2), folder.receipt(5)) == (None, None)
    assert uploads(proxy, "shards/shard-00002").total() == 1, "a refusal is not asked again"
    assert set(uploads(proxy, r"\w+/piece\.json|receipts/shard-0000[01]").values()) == {1}, "no result is made twice"
    states = {name: run["state_name"] for name, run in api.task_runs("tiny-mixture").items()}
    assert {name: state for name, state in states.items() if state != "Completed"} == {
        "shard-00002": "Failed",
        "shard-00005": "Crashed",
    }

    proxy.fault = lambda method, path: None
    cli(*arguments)
    assert exact_digest(recipe) == unbroken


def with_little_room(store, words):
    """Run a command with room in `store` for a few small files: on a tmpfs, or else under a limit on a file's size."""
    private = ["unshare", "--map-root-user", "--mount"]
    mount = 'mount -t tmpfs -o size=4m tmpfs "$0"'
    can_mount = shutil.which("unshare") and not subprocess.call([*private, "sh", "-c", mount, store], stderr=-3)
    on_tmpfs = f"""
        mv "$0" "$0.before" && mkdir "$0" && {mount} && cp -r "$0.before/." "$0" || exit 99
        cat /dev/zero > "$0/filler" 2> /dev/null; truncate -s -24K "$0/filler"
        "$@"; status=$?
        rm "$0/filler" && cp -r "$0" "$0.after" && umount "$0" && cp -r "$0.after/." "$0" && exit $status
    """
    shell = [*private, "sh", "-c", on_tmpfs] if can_mount else ["sh", "-c", 'ulimit -f 2; exec "$@"']
    return subprocess.run([*shell, store, *words], capture_output=True, text=True, timeout=600, check=False)


def test_a_full_disk_is_explained_stops_the_run_early_and_leaves_nothing_partial(home, api, unbroken):
    recipe, arguments = prepare(home, "mixture.shard_rows=4")
    folder = build_mixture(recipe)
    folder.store.delete(folder.marker)
    for name in ("shards", "receipts"):
        folder.store.delete_folder(folder.key(name))

    done = with_little_room(recipe.store, command(*arguments))
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert re.search(f"The disk of {recipe.store} on .* has no room .* Free some space", done.stderr)
    assert len(api.task_runs("tiny-mixture")) < 30, "of 43 shards"
    assert not folder.manifest() and not folder.store.keys(".scratch")
    for number in folder.built_shards():
        folder.read_shard(folder.receipt(number))

    die = "import os, sys, tokenloom.storage.store as s\nwith s.Store(sys.argv[1]).staged(): os._exit(0)"
    subprocess.run([sys.executable, "-c", die, recipe.store], check=True)
    assert folder.store.keys(".scratch")
    cli(*arguments)
    assert exact_digest(recipe) == unbroken
    assert not folder.store.keys(".scratch")


def test_two_runs_share_a_name_and_a_restart_waits_for_both(home, unbroken):
    recipe, arguments = prepare(home, "mixture.shard_rows=4")
    folder = mixture_folder(recipe)
    with Running(*arguments) as first:
        first.wait_for(folder.binding)
        first.process.suspend()
        assert not folder.plan()
        refusal = cli("run", *arguments[1:], "--restart", "mixture", status=1)
        assert "mixtures/tiny is being worked on" in refusal
        with Running(*arguments) as second:
            second.wait_for(second.workers)
            first.process.resume()
            first.finish(), second.finish()
    assert exact_digest(recipe) == unbroken
    assert not os.path.exists(f"{recipe.store}/aside")
    assert "objects are sound" in cli("verify", *arguments[1:])
