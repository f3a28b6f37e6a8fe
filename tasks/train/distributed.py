"""The ranks that train one model together: how they connect, and their collectives. A single rank exchanges nothing.

The ranks of one machine find each other through a file. Several nodes do so through a TCP store at the recipe's
`rendezvous`, which rank 0 hosts. Tensors then travel over NCCL between GPUs, and over gloo between CPUs. Anyone may
reach those ports, so the ranks share a secret, through that file or the recipe's store, and sign each pickle with it.
"""

import hmac
import ipaddress
import itertools
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, TypeVar
from uuid import UUID, uuid4

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.tasks.common.workers import WorkerFailed, WorkerInfo
from tokenloom.tasks.model.internals import foreach_copy_
from tokenloom.tasks.train.config import Topology

if TYPE_CHECKING:
    from tokenloom.storage.runs import TrainFolder
    from tokenloom.storage.store import Store

T = TypeVar("T")

_RENDEZVOUS_TIMEOUT = timedelta(minutes=15)
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # the others wait while rank 0 reads or stores a checkpoint
_MET = "met"
_KEY_BYTES = 32  # of the secret, and of a signature
_BUCKET_BYTES = 2**26


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that train. `local_world_size` of them are on this machine."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    secret: bytes = field(default=b"", repr=False)

    @classmethod
    def join(
        cls,
        device: torch.device,
        worker: WorkerInfo,
        topology: Topology | None = None,
        folder: "TrainFolder | None" = None,
    ) -> Self:
        """Connects to the other workers of this group, and to those of the other nodes that train into the `folder`."""
        with ExitStack() as meeting:
            if topology and topology.nodes > 1:
                assert folder
                store, sizes, secret = _rendezvous(topology, worker, folder, meeting)
                rank, world_size = sum(sizes[: topology.node_rank]) + worker.rank, sum(sizes)
            elif worker.world_size > 1:
                _keep_to_loopback()
                store = dist.FileStore(worker.rendezvous_file, worker.world_size)  # type: ignore[attr-defined]
                secret = store.compare_set("secret", "", os.urandom(_KEY_BYTES).hex())
                rank, world_size = worker.rank, worker.world_size
            else:
                return cls(device)
            backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
            store.set_timeout(_COLLECTIVE_TIMEOUT)
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=world_size, timeout=_COLLECTIVE_TIMEOUT, device_id=device_id
            )
            store.set(_MET, "")
            ranks = cls(device, rank, world_size, worker.world_size, secret)
            ranks.barrier()  # each shows the secret before it is sent any weights
        return ranks

    def leave(self) -> None:
        """Waits until the other nodes need nothing more from this one, whose flow may then kill it."""
        if self.world_size > self.local_world_size:
            with suppress(RuntimeError):  # a node that has passed the barrier may be gone already
                dist.barrier()
                dist.destroy_process_group()

    def share_of(self, count: int) -> slice:
        """Returns this rank's share of so many items."""
        return slice(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums a tensor over the ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_in_buckets(self, tensors: Sequence[Tensor]) -> None:
        """Sums many tensors over the ranks, in place, with one collective for each `_BUCKET_BYTES` of them."""
        if self.world_size == 1:
            return
        ends = itertools.accumulate(each.nbytes for each in tensors)
        for _, pairs in itertools.groupby(zip(ends, tensors, strict=True), lambda pair: pair[0] // _BUCKET_BYTES):
            bucket = [tensor.view(-1) for _, tensor in pairs]
            foreach_copy_(bucket, self.all_reduce(torch.cat(bucket)).split(list(map(len, bucket))))

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value."""
        if self.world_size == 1:
            return [value]
        pickled = pickle.dumps(value)
        mine = torch.frombuffer(bytearray(self._signature(self.rank, pickled) + pickled), dtype=torch.uint8)
        sizes = self._gathered(torch.tensor([len(mine)])).flatten().tolist()
        values = []
        for rank, row in enumerate(self._gathered(F.pad(mine, (0, max(sizes) - len(mine)))).numpy()):
            signature, pickled = row[:_KEY_BYTES].tobytes(), row[_KEY_BYTES : sizes[rank]].tobytes()
            if not hmac.compare_digest(signature, self._signature(rank, pickled)):
                raise RecipeError(
                    f"Rank {rank} does not share this node's secret, which node 0 puts in the store. Give every node "
                    "the same `store` and user, and this run a `rendezvous` port that no other uses."
                )
            values.append(pickle.loads(pickled))
        return values

    def _signature(self, rank: int, pickled: bytes) -> bytes:
        return hmac.digest(self.secret, b"%d " % rank + pickled, "sha256")

    def _gathered(self, tensor: Tensor) -> Tensor:
        stack = tensor.new_empty((self.world_size, len(tensor)), device=self.device)
        dist.all_gather(list(stack), tensor.to(self.device))
        return stack.cpu()

    def barrier(self) -> None:
        self.all_gather(None)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone, and gives every rank its result or its error."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = work()
            except TokenloomError as error:
                outcome = error
        outcome = self.all_gather(outcome)[0]
        if isinstance(outcome, TokenloomError):
            raise outcome
        return outcome

    def divide(self, work: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        """Returns `work` of a stack of matrices that every rank holds. Each rank computes its share."""
        if self.world_size == 1:
            return work(stack)
        padded = F.pad(stack, (0, 0, 0, 0, 0, -len(stack) % self.world_size))
        dist.all_gather(list(padded.chunk(self.world_size)), work(padded[self.share_of(len(padded))]).contiguous())
        return padded[: len(stack)]


def _rendezvous(
    topology: Topology, worker: WorkerInfo, folder: "TrainFolder", meeting: ExitStack
) -> tuple[Any, list[int], bytes]:
    """Waits for all nodes, and returns their TCP store, how many ranks each has, and their secret."""
    assert topology.rendezvous
    host, _, port = topology.rendezvous.rpartition(":")
    is_host = topology.node_rank == 0 and worker.rank == 0
    try:
        address = _address_of_node_0(host, topology, folder, meeting if worker.rank == 0 else None)
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((address, int(port))).detach() if is_host else None
        store = _fresh_store(address, int(port), listener)
        secret = _shared_secret(store, folder.store, meeting if is_host else None)
        store.set(f"node-{topology.node_rank}", str(worker.world_size))
        sizes = [int(store.get(f"node-{node}")) for node in range(topology.nodes)]
    except (dist.DistError, TimeoutError) as error:
        raise WorkerFailed(
            f"The {topology.nodes} nodes did not meet at {host}:{port} ({str(error).splitlines()[0]}). "
            "Start the command on each, with its own `node_rank` and the same store."
        ) from None
    except (OSError, OverflowError) as error:
        raise RecipeError(
            f"The rendezvous {host}:{port} cannot be used: {error}. "
            "Set `rendezvous` to an address of the node with node_rank 0, and a port that is free there."
        ) from None
    if _is_loopback(address):
        _keep_to_loopback()
    else:
        _send_gloo_towards(address)
    return store, sizes, secret


def _address_of_node_0(host: str, topology: Topology, folder: "TrainFolder", meeting: ExitStack | None) -> str:
    """Debian and Ubuntu resolve a machine's own name to loopback, so the others tell node 0 where they look for it."""
    address = socket.gethostbyname("localhost" if host in ("", "0.0.0.0") else host)
    keys = [f"rendezvous-{folder.run}-{folder.stage}-{node}" for node in range(1, topology.nodes)]
    if topology.node_rank and meeting:
        folder.store.write(keys[topology.node_rank - 1], address.encode())
        meeting.callback(folder.store.delete, keys[topology.node_rank - 1])
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.total_seconds()
    while host not in (address, "localhost") and _is_loopback(address) and keys:
        if time.monotonic() > deadline:
            raise TimeoutError(f"node {len(keys)} has not named an address of this machine")
        # The key may not be there yet, or be left from a killed try on other machines.
        with suppress(OSError), socket.socket() as probe:
            probe.bind((told := folder.store.read(keys[-1]).decode(), 0))
            address, keys = told, keys[:-1]
            continue
        time.sleep(1)
    return address


def _shared_secret(tcp_store: Any, store: "Store", meeting: ExitStack | None) -> bytes:
    """The rank that hosts the `meeting` stores it, for its user alone. One with another store gets a wrong one."""
    secret = os.urandom(_KEY_BYTES)
    if meeting:
        meeting.callback(os.umask, os.umask(0o077))
        store.write(key := f"rendezvous-{(name := uuid4())}", secret)
        meeting.callback(store.delete, key)
        tcp_store.set("secret", name.bytes)
    with suppress(FileNotFoundError):
        secret = store.read(f"rendezvous-{UUID(bytes=tcp_store.get('secret'))}")
    return secret


def _fresh_store(address: str, port: int, listener: int | None) -> Any:
    """Connects to node 0's store. One at which the nodes have met already is that of a failed try, and will go."""
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.total_seconds()
    while time.monotonic() < deadline:
        store = dist.TCPStore(  # type: ignore[attr-defined]
            address, port, is_master=listener is not None, timeout=_RENDEZVOUS_TIMEOUT, master_listen_fd=listener
        )
        with suppress(dist.DistError):
            if not store.check([_MET]):
                return store
        time.sleep(1)
    raise TimeoutError("the ranks of an earlier try still run on node 0")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _keep_to_loopback() -> None:
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def _send_gloo_towards(address: str) -> None:
    """Has gloo use the interface that leads to node 0. It would go by this machine's name, which may mean loopback."""
    import psutil  # which one node does without

    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # this picks a route, and sends nothing
        own = probe.getsockname()[0]
    for interface, addresses in psutil.net_if_addrs().items():
        if own in (each.address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def full_tensor(tensor: Tensor) -> Tensor:
    """Returns all of a tensor that FSDP may have sharded. Every rank must ask."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def sharded_like(model: Any, tensor: Tensor) -> Tensor:
    """Moves a full tensor to the device of the tensor `model`, and keeps only this rank's shard if that is sharded."""
    if not hasattr(model, "device_mesh"):
        return tensor.to(model.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.to(model.device), model.device_mesh, model.placements, src_data_rank=None)
