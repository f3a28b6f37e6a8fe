"""The flow's side of a supervised stage: starts this node's ranks, and streams their metrics.

Each rank is a worker that runs `loop.SupervisedRank`. With several nodes, every node runs the same flow and launches
its own ranks. Nothing here needs torch.
"""

from collections.abc import Callable, Generator
from contextlib import ExitStack

from tokenloom.storage.runs import Metrics
from tokenloom.tasks.common.workers import Log, WorkerGroup
from tokenloom.tasks.train.config import Topology, TrainJob

_RANK = "tokenloom.tasks.train.loop:SupervisedRank"
_STOP_SECONDS = 300
"""How long a run that was told to stop may take to store its checkpoint."""


class TrainerGroup(ExitStack):
    """This node's ranks. They start at once, so that torch is imported while the job is prepared.

    Leaving the `with` block while they train, as SIGTERM and Ctrl-C do, lets them store a checkpoint first.
    """

    def __init__(self, topology: Topology, on_log: Callable[[Log], None] | None = None) -> None:
        super().__init__()
        self._topology, self._is_training = topology, False
        workers = WorkerGroup("trainer", _RANK, topology, world_size=topology.ranks or 1, on_log=on_log)
        self._workers = self.enter_context(workers)
        self.callback(self._stop)

    def stream(self, job: TrainJob) -> Generator[Metrics, None, None]:
        """Runs the job, and yields each step's metrics. A failure ends all ranks, and the next call starts new ones."""
        if not self._topology.ranks:  # only a process with torch can count the GPUs
            self._workers.resize(self._workers.call("default_ranks"))
        try:
            for metrics in self._workers.stream("train", job):
                self._is_training = True
                yield metrics
        finally:
            self._is_training = False

    def _stop(self) -> None:
        if self._is_training:  # before the first step there is no work to lose
            self._workers.terminate(_STOP_SECONDS)
