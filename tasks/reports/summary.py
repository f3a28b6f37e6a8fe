"""A run's summary: what each stage made, where the model is, and what to do next. A command prints it at its end, and
the parent flow keeps it as one page in the UI.
"""

import shlex
from collections.abc import Iterable, Iterator, Sequence

from tokenloom.configs.schema import Recipe
from tokenloom.storage.runs import recipe_key
from tokenloom.storage.store import Store
from tokenloom.tasks.common.text import Columns, escaped, fenced, table
from tokenloom.tasks.data.quickstart import PROTOCOL
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.registry import stages_of
from tokenloom.tasks.stages.training import TrainingStage

_TOY = (
    "This model is a toy, and so are its SFT and RL problems: generated one-line functions.\n"
    "Half of the SFT answers carry a planted bug, a wrong operator, so that RL has something to mend.\n"
)


def next_steps(stages: Sequence[Stage], program: str, arguments: str) -> Iterator[str]:
    """Yields where the last of these stages' models is, and how to try it."""
    if not (trained := [stage for stage in stages if isinstance(stage, TrainingStage)]):
        return
    recipe = trained[-1].recipe
    patterns = [pattern for block in (recipe.sft, recipe.rl) if block for pattern in block.dataset.files or ()]
    if is_toy := any(pattern.startswith(f"{PROTOCOL}://") for pattern in patterns):
        yield _TOY
    prompt = trained[-1].prompt_to_try('"Write f(x) to return x plus 7."' if is_toy else None)
    yield f"Model:       {trained[-1].model_location}"
    yield f"Try it:      {program} generate {arguments} {prompt}"


def summary_lines(stages: Sequence[Stage], program: str, arguments: str) -> Iterator[str]:
    """Yields the summary as a terminal or a log shows it."""
    for stage in stages:
        yield from ("", *stage.summary())
    yield from ("", *next_steps(stages, program, arguments))


def stored_recipe(recipe: Recipe) -> str:
    """Returns the argument that names a run in any command, on any machine that has its store."""
    return shlex.quote(Store(recipe.store).location(recipe_key(recipe.name)))


def summary_page(recipe: Recipe, done: Sequence[Stage], problem: str | None = None) -> str:
    """Returns Markdown on the stages that are done, the last first. `problem` is why the run has stopped."""
    left = [stage.title for stage in stages_of(recipe) if stage not in done]
    if not left:
        parts = [f"# {escaped(recipe.name)} is finished"]
    else:
        parts = [f"# {escaped(recipe.name)} {'has failed' if problem else 'is not finished'}"]
        parts.append(f"Still to come: {', '.join(left)}.")
    if problem:
        parts += [fenced(problem), "Finished work is kept. Mend the cause, and run it again."]
    if steps := "\n".join(next_steps(done, "tokenloom", stored_recipe(recipe))):
        parts.append(fenced(steps))
    for stage in reversed(done):
        parts += _as_markdown(stage.summary())
    return "\n\n".join(parts) + "\n"


def _as_markdown(lines: Iterable[str]) -> Iterator[str]:
    heading, *rest = lines
    title, _, detail = heading.partition(": ")
    yield f"## {escaped(title)}"
    for line in filter(None, [detail, *rest]):
        if isinstance(line, Columns):
            yield table(line.rows[0], [[row[0], *map(escaped, row[1:])] for row in line.rows[1:]])
        else:
            yield escaped(line)
