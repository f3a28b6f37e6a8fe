"""A comparison for the terminal, as Markdown, as a picture and as JSON.

In every table a run is a row, so that more runs make it longer and not wider.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from textwrap import TextWrapper
from typing import Any

import numpy as np

from tokenloom.storage.evaluations import Score
from tokenloom.tasks.common.text import columns, escaped, printable, table
from tokenloom.tasks.reports.comparison import Comparison, Group, Spread

CURVES = ("loss", "reward", "held_out_loss/", "bits_per_byte/", "held_out_pass_rate")


@dataclass(frozen=True)
class Table:
    """The first column names a run or a group. The others hold numbers, unless it `is_text`."""

    title: str
    header: list[str]
    rows: list[list[str]]
    is_text: bool = False


def comparison_lines(comparison: Comparison, width: int) -> Iterator[str]:
    """Yields the comparison for a terminal of that width."""
    for each in _tables(comparison):
        yield printable(each.title)
        for part in _parts(each, width):
            yield columns(list(zip(*part, strict=True)), len(part) if each.is_text else 1) + "\n"
    if len(comparison.runs) > 1 and not comparison.settings:
        yield "The runs have the same settings.\n"
    wrap = TextWrapper(width, "  ", "    ", break_on_hyphens=False, break_long_words=False).fill
    for title, lines in _remarks(comparison).items():
        yield from (title, *(wrap(printable(line)) for line in lines), "")


def comparison_page(comparison: Comparison) -> str:
    parts = [f"# Comparison of {len(comparison.runs):,} runs"]
    for each in _tables(comparison):
        parts += [f"## {escaped(each.title)}", table(each.header, each.rows, len(each.header) if each.is_text else 1)]
    for title, lines in _remarks(comparison).items():
        parts += [f"## {title}", "\n".join(f"- {escaped(line)}" for line in lines)]
    return "\n\n".join(parts) + "\n"


def comparison_data(comparison: Comparison, metrics: Sequence[str]) -> dict[str, Any]:
    """Returns the comparison as plain JSON values."""

    def spreads(group: Group) -> dict[str, Any]:
        return {
            model: {name: asdict(spread) for name in names if (spread := group.spread(model, name))}
            for model, names in comparison.scores.items()
        }

    runs = [
        {
            "name": comparison.label(run),
            "store": run.where.store,
            "group": comparison.group_of(run).mark,
            "problems": run.problems,
            "settings": {key: values[at] for key, values in comparison.settings.items()},
            "scores": {
                name: {score.name: {"value": score.value, "interval": score.interval} for score in each.scores.values()}
                for name, each in run.models.items()
            },
            "changes": {
                name: {score: asdict(change) for score, change in comparison.changes(run, name)[1].items()}
                for name in run.models
            },
        }
        for at, run in enumerate(comparison.runs)
    ]
    groups = [
        {"group": each.mark, "name": each.name, "runs": list(map(comparison.label, each.runs)), "scores": spreads(each)}
        for each in comparison.groups
    ]
    curves = [
        {"stage": each.stage, "metric": each.metric, "x": each.axis, "runs": {on.run: on.points for on in each.lines}}
        for each in comparison.charts(metrics)
    ]
    return {
        "runs": runs,
        "missing": list(map(comparison.label, comparison.missing)),
        "groups": groups,
        "best": asdict(best) if (best := comparison.best()) else None,
        "warnings": comparison.warnings(),
        "caveats": comparison.caveats(),
        "notes": comparison.notes(),
        "curves": curves,
    }


def comparison_picture(comparison: Comparison, metrics: Sequence[str] = CURVES) -> bytes | None:
    """Draws a panel for each curve, with a colour for each group. Returns None if there are no curves."""
    from tokenloom.tasks.common.metrics import new_figure, png_of  # which imports Prefect

    if not (charts := comparison.charts(metrics)):
        return None
    rows, groups = math.ceil(len(charts) / 2), comparison.groups
    figure, legend = new_figure(2.8 * rows + 0.25 * math.ceil(len(groups) / 2) + 0.3), {}
    figure.set_layout_engine("constrained")
    for number, chart in enumerate(charts, 1):
        axes = figure.add_subplot(rows, 2, number, title=f"{chart.stage}: {chart.metric}", xlabel=chart.axis)
        for line in chart.lines:
            at = groups.index(line.group)
            style = {"color": f"C{at % 10}", "linestyle": ("-", "--", ":", "-.")[at // 10 % 4], "linewidth": 1}
            (drawn,) = axes.plot(*np.transpose(line.points), marker="." if len(line.points) < 30 else "", **style)
            legend[f"{line.group.mark}  {line.group.name}".replace("$", r"\$")] = drawn
        low = min(y for line in chart.lines for _, y in line.points)
        # A long curve's first tenth sets no top, or a loss's first fall would fill the panel.
        high = max(y for line in chart.lines for _, y in line.points[len(line.points) // 10 :])
        if high > low:
            axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    labels = sorted(legend)
    figure.legend([legend[label] for label in labels], labels, loc="outside lower center", ncols=2, fontsize="small")
    return png_of(figure)


def _tables(comparison: Comparison) -> Iterator[Table]:
    runs, settings = comparison.runs, comparison.settings
    labels = [f"{comparison.group_of(run).mark} {comparison.label(run)}" for run in runs]
    if settings:
        rows = [[label, *(_setting(values[at]) for values in settings.values())] for at, label in enumerate(labels)]
        yield Table("Settings that differ", ["run", *settings], rows, is_text=True)
    for model, names in comparison.scores.items():
        scored = [
            (label, run.models[model].scores) for label, run in zip(labels, runs, strict=True) if model in run.models
        ]
        rows = [[label, *(_score(scores.get(name)) for name in names)] for label, scores in scored]
        yield Table(f"Scores of {model}", ["run", *names], rows)
        changes = {
            label: comparison.changes(run, model)
            for label, run in zip(labels, runs, strict=True)
            if model in run.models
        }
        if paired := [name for name in names if any(name in found for _, found in changes.values())]:
            rows = [
                [label, *(str(found.get(name, "-")) for name in paired)]
                for label, (_, found) in changes.items()
                if found
            ]
            yield Table(
                f"Change in points from {max(base for base, _ in changes.values())}, paired", ["run", *paired], rows
            )
        if comparison.has_seeds:
            rates = {name for _, scores in scored for name, score in scores.items() if score.interval}
            rows = []
            for group in comparison.groups:
                spreads = {name: group.spread(model, name) for name in names}
                if seeds := max(each.count if each else 0 for each in spreads.values()):
                    cells = (_spread(each, name in rates, seeds) for name, each in spreads.items())
                    rows.append([f"{group.mark} {group.name}", str(seeds), *cells])
            yield Table(f"Scores of {model} over seeds: mean ± standard deviation", ["runs", "seeds", *names], rows)


def _remarks(comparison: Comparison) -> dict[str, list[str]]:
    remarks = {
        "Notes": comparison.notes(),
        "Caveats": comparison.caveats(),
        "Warnings": comparison.warnings(),
        "Incomplete runs": comparison.problems(),
        "Best": [str(best)] if (best := comparison.best()) else [],
    }
    return {title: lines for title, lines in remarks.items() if lines}


def _setting(value: Any) -> str:
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _score(score: Score | None) -> str:
    return "-" if not score else str(score) if score.interval else f"{score.value:.4f}"


def _spread(spread: Spread | None, is_rate: bool, seeds: int) -> str:
    if not spread:
        return "-"
    numbers = (f"{each:{'.1%' if is_rate else '.4f'}}" for each in (spread.mean, spread.deviation) if each is not None)
    return " ± ".join(numbers) + (f" (of {spread.count})" if spread.count < seeds else "")


def _parts(shown: Table, width: int) -> list[list[Sequence[str]]]:
    """Splits a table's columns into as many parts as the width takes. Each part repeats the first column."""
    first, *others = zip(*(map(printable, row) for row in (shown.header, *shown.rows)), strict=True)
    parts: list[list[Sequence[str]]] = []
    for column in others:
        if not parts or sum(2 + max(map(len, each)) for each in (*parts[-1], column)) > width:
            parts.append([first])
        parts[-1].append(column)
    return parts
