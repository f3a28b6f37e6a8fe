"""The models and data that a recipe's evaluation reads, and whether the stored scores are still of those.

A mixture's held-out documents are read as plain text again, so that a model with any tokenizer can be measured on them.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tokenloom.configs.blocks import EDITION, MODEL_NAME, ProblemSetBlock
from tokenloom.configs.evaluate import LOADED, EvaluateBlock
from tokenloom.configs.rl import SandboxBlock
from tokenloom.configs.schema import Recipe
from tokenloom.errors import RecipeError
from tokenloom.storage.arrays import Ragged
from tokenloom.storage.evaluations import GRADER, evaluation_folder
from tokenloom.storage.mixtures import MixtureFolder, mixture_folder
from tokenloom.storage.records import fingerprint
from tokenloom.storage.runs import TrainFolder
from tokenloom.storage.stages import Input
from tokenloom.storage.store import Store
from tokenloom.tasks.common.rng import permutation
from tokenloom.tasks.data.problem_sets import reader_of
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.data.tokenizer import Vocabulary, texts_of
from tokenloom.tasks.model.sources import Pretrained
from tokenloom.tasks.sandbox.suite import Pairs, Suite

Source = TrainFolder | Pretrained
_LEAST_CHARS = 4000
_SET_KEYS = (
    *("hub", "config", "path", "revision", "split", "backend", "columns", "skip_bad_records", "task_ids"),
    *("where", "max_records", "cpu_seconds", "memory_mb", "float_tolerance"),
)


def block_of(recipe: Recipe) -> EvaluateBlock:
    assert recipe.evaluate
    return recipe.evaluate


def sandbox_of(recipe: Recipe) -> SandboxBlock:
    """Returns the evaluation's own block, or else the keys that the recipe names in RL's."""
    if own := block_of(recipe).sandbox:
        return own.filled(edition=EDITION)
    return SandboxBlock(**recipe.rl.sandbox.model_dump(exclude_unset=True)) if recipe.rl else SandboxBlock()


def grading_of(recipe: Recipe) -> dict[str, object]:
    """Returns all that shapes a verdict, besides the problem and the sample."""
    return {"grader": GRADER, **sandbox_of(recipe).model_dump(include={"cpu_seconds", "memory_mb", "packages"})}


def source_of(recipe: Recipe, model: str) -> Source:
    if model == LOADED:
        return Pretrained(str(recipe.model.load), recipe.model.revision)
    if not re.fullmatch(MODEL_NAME, model):
        return Pretrained(model)
    run, _, stage = model.rpartition("/")
    return TrainFolder.at(Store(recipe.store), run or recipe.name, stage)


def digest_of(source: Source) -> str:
    if isinstance(source, Pretrained):
        return source.digest()
    return model.digest if (model := source.model()) else ""


def inputs_of(recipe: Recipe) -> dict[str, Input]:
    return {key: Input(location, digest()) for key, location, digest in _inputs(recipe, GRADER)}


def is_current(recipe: Recipe) -> bool:
    """Whether the stored scores are of these inputs. Files that this machine lacks go by their names."""
    stored = evaluation_folder(recipe).current()
    inputs = list(_inputs(recipe, stored.grader)) if stored else []
    if not stored or list(stored.ks) != block_of(recipe).ks or list(stored.inputs) != [key for key, _, _ in inputs]:
        return False
    for key, location, digest in inputs:
        try:
            is_same = digest() == stored.inputs[key].digest
        except RecipeError:
            is_same = location == stored.inputs[key].location
        if not is_same:
            return False
    return True


def _inputs(recipe: Recipe, grader: int) -> Iterator[tuple[str, str, Callable[[], str]]]:
    """Yields each input's key, location and digest. What is on the Hub goes by its name, and needs no network."""
    for model in recipe.scored_models:
        source = source_of(recipe, model)
        if isinstance(source, TrainFolder):
            yield f"models.{model}", source.folder, partial(digest_of, source)
        else:
            is_local = os.path.isabs(source.location)
            yield f"models.{model}", source.location, source.digest if is_local else partial(fingerprint, source)
    for name, block in block_of(recipe).sets.items():
        yield f"sets.{name}", block.hub or ", ".join(block.files or ()), partial(set_digest, recipe, block, grader)
    if recipe.measures_held_out:
        yield "mixture", mixture_folder(recipe).folder, partial(_mixture_digest, recipe)


def set_digest(recipe: Recipe, block: ProblemSetBlock, grader: int) -> str:
    """Returns the digest that an evaluation by that grader stores of a set."""
    settings = {key: getattr(block, key) for key in _SET_KEYS}
    content = None if block.hub else reader_of(block).digest()
    if grader == 1:
        return fingerprint([{key: value for key, value in settings.items() if value}, content])
    return fingerprint({"settings": settings, "content": content, "grading": grading_of(recipe)})


def edition_1_digest(problems: Sequence[Problem], packages: Sequence[str]) -> str:
    """Returns the digest under which the releases stored a set's results, so that those are found."""
    return fingerprint([*map(_edition_1_identity, problems), *packages])


def _edition_1_identity(problem: Problem) -> str:
    tests: object = problem.tests
    optional: dict[str, object] = {"earlier": problem.earlier, **dict(problem.limits)}
    if isinstance(tests, Suite):
        tests = (tests.setup, tests.tests, tests.names, tests.allows_method)
    elif isinstance(tests, Pairs):
        optional["tolerance"] = tests.tolerance
        tests = (tests.pairs,)
    given = {key: value for key, value in optional.items() if value}
    return repr((problem.name, problem.statement, problem.opening, tests, given, problem.solution, problem.brief))


def _mixture_digest(recipe: Recipe) -> str:
    return manifest.digest if (manifest := mixture_folder(recipe).manifest()) else ""


def held_out_texts(folder: MixtureFolder, wanted: int) -> dict[str, list[str]]:
    """Returns a fixed draw of about `wanted` bytes from each source that has any."""
    manifest, texts = folder.finished_manifest(), {}
    vocabulary = Vocabulary(folder.store.read_checked(folder.tokenizer_key, manifest.tokenizer))
    for name in manifest.sources:
        documents = folder.held_out(manifest, name)
        drawn = list(_draw(documents, vocabulary, wanted)) if len(documents) else []
        if drawn:
            texts[name] = drawn
    return texts


def _draw(documents: Ragged, vocabulary: Vocabulary, wanted: int) -> Iterator[str]:
    """Yields files and texts. Each document gives no more than its part, so that no repository fills the draw."""
    part = max(_LEAST_CHARS, wanted // len(documents))
    for index in permutation(len(documents), "documents").tolist():
        files, left = texts_of(documents[index], vocabulary), min(part, wanted)
        for number in permutation(len(files), "files", index).tolist():
            if text := files[number][:left]:
                left, wanted = left - len(text), wanted - len(text.encode())
                yield text
        if wanted <= 0:
            return
