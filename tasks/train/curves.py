"""A run's metrics as a picture, and as a TensorBoard event file."""

import io
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tokenloom.storage.metrics import Metrics

_PANELS = {
    "loss": "Training loss",
    "held_out_loss": "Held-out loss",
    "bits_per_byte": "Held-out bits per byte",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
    "tokens_per_second": "Tokens/s",
    "mfu": "MFU",
    "data_wait": "Share waiting for data",
}
_POINTS = 200


def series_of(history: Iterable[Metrics]) -> dict[str, np.ndarray]:
    """Each figure's steps and values, [2, points]. A long series is averaged over runs of steps."""
    points = defaultdict(list)
    for metrics in history:
        for name, value in metrics.values.items():
            points[name].append((metrics.step, value))
    return {
        name: np.transpose([run.mean(0) for run in np.array_split(np.array(pairs), min(_POINTS, len(pairs)))])
        for name, pairs in points.items()
    }


def title_of(name: str) -> str:
    kind, _, source = name.partition("/")
    return ", ".join(filter(None, [_PANELS.get(kind, kind.replace("_", " ").capitalize()), source]))


def plot(history: Sequence[Metrics]) -> bytes:
    """A PNG with a panel for each kind of figure, and a line for each source."""
    series, figure = series_of(history), new_figure(7.5)
    figure.subplots_adjust(0.08, 0.07, 0.98, 0.95, 0.35, 0.5)
    sources = list(dict.fromkeys(name.partition("/")[2] for name in ("all", *series)))
    kinds = [kind for kind in _PANELS if any(name.partition("/")[0] == kind for name in series)]
    for number, kind in enumerate(kinds, 1):
        axes = figure.add_subplot(3, 3, number, title=_PANELS[kind], xlabel="step")
        for colour, source in enumerate(sources):
            if (line := series.get(f"{kind}/{source}" if source else kind)) is not None:
                marker = "." if line.shape[1] < 30 else ""
                axes.plot(*line, color=f"C{colour}", marker=marker, linewidth=1, label=source or "all")
        if len(axes.lines) > 1:
            axes.legend()
    return png_of(figure)


def new_figure(height: float) -> Any:
    """Narrow enough that its text can be read in Prefect's pane for an artifact."""
    from matplotlib.figure import Figure

    return Figure(figsize=(9.5, height), dpi=90)


def png_of(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def event_file(history: Iterable[Metrics]) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    writer, now = RecordWriter(file := io.BytesIO()), time.time()
    writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for metrics in history:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.values.items()]
        writer.write(Event(wall_time=now, step=metrics.step, summary=Summary(value=values)).SerializeToString())
    return file.getvalue()
