"""Real ranks under gloo, against one rank in this process."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
from support import is_alive, wait_for

from benchmarks.services.processes import free_ports
from tokenloom import RecipeError
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.common.workers import WorkerFailed
from tokenloom.tasks.train import distributed
from tokenloom.tasks.train.config import Topology
from tokenloom.tasks.train.launch import TrainerGroup
from tokenloom.tasks.train.loop import Stopped, train
from tokenloom.tasks.train.prepare import pretrain_job, settings_of

pytestmark = pytest.mark.slow

# 168 rows make 15 steps of 11 and one of 3, which leaves one of four ranks without a row.
SETTINGS = ("batch_rows=11", "micro_rows=2", "optimizer=muon", "precision=fp32", "keep_every=4", "eval_rows=5")


@pytest.fixture(scope="module")
def run_of(named):
    return lambda name, *more: named(name, *(f"pretrain.{each}" for each in (*SETTINGS, *more)))


def launched(recipe, meanwhile=lambda report: None):
    with TrainerGroup(settings_of(Topology, recipe.pretrain)) as ranks:
        return [meanwhile(metrics) or metrics for metrics in ranks.stream(pretrain_job(recipe))]


def assert_agree(found, alone):
    """Tokens are counted from the targets that the ranks trained on, and one other row would move a source's loss."""
    assert found and [each.step for each in found] == list(range(found[0].step, 17))
    timings = ("tokens_per_second", "data_wait", "seconds_left")
    for metrics in found:
        ours, theirs = (
            {name: value for name, value in each.values.items() if name not in timings}
            for each in (metrics, alone[metrics.step])
        )
        assert ours == pytest.approx(theirs, rel=2e-5)


def model_of(recipe):
    return train_folder(recipe, "pretrain").model()


def trainers(besides):
    return [child for child in psutil.Process().children(recursive=True) if child not in besides]


@pytest.fixture(scope="module")
def alone(run_of):
    return list(train(pretrain_job(run_of("one-rank"))))


@pytest.fixture(scope="module")
def four(run_of):
    """Its metrics, and the addresses on which its processes listened."""
    others, addresses = trainers([]), set()

    def look(report):
        if not addresses:
            sockets = [each for process in trainers(others) for each in process.net_connections("tcp")]
            addresses.update(each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN)

    return launched(run_of("four-ranks", "ranks=4"), look), addresses


def test_four_ranks_agree_with_one_and_end_on_the_quotas(run_of, alone, four):
    assert_agree(four[0], alone)
    assert model_of(run_of("four-ranks")).standing.tokens == {"code": 6001, "web": 2000}


def test_ranks_on_one_machine_listen_only_on_loopback(four):
    assert four[1] == {"127.0.0.1"}


def test_four_ranks_resume_to_the_same_weights_bit_for_bit(run_of, four, copy_checkpoint):
    copy_checkpoint(run_of("four-ranks"), again := run_of("four-again", "ranks=4"), 12)
    assert launched(again)[0].step == 13
    assert model_of(again) == model_of(run_of("four-ranks"))


def test_a_run_goes_on_from_four_ranks_to_two_under_fsdp_and_then_to_one(run_of, alone, four, copy_checkpoint):
    copy_checkpoint(
        run_of("four-ranks"),
        sharded := run_of("sharded", "ranks=2", "parallel=fsdp", "eval_every=1000", "activation_checkpointing=true"),
        4,
    )
    assert_agree(launched(sharded), alone)
    copy_checkpoint(sharded, run_of("single"), 12)
    assert_agree(list(train(pretrain_job(run_of("single")))), alone)


def on_two_nodes(run_of, name, *second):
    topology = ["nodes=2", f"rendezvous=127.0.0.1:{free_ports(1)[0]}"]
    with ThreadPoolExecutor(2) as nodes:
        return [nodes.submit(launched, run_of(name, *topology, *more)) for more in ([], ["node_rank=1", *second])]


