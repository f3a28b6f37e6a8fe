"""The metrics logger of all training stages, and the curves that they plot.

A stage hands each step's metrics to a `MetricsLogger`. They go to Weights & Biases at once. Now and then they are also
written to the stage's `tensorboard/` folder, and the stage's report is renewed: its pictures in the store, and all of
it as Prefect artifacts. None of this is needed to resume, so a failure here only warns.
"""

import io
import math
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenloom.storage.runs import Metrics, TrainFolder
from tokenloom.tasks.common.progress import warn
from tokenloom.tasks.common.tasks import Artifacts

_FLUSH_SECONDS = (30, 300)
_POINTS = 200


@dataclass(frozen=True)
class Report:
    """What a stage shows of itself at the moment `when`, such as "step 200": PNGs, tables and Markdown, by name."""

    when: str
    pictures: Mapping[str, bytes]
    tables: Mapping[str, list[dict[str, Any]]]
    pages: Mapping[str, str] = field(default_factory=dict)


class MetricsLogger(ExitStack):
    """Sends a stage's metrics to TensorBoard and Weights & Biases, and publishes its report.

    `earlier` are the metrics of the steps before the checkpoint that the stage resumes from. `report` builds the report
    from all metrics so far, and a warning calls that `report_name`. Leaving the `with` block flushes what is left.
    """

    def __init__(
        self,
        folder: TrainFolder,
        earlier: Iterable[Metrics],
        report: Callable[[Sequence[Metrics]], Report | None],
        report_name: str,
        wandb_project: str | None,
    ) -> None:
        super().__init__()
        self._folder, self._report, self._report_name = folder, report, report_name
        self._history, self._written = list(earlier), 0
        self._started = self._flushed = time.monotonic()
        folder.store.delete_folder(folder.key("tensorboard"))  # it may hold steps that are trained again
        self.push(self._flush_unless_interrupted)
        self._wandb = self._start_wandb(wandb_project) if wandb_project else None

    def log(self, metrics: Metrics, flush: bool = False) -> None:
        """Adds a step's metrics. It flushes after a tenth of the time so far, so a long run does so less often."""
        self._history.append(metrics)
        if self._wandb:
            self._wandb.log(metrics.values | {"step": metrics.step})
        now, (least, most) = time.monotonic(), _FLUSH_SECONDS
        if flush or now - self._flushed > min(most, max(least, (now - self._started) / 10)):
            self._flush()

    def _flush(self, is_final: bool = False) -> None:
        store, unwritten = self._folder.store, self._history[self._written :]
        if not (self._history if is_final else unwritten):
            return
        self._flushed = time.monotonic()
        try:
            # Objects cannot be appended to, and TensorBoard reads a folder's files in the order of their names.
            name = f"tensorboard/events.out.tfevents.{time.time():.0f}.{self._written:08d}"
            if unwritten:
                store.write(self._folder.key(name), _event_file(unwritten))
            self._written = len(self._history)
            if report := self._report(self._history):
                self._publish(report, is_final)
        except Exception as error:
            warn(f"{self._report_name} could not be published: {error}")

    def _flush_unless_interrupted(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):
            self._flush(is_final=kind is None)

    def _publish(self, report: Report, is_final: bool) -> None:
        artifacts = Artifacts(self._folder, report.when, is_partial=not is_final)
        for name, picture in report.pictures.items():
            self._folder.store.write(self._folder.key(f"{name}.png"), picture)
            artifacts.picture(name, picture)
        for name, rows in report.tables.items():
            artifacts.table(name, rows)
        for name, page in report.pages.items():
            artifacts.page(name, page)

    def _start_wandb(self, project: str) -> Any:
        import wandb

        name = self._folder.folder.removeprefix("runs/")
        id = self._folder.store.create(self._folder.key("wandb-id"), uuid.uuid4().hex.encode()).decode()
        try:
            run = wandb.init(project=project, name=name, id=id, resume="allow")
        except wandb.Error as error:
            warn(f"training goes on without Weights & Biases: {error}")
            return None
        run.define_metric("*", step_metric="step")  # its own step may only rise, and a resumed run's goes back
        self.callback(run.finish)
        return run


def _event_file(history: Iterable[Metrics]) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    file, now = io.BytesIO(), time.time()
    writer = RecordWriter(file)
    writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for metrics in history:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.values.items()]
        writer.write(Event(wall_time=now, step=metrics.step, summary=Summary(value=values)).SerializeToString())
    return file.getvalue()


def series_of(history: Iterable[Metrics]) -> dict[str, np.ndarray]:
    """Returns each metric's steps and values, [2, points]. A long series is averaged over runs of steps."""
    points = defaultdict(list)
    for metrics in history:
        for name, value in metrics.values.items():
            points[name].append((metrics.step, value))
    return {name: _averaged(np.array(sorted(pairs))) for name, pairs in points.items()}


def _averaged(points: np.ndarray) -> np.ndarray:
    """Averages runs of one length, so that noise looks alike throughout. What is left over joins the first run."""
    size = math.ceil(len(points) / _POINTS)
    return np.transpose([run.mean(0) for run in np.split(points, range(len(points) % size + size, len(points), size))])


def draw_curves(series: Mapping[str, np.ndarray], titles: Mapping[str, str], xlabel: str) -> tuple[Any, dict[str, Any]]:
    """Draws a panel for each metric in `titles`, with a line for each source. Returns the figure and the panels."""
    kinds = [kind for kind in titles if any(name.partition("/")[0] == kind for name in series)]
    sources = list(dict.fromkeys(name.partition("/")[2] for name in ("all", *series)))
    rows = max(1, math.ceil(len(kinds) / 2))
    figure, panels = new_figure(2.3 * rows), {}
    figure.subplots_adjust(0.1, 0.22 / rows, 0.98, 1 - 0.15 / rows, 0.3, 0.55)
    for number, kind in enumerate(kinds, 1):
        panels[kind] = axes = figure.add_subplot(rows, 2, number, title=titles[kind], xlabel=xlabel)
        axes.xaxis.get_major_locator().set_params(integer=True)
        for colour, source in enumerate(sources):
            line = series.get(f"{kind}/{source}" if source else kind)
            if line is not None:
                marker = "." if line.shape[1] < 30 else ""
                axes.plot(*line, color=f"C{colour}", marker=marker, linewidth=1, label=source or "all")
        if len(axes.lines) > 1:
            axes.legend()
    return figure, panels


def new_figure(height: float) -> Any:
    """Returns a figure whose text has its usual size in Prefect's pane for an artifact, which is 584 pixels wide."""
    from matplotlib.figure import Figure

    return Figure(figsize=(6.5, height), dpi=120)


def png_of(figure: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()
