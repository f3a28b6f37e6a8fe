"""Two machines, as two network namespaces with a cable between them and no way out."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack

import pytest
from support import command, project, wait_for

from tokenloom.storage.runs import train_folder
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pack_conversations, sft_job

# As on Debian and Ubuntu, a machine's own name is a loopback address.
HOSTS = ("127.0.1.1 node-0\n192.0.2.2 node-1", "192.0.2.1 node-0\n127.0.1.1 node-1")
SETTINGS = (
    "sft.from=tiny/pretrain",
    "sft.max_steps=4",
    "sft.precision=fp32",
    "sft.holdout=0.3",
    "pretrain=null",
    "mixture=null",
    "rl=null",
)


@pytest.fixture
def nodes(tmp_path):
    """For each node, the words that run a command on it."""
    private = ["unshare", "--net", "--mount", "--uts"]
    if not all(map(shutil.which, ("ip", "ss", "unshare", "nsenter"))) or subprocess.call([*private, "true"], stderr=-3):
        pytest.skip("needs `ip`, and the right to make namespaces")
    with ExitStack() as held:
        pids = []
        for number, hosts in enumerate(HOSTS):
            (file := tmp_path / f"hosts-{number}").write_text(f"127.0.0.1 localhost\n{hosts}\n")
            script = f'mount --bind "$0" /etc/hosts && hostname node-{number} && ip link set lo up && echo up && cat'
            holder = held.enter_context(subprocess.Popen([*private, "sh", "-c", script, file], stdin=-1, stdout=-1))
            assert holder.stdout.readline()
            pids.append(holder.pid)
        enter = [["nsenter", f"--target={pid}", "--net", "--mount", "--uts", f"--wd={os.getcwd()}"] for pid in pids]
        subprocess.check_call([*enter[0], *f"ip link add cable type veth peer name cable netns {pids[1]}".split()])
        for number, words in enumerate(enter, 1):
            script = f"ip address add 192.0.2.{number}/24 dev cable && ip link set cable up"
            subprocess.check_call([*words, "sh", "-c", script])
        yield enter


@pytest.mark.server
def test_two_nodes_tune_as_one_does_where_node_0s_name_is_loopback_on_node_0(home, nodes):
    shared = (*SETTINGS, "name=nodes", "sft.nodes=2", "sft.rendezvous=node-0:29500")
    env = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
    with ExitStack() as held:
        started = []
        for rank, words in enumerate(nodes):
            arguments = command("sft", "recipe.yaml", *(f"--set={each}" for each in (*shared, f"sft.node_rank={rank}")))
            started.append(
                held.enter_context(subprocess.Popen([*words, *arguments], env=env, stdout=-1, stderr=-2, text=True))
            )
            held.callback(started[-1].kill)
        listing = [*nodes[0], "ss", "--listening", "--tcp", "--numeric"]
        sockets = wait_for(lambda: ":29500" in (found := subprocess.check_output(listing, text=True)) and found)
        assert "192.0.2.1:29500" in sockets and not re.search(r"(0\.0\.0\.0|\*|\]):\d", sockets)
        for node in started:
            output, _ = node.communicate(timeout=400)
            assert node.returncode == 0, output
    pack_conversations(alone := project(home, *SETTINGS, "name=alone"))
    list(train(sft_job(alone)))
    ours, theirs = (train_folder(each, "sft").model().standing for each in (project(home, *shared), alone))
    assert (ours.step, ours.tokens) == (4, theirs.tokens)
    assert ours.held_out[-1].values == pytest.approx(theirs.held_out[-1].values, rel=1e-4)
    assert ours.held_out[-1].values