def test_two_nodes_of_one_rank_each_agree_with_one_rank(run_of, alone):
    for node in on_two_nodes(run_of, "two-nodes"):
        assert_agree(node.result(), alone)


def test_nodes_may_have_different_numbers_of_ranks(run_of, alone):
    for node in on_two_nodes(run_of, "uneven-nodes", "ranks=2"):
        assert_agree(node.result(), alone)


def test_leaving_while_two_ranks_train_lets_them_store_a_checkpoint(run_of):
    recipe, lines, steps = run_of("left", "ranks=2", "batch_rows=1", "keep_every=1000", "checkpoint_every=1000"), [], []
    with ThreadPoolExecutor(1) as task, TrainerGroup(settings_of(Topology, recipe.pretrain), lines.append) as ranks:
        training = task.submit(lambda: [steps.append(each.step) for each in ranks.stream(pretrain_job(recipe))])
        wait_for(lambda: steps or training.done())
    assert isinstance(training.exception(), Stopped)
    assert len(train_folder(recipe, "pretrain").checkpoint_steps()) == 1 and not model_of(recipe)
    assert [line.text.partition(" on ")[0] for line in lines] == ["Training from step 0: 2 ranks under DDP"]


def test_a_node_that_tries_again_does_not_join_the_rendezvous_of_the_try_before(monkeypatch):
    monkeypatch.setattr(distributed, "_RENDEZVOUS_TIMEOUT", timedelta(seconds=1))
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    old = distributed._fresh_store("127.0.0.1", port, listener.detach())
    assert distributed._fresh_store("127.0.0.1", port, None)
    old.set(distributed._MET, "")
    with pytest.raises(TimeoutError, match="an earlier try"):
        distributed._fresh_store("127.0.0.1", port, None)


def test_nodes_with_different_recipes_are_refused(run_of):
    for node in on_two_nodes(run_of, "at-odds", "checkpoint_every=7"):
        with pytest.raises(RecipeError, match="The nodes have different recipes"):
            node.result()


STRANGER = """
import sys, torch, torch.distributed as dist
from tokenloom.tasks.train.distributed import Ranks

class Planted:
    def __reduce__(self):
        return open, (sys.argv[2], "w")

store = dist.TCPStore("127.0.0.1", int(sys.argv[1]))
store.set("node-1", "1")
dist.init_process_group("gloo", store=store, rank=1, world_size=2)
Ranks(torch.device("cpu"), 1, 2, secret=b"a guess").all_gather(Planted())
"""


def test_no_pickle_is_loaded_from_a_peer_without_the_stores_secret(run_of, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (port,) = free_ports(1)
    recipe = run_of("visited", "nodes=2", f"rendezvous=127.0.0.1:{port}")
    with ThreadPoolExecutor(1) as node:
        training = node.submit(launched, recipe)
        (secret,) = wait_for(lambda: list(Path(recipe.store).glob("rendezvous-*")))
        mode = secret.stat().st_mode & 0o777
        subprocess.run([sys.executable, "-c", STRANGER, str(port), tmp_path / "planted"], check=False)
    with pytest.raises(RecipeError, match="Rank 1 does not share this node's secret"):
        training.result()
    assert mode == 0o600 and not secret.exists() and not (tmp_path / "planted").exists()


def test_a_rendezvous_port_that_is_taken_is_explained(run_of):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RecipeError, match="a port that is free"):
        launched(run_of("taken", "nodes=2", f"rendezvous=127.0.0.1:{taken.getsockname()[1]}"))


def test_one_killed_rank_ends_the_others_with_an_error_that_is_tried_again(run_of):
    others, seen = trainers([]), []

    def kill_one(report):
        if not seen:
            seen.extend(trainers(others))
            seen[-1].kill()

    with pytest.raises(WorkerFailed):
        launched(run_of("wounded", "ranks=2", "batch_rows=1"), kill_one)
    assert len(seen) == 2
    wait_for(lambda: not any(map(is_alive, seen)))
