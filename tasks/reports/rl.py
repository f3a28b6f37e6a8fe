"""What a running RL stage shows: its bar, its metrics, and a report of curves, a timeline, tables and samples."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from tokenloom.errors import DamagedError
from tokenloom.storage.batches import Update
from tokenloom.storage.runs import Measurement, Metrics
from tokenloom.tasks.common.metrics import MetricsLogger, Report, draw_curves, new_figure, png_of, series_of
from tokenloom.tasks.common.progress import progress
from tokenloom.tasks.common.text import fenced
from tokenloom.tasks.rl.admission import StoredGroup, groups_behind
from tokenloom.tasks.rl.grpo import PHASES, Grpo, Timeline

_TITLES = {
    "held_out_pass_rate": "Held-out pass rate",
    "reward": "Mean reward",
    "entropy": "Entropy (nats a token)",
    "length": "Tokens a sample",
    "cut_off": "Share of samples cut off",
    "lag": "Lag (versions)",
    "ratio": "Mean ratio",
    "clipped": "Share of ratios clipped",
    "grad_norm": "Gradient norm",
    "kl": "KL to the starting model",
}
_BATCHES_SHOWN = 24
_GROUPS_SHOWN = 3


class Monitor(ExitStack):
    """Hands RL's results to the bar and the metrics logger. Step k has batch k's metrics, and version k's pass rate."""

    def __init__(self, grpo: Grpo) -> None:
        super().__init__()
        self._grpo, trained = grpo, grpo.folder.steps_taken()
        self._updates: dict[int, Update] = {}
        for batch in range(trained):
            with suppress(DamagedError):  # a gap in the curves is no reason to stop training
                if update := grpo.batch(batch).update():
                    self._updates[batch] = update
        self._measured: set[int] = set()
        earlier = [_metrics_of(batch, update) for batch, update in self._updates.items()]
        measurements = grpo.measurements()
        logger = MetricsLogger(grpo.folder, earlier, self._report, "RL's report", grpo.block.wandb)
        self._bar = self.enter_context(progress("rl", grpo.block.batches, "batches", trained))
        self._logger = self.enter_context(logger)
        for measurement in measurements:
            self.add_measurement(measurement)

    def add_update(self, batch: int, update: Update) -> None:
        self._updates[batch] = update
        self._bar.advance(note=f"reward {update.reward:.2f}")
        self._logger.log(_metrics_of(batch, update))

    def add_measurement(self, measurement: Measurement | None) -> None:
        """Logs a version's pass rate once, though a resumed run may find it again."""
        if measurement and measurement.step not in self._measured:
            self._measured.add(measurement.step)
            values = {f"held_out_{name.replace(' ', '_')}": value for name, value in measurement.values.items()}
            self._logger.log(Metrics(measurement.step, values))

    def _report(self, history: Sequence[Metrics]) -> Report | None:
        if not self._updates:
            return None
        grpo, batch = self._grpo, max(self._updates)
        newest = _metrics_of(batch, self._updates[batch]).values
        verdicts = Counter({"admitted": sum(update.admitted_groups for update in self._updates.values())})
        for update in self._updates.values():
            verdicts.update(update.refusals)
        pictures = {"curves": plot_curves(history)}
        tables: dict[str, list[dict[str, Any]]] = {
            "figures": [
                {"figure": _TITLES[name], "value": float(f"{newest[name]:.4g}"), "of": f"batch {batch:,}"}
                for name in _TITLES
                if name in newest
            ],
            "admission": [{"verdict": verdict, "groups": count} for verdict, count in verdicts.items()],
        }
        if measured := [each for each in history if "held_out_pass_rate" in each.values]:
            tables["pass-rate"] = [_pass_rate_row(each) for each in sorted(measured, key=lambda each: each.step)]
        timeline = grpo.timeline.of_batches()
        if timeline.spans:
            pictures["timeline"] = plot_timeline(timeline)
            busy = {stage: timeline.busy(stage) for stage in PHASES}
            tables["stages"] = [
                {"stage": stage, "busy seconds": round(each, 1), "idle seconds": round(timeline.seconds - each, 1)}
                for stage, each in busy.items()
            ]
        groups = groups_behind(grpo.batch(batch), grpo.prompter.vocabulary.decode)
        return Report(f"version {batch + 1:,}", pictures, tables, {"samples": samples_page(groups)})


def _metrics_of(batch: int, update: Update) -> Metrics:
    values = {"reward": update.reward, **update.figures}
    if update.loss is not None:
        values["loss"] = update.loss
    return Metrics(batch, values)


def _pass_rate_row(metrics: Metrics) -> dict[str, Any]:
    rate, low, high = (f"{metrics.values[f'held_out_{name}']:.1%}" for name in ("pass_rate", "low", "high"))
    return {"version": metrics.step, "held-out pass rate": rate, "its 95% interval": f"{low} to {high}"}


def plot_curves(history: Sequence[Metrics]) -> bytes:
    series = series_of(history)
    figure, panels = draw_curves(series, _TITLES, "batch")
    if axes := panels.get("held_out_pass_rate"):
        (versions, low), (_, high) = series["held_out_low"], series["held_out_high"]
        axes.vlines(versions, low, high, alpha=0.4)
        axes.set_xlabel("version (bars: 95% interval)")
    if axes := panels.get("ratio"):  # or rounding alone would fill the panel
        axes.set_ylim(min(0.99, axes.get_ylim()[0]), max(1.01, axes.get_ylim()[1]))
    return png_of(figure)


def plot_timeline(timeline: Timeline) -> bytes:
    """Draws the newest batches, each in a colour of its own. The idle times are of the whole timeline."""
    newest = max(each.batch or 0 for each in timeline.spans)
    since = min(
        each.start for each in timeline.spans if each.batch is not None and each.batch > newest - _BATCHES_SHOWN
    )
    figure = new_figure(3)
    figure.subplots_adjust(0.22, 0.18, 0.99, 0.88)
    axes = figure.add_subplot(title="Batches by stage (grey: held-out problems)", xlabel="seconds")
    for stage, batch, start, end in (each for each in timeline.spans if each.start >= since):
        row, colour = PHASES.index(stage), "0.8" if batch is None else f"C{(0, 1, 2, 3, 4, 9)[batch % 6]}"
        axes.barh(row, end - start, 0.7, start, color=colour)
        if batch is not None and end - start > (timeline.seconds - since) / 50:
            axes.text((start + end) / 2, row, batch, color="white", ha="center", va="center", size=8)
    idle = [timeline.seconds - timeline.busy(stage) for stage in PHASES]
    labels = [
        f"{stage}\nidle {each:,.0f} s ({each / timeline.seconds:.0%})" for stage, each in zip(PHASES, idle, strict=True)
    ]
    axes.set_yticks(range(len(PHASES)), labels)
    axes.invert_yaxis()
    return png_of(figure)


def samples_page(groups: Sequence[StoredGroup]) -> str:
    """Returns Markdown with the best and the worst sample of a few groups, those with an advantage first."""
    parts = []
    for group in sorted(groups, key=lambda group: not any(each.advantage for each in group.members))[:_GROUPS_SHOWN]:
        ranked = sorted(group.members, key=lambda each: each.trajectory.reward or 0.0)
        parts += [f"### Group {group.group_id}", fenced(f"Problem {group.problem}\n\n{group.prompt}")]
        for label, member in (("Best", ranked[-1]), ("Worst", ranked[0])):
            parts += [
                f"{label}, with reward {member.trajectory.reward or 0:.3g}:",
                fenced(f"[{member.reason}]\n{member.trajectory.text}"),
            ]
    return "\n\n".join(parts)
