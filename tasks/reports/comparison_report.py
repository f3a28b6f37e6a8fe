"""A comparison for the terminal, as Markdown, as a picture and as JSON.

In every table a run is a row, so that more runs make it longer and not wider.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable

from tokenloom.storage.evaluations import Score
from tokenloom.tasks.common.text import escaped, paragraph, printable, table
from tokenloom.tasks.reports.comparison import Comparison, SeedGroup, Spread

CURVES = ("loss", "reward", "held_out_loss/", "bits_per_byte/", "held_out_pass_rate")
_COLUMN_WIDTH = 25  # that of a rate with its interval


class Table(NamedTuple):
    """The first column names a run or a group. The others hold numbers, unless it `is_text`."""

    title: str
    header: list[str]
    rows: list[list[str]]
    is_text: bool = False


def comparison_lines(comparison: Comparison, width: int) -> Iterator[str]:
    """Yields the comparison for a terminal of that width. A table with many columns is shown a few at a time."""
    console = Console(width=width, markup=False, emoji=False, highlight=False, color_system=None)
    for title, header, rows, is_text in _tables(comparison):
        yield printable(title)
        room = (width - max(len(row[0]) for row in [header, *rows])) // _COLUMN_WIDTH
        at_once = max(1, room)
        for start in range(1, len(header), at_once):
            names, *cells = ([printable(each) for each in (row[0], *row[start:][:at_once])] for row in [header, *rows])
            others = (Column(name, justify="left" if is_text else "right", overflow="fold") for name in names[1:])
            shown = RichTable(Column(names[0], no_wrap=room > 0, overflow="fold"), *others, box=None)
            for row in cells:
                shown.add_row(*row)
            with console.capture() as captured:
                console.print(shown)
            yield captured.get()
    for title, lines in _remarks(comparison).items():
        yield from (title, *(paragraph(line, width) for line in lines), "")


def comparison_page(comparison: Comparison) -> str:
    parts = [f"# Comparison of {len(comparison.runs):,} runs"]
    for each in _tables(comparison):
        parts += [f"## {escaped(each.title)}", table(each.header, each.rows, len(each.header) if each.is_text else 1)]
    for title, lines in _remarks(comparison).items():
        parts += [f"## {title}", "\n".join(f"- {escaped(line)}" for line in lines)]
    return "\n\n".join(parts) + "\n"


def comparison_data(comparison: Comparison, metrics: Sequence[str]) -> dict[str, Any]:
    """Returns the comparison as plain JSON values."""

    def spreads(group: SeedGroup) -> dict[str, Any]:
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
                name: {score: asdict(change) for score, change in comparison.changes(run, name).items()}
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
        {"stage": each.stage, "metric": each.metric, "x": each.axis}
        | {"runs": {comparison.label(run): points for run, points in each.lines.items()}}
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
        for run, points in chart.lines.items():
            at = groups.index(group := comparison.group_of(run))
            style = {"color": f"C{at % 10}", "linestyle": ("-", "--", ":", "-.")[at // 10 % 4], "linewidth": 1}
            (drawn,) = axes.plot(*np.transpose(points), marker="." if len(points) < 30 else "", **style)
            legend[f"{group.mark}  {group.name}".replace("$", r"\$")] = drawn
        low = min(y for points in chart.lines.values() for _, y in points)
        # A long curve's first tenth sets no top, or a loss's first fall would fill the panel.
        high = max(y for points in chart.lines.values() for _, y in points[len(points) // 10 :])
        if high > low:
            axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    labels = sorted(legend)
    figure.legend([legend[label] for label in labels], labels, loc="outside lower center", ncols=2, fontsize="small")
    return png_of(figure)


def _tables(comparison: Comparison) -> Iterator[Table]:
    labels = {run: f"{comparison.group_of(run).mark} {comparison.label(run)}" for run in comparison.runs}
    if settings := comparison.settings:
        rows = [
            [label, *map(_setting, values)] for label, *values in zip(labels.values(), *settings.values(), strict=True)
        ]
        yield Table("Settings that differ", ["run", *settings], rows, is_text=True)
    for model, names in comparison.scores.items():
        scored = {run: run.models[model].scores for run in comparison.runs if model in run.models}
        rows = [[labels[run], *(_score(scores.get(name)) for name in names)] for run, scores in scored.items()]
        yield Table(f"Scores of {model}", ["run", *names], rows)
        changes = {run: found for run in scored if (found := comparison.changes(run, model))}
        if paired := [name for name in names if any(name in found for found in changes.values())]:
            rows = [[labels[run], *(str(found.get(name, "-")) for name in paired)] for run, found in changes.items()]
            base = f"{comparison.label(comparison.runs[0])}/{comparison.baseline(model)}"
            yield Table(f"Change in points from {base}, paired", ["run", *paired], rows)
        if comparison.has_seeds:
            rates = {name for scores in scored.values() for name, score in scores.items() if score.interval}
            rows = []
            for group in comparison.groups:
                spreads = {name: group.spread(model, name) for name in names}
                if seeds := max(each.count if each else 0 for each in spreads.values()):
                    cells = (_spread(each, name in rates, seeds) for name, each in spreads.items())
                    rows.append([f"{group.mark} {group.name}", str(seeds), *cells])
            yield Table(f"Scores of {model} over seeds: mean ± standard deviation", ["runs", "seeds", *names], rows)


def _remarks(comparison: Comparison) -> dict[str, list[str]]:
    are_alike = len(comparison.runs) > 1 and not comparison.settings
    remarks = {
        "Notes": ["The runs have the same settings."] * are_alike + comparison.notes(),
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
