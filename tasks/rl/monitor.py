"""What a running RL stage shows: a progress bar, and a report of pictures, figures and samples now and then."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from tokenloom.storage.batches import Update
from tokenloom.tasks.markdown import fenced
from tokenloom.tasks.progress import Pace, console, progress
from tokenloom.tasks.rl.audit import Group, groups_behind
from tokenloom.tasks.rl.plots import TITLES, figures_of, plot_curves, plot_timeline
from tokenloom.tasks.rl.session import Session
from tokenloom.tasks.rl.timeline import STAGES

_GROUPS_SHOWN = 3


@dataclass(frozen=True)
class Report:
    """Pictures and tables by name. `samples` is Markdown."""

    version: int
    pictures: dict[str, bytes]
    tables: dict[str, list[dict[str, object]]]
    samples: str


class Monitor(ExitStack):
    def __init__(self, session: Session, publish: Callable[[Report], None]) -> None:
        super().__init__()
        self._session, self._publish, self._pace = session, publish, Pace()
        self._version = session.folder.newest_step()
        self._updates: dict[int, Update] = {}
        self._bar = self.enter_context(progress("rl", session.block.batches, "batches", self._version))
        self.push(lambda kind, *_: None if kind and not issubclass(kind, Exception) else self._refresh())

    def add(self, batch: int, update: Update) -> None:
        self._updates[batch], self._version = update, batch + 1
        self._bar.advance(note=f"reward {update.reward:.2f}")
        if self._pace.is_due() and self._version < self._session.block.batches:
            self._refresh()

    def _refresh(self) -> None:
        """A report that cannot be stored now is no reason to stop training."""
        folder = self._session.folder
        self._pace.reset()
        try:
            if self._version:
                report = self._report()
                for name, picture in report.pictures.items():
                    folder.store.write(folder.key(f"{name}.png"), picture)
                self._publish(report)
        except Exception as error:
            console.print(f"Warning: RL's report could not be published: {error}", soft_wrap=True)

    def _report(self) -> Report:
        session, newest = self._session, self._version - 1
        self._updates = updates = {
            batch: update
            for batch in range(self._version)
            if (update := self._updates.get(batch) or session.batch(batch).update())
        }
        figures = figures_of(updates[newest])
        groups = Counter({"admitted": sum(each.admitted_groups for each in updates.values())})
        for update in updates.values():
            groups.update(update.refusals)
        pictures = {"curves": plot_curves(updates, session.measurements())}
        tables: dict[str, list[dict[str, object]]] = {
            "figures": [
                {"figure": TITLES[name], "value": round(figures[name], 6)} for name in TITLES if name in figures
            ],
            "admission": [{"verdict": verdict, "groups": count} for verdict, count in groups.items()],
        }
        if (timeline := session.timeline.of_batches()).spans:
            pictures["timeline"] = plot_timeline(timeline)
            busy = {stage: timeline.busy(stage) for stage in STAGES}
            tables["stages"] = [
                {"stage": stage, "busy seconds": round(each, 1), "idle seconds": round(timeline.seconds - each, 1)}
                for stage, each in busy.items()
            ]
        return Report(
            self._version, pictures, tables, samples_page(groups_behind(session.batch(newest), session.decode))
        )


def samples_page(groups: Sequence[Group]) -> str:
    """The best and the worst sample of a few groups, those first that had something to teach."""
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
