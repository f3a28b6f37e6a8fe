"""RL's curves and its timeline, as PNG pictures."""

from collections.abc import Mapping, Sequence

from tokenloom.storage.batches import Update
from tokenloom.storage.metrics import Metrics
from tokenloom.storage.runs import Measurement
from tokenloom.tasks.rl.timeline import STAGES, Timeline
from tokenloom.tasks.train.curves import new_figure, png_of, series_of

TITLES = {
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


def figures_of(update: Update) -> dict[str, float]:
    return {"reward": update.reward} | update.figures


def plot_curves(updates: Mapping[int, Update], measurements: Sequence[Measurement]) -> bytes:
    series = series_of(Metrics(batch, figures_of(update)) for batch, update in updates.items())
    rows = 4 if "kl" in series else 3
    figure = new_figure(2.5 * rows)
    figure.subplots_adjust(0.08, 0.07, 0.98, 0.95, 0.35, 0.55)
    places = iter(range(1, 11))
    if measurements:
        axes = figure.add_subplot(rows, 3, next(places), title="Held-out pass rate (95%)", xlabel="version")
        versions = [each.step for each in measurements]
        rate, low, high = ([each.values[name] for each in measurements] for name in ("pass rate", "low", "high"))
        axes.vlines(versions, low, high, alpha=0.4)
        axes.plot(versions, rate, marker="o")
    for name in (name for name in TITLES if name in series):
        axes = figure.add_subplot(rows, 3, next(places), title=TITLES[name], xlabel="batch")
        axes.plot(*series[name], marker="." if len(updates) < 30 else "", linewidth=1)
        if name == "ratio":  # or rounding alone would fill the panel
            axes.set_ylim(min(0.99, axes.get_ylim()[0]), max(1.01, axes.get_ylim()[1]))
    for axes in figure.axes:
        axes.xaxis.get_major_locator().set_params(integer=True)
    return png_of(figure)


def plot_timeline(timeline: Timeline) -> bytes:
    """The newest batches, each in a colour of its own. The idle times are of the whole timeline."""
    newest = max(each.batch or 0 for each in timeline.spans)
    since = min(
        each.start for each in timeline.spans if each.batch is not None and each.batch > newest - _BATCHES_SHOWN
    )
    figure = new_figure(3)
    figure.subplots_adjust(0.16, 0.18, 0.99, 0.88)
    axes = figure.add_subplot(title="Batches by stage (grey: held-out problems)", xlabel="seconds")
    for stage, batch, start, end in (each for each in timeline.spans if each.start >= since):
        row, colour = STAGES.index(stage), "0.8" if batch is None else f"C{(0, 1, 2, 3, 4, 9)[batch % 6]}"
        axes.barh(row, end - start, 0.7, start, color=colour)
        if batch is not None and end - start > (timeline.seconds - since) / 50:
            axes.text((start + end) / 2, row, batch, color="white", ha="center", va="center", size=8)
    idle = [timeline.seconds - timeline.busy(stage) for stage in STAGES]
    labels = [
        f"{stage}\nidle {each:,.0f} s ({each / timeline.seconds:.0%})" for stage, each in zip(STAGES, idle, strict=True)
    ]
    axes.set_yticks(range(len(STAGES)), labels)
    axes.invert_yaxis()
    return png_of(figure)
