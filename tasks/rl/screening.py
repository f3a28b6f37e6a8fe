"""Which problems RL and `sample` leave out, and which limits the others get.

A verdict can vary near the sandbox's limits, so this is decided once and stored.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tokenloom.configs.evaluate import SampleBlock
from tokenloom.configs.rl import RewardBlock, RlBlock, ScreenedBlock
from tokenloom.configs.schema import Recipe
from tokenloom.errors import DataError, damage_remedy, error_context
from tokenloom.storage.batches import Allowance, LeftOut, Screening, read_screening, store_screening
from tokenloom.storage.mixtures import Unit
from tokenloom.storage.records import fingerprint
from tokenloom.storage.runs import train_folder
from tokenloom.storage.samples import sample_folder
from tokenloom.storage.stages import StageFolder
from tokenloom.tasks.data.dataset import Dataset
from tokenloom.tasks.data.decontaminate import CONTAMINATED, ProblemIndex, decontamination_index
from tokenloom.tasks.data.mixing import is_held_out
from tokenloom.tasks.data.problem_sets import problems_of
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.data.secrets import SECRET, find_secret
from tokenloom.tasks.rewards.references import measure_reference, needs_measuring, passing_stub
from tokenloom.tasks.rewards.rewards import Rewards
from tokenloom.tasks.sandbox.judge import PASSED
from tokenloom.tasks.sandbox.suite import Pairs, Suite
from tokenloom.tasks.train.lineage import trained_texts
from tokenloom.tasks.train.start import StageModel

FAILING_REFERENCE, PASSING_STUB = "its reference fails", "a stub passes its tests"
SEEN_BEFORE, UNSOLVED = "held out, but trained on before", "not solved by `sample`"


def keyed(dataset: Dataset[Problem], name: str) -> Iterator[tuple[str, Unit, int, Problem]]:
    """Yields each problem of a set, after its key in a `Screening` and its place."""
    for unit, position, problem in dataset.placed():
        place = [name, unit.file.size, position] if dataset.config.dataset.edition > 1 else []
        yield fingerprint([problem.name, problem.task, problem.reference, *place])[:16], unit, position, problem


def _folder_of(recipe: Recipe, stage: str) -> StageFolder:
    return sample_folder(recipe) if stage == "sample" else train_folder(recipe, stage)


def needs_screening(recipe: Recipe, stage: str = "rl") -> bool:
    return not read_screening(_folder_of(recipe, stage))


def freeze_screening(recipe: Recipe, stage: str = "rl") -> Screening:
    """Screens every problem, and stores the result."""
    block, (left_out, kept) = _block_of(recipe, stage), _by_text(recipe, stage)
    left_out |= _seen_before(recipe, kept) if block.holdout else {}
    kept = {key: problem for key, problem in kept.items() if key not in left_out}
    code = {key: problem for key, problem in kept.items() if problem.asks_for_code and not block.reward.function}
    allowances = {}
    with Rewards(RewardBlock(), block.sandbox, chat=False) as rewards:
        tried = rewards.each("references", partial(_by_running, block, rewards), list(code.values()))
    for key, found in zip(code, tried, strict=True):
        if isinstance(found, LeftOut):
            left_out[key] = found
        elif found != Allowance():
            allowances[key] = found
    solved = sum(bool(problem.reference) for problem in code.values())
    counts = (solved, len(code) - solved) if block.check_references else (0, 0)
    return store_screening(_folder_of(recipe, stage), Screening(left_out, *counts, allowances))


def screening_of(recipe: Recipe, stage: str = "rl") -> Screening:
    """Returns the stored screening. Before a run has made it, as in `preview` and `probe`, no program is run."""
    return read_screening(_folder_of(recipe, stage)) or Screening(_by_text(recipe, stage)[0])


def check_screening(recipe: Recipe, stage: str) -> None:
    """Raises if screening would leave nothing to train on. It stops at the first problem that is left."""
    block, index, first = _block_of(recipe, stage), decontamination_index(recipe, stage), None
    with error_context(stage), Rewards(RewardBlock(), block.sandbox, chat=False) as rewards:
        for dataset in problems_of(block).values():
            for unit, position, problem in dataset.placed():
                if is_held_out(problem, block.holdout, block.edition):
                    continue
                found = _held_text(block, index, problem)
                if not found and block.check_references and problem.asks_for_code:
                    found = tried if isinstance(tried := _by_running(block, rewards, problem), LeftOut) else None
                if not found:
                    return
                first = first or (dataset.refusal(unit, position, found.cause), found.reason)
        if first:
            key = {CONTAMINATED: "decontaminate", SECRET: "secrets"}.get(first[1], "check_references")
            raise DataError(
                f"No problem is left to train on. The first that was left out is {first[0]} "
                f"Correct the problems or add others. To keep such problems, set {stage}.{key} to false."
            )


def _block_of(recipe: Recipe, stage: str) -> RlBlock | SampleBlock:
    return getattr(recipe, stage)


def _by_text(recipe: Recipe, stage: str) -> tuple[dict[str, LeftOut], dict[str, Problem]]:
    """Returns by key those that are left out for what they hold, and the others."""
    block, index, left_out, kept = _block_of(recipe, stage), decontamination_index(recipe, stage), {}, {}
    with error_context(stage):
        solved = sample_folder(recipe).solved() if block.dataset.is_sampled else set()
        for name, dataset in problems_of(block).items():
            is_sampled = block.dataset.origin or block.dataset.sets[name].origin
            for key, _, _, problem in keyed(dataset, name):
                if found := _held_text(block, index, problem):
                    left_out[key] = found
                elif is_sampled and problem.key not in solved:
                    left_out[key] = LeftOut(UNSOLVED, "none of its samples passed.")
                else:
                    kept[key] = problem
    return left_out, kept


def _seen_before(recipe: Recipe, problems: dict[str, Problem]) -> dict[str, LeftOut]:
    """Returns the held-out problems that the starting model was trained on, as when RL was added after SFT."""
    block = _block_of(recipe, "rl")
    stages = [each for each in StageModel(recipe, "rl").ancestors if each.folder.stage != "pretrain"]
    held = {key: each for key, each in problems.items() if is_held_out(each, block.holdout, block.edition)}
    if block.edition == 1 or not (stages and held):
        return {}
    others = [each for key, each in problems.items() if key not in held]
    index = ProblemIndex({"": [replace(each, name=key) for key, each in held.items()]}, trained=others)
    with damage_remedy("RL searches it for its held-out problems. Restore it, or set rl.holdout to 0."):
        found = {
            match.problem: each.name for each in stages for text in trained_texts(each) for match in index.find(text)
        }
    return {key: LeftOut(SEEN_BEFORE, f"it is held out, and {name} trained on it.") for key, name in found.items()}


def _held_text(block: ScreenedBlock, index: ProblemIndex | None, problem: Problem) -> LeftOut | None:
    asked = [*(str(turn.content) for turn in problem.earlier), problem.task, problem.reference]
    if index and (match := index.first("\n".join(asked))):
        return LeftOut(CONTAMINATED, f"it holds {match}.")
    parts = {"prompt": problem.shown, "reference": problem.reference}
    if isinstance(tests := problem.tests, Suite):
        parts["tests"] = f"{tests.setup}\n{tests.tests}".lstrip("\n")
    elif isinstance(tests, Pairs):
        parts["tests"] = "\n".join(text for pair in tests.pairs for text in pair)
    for name, text in parts.items() if block.secrets else ():
        if secret := find_secret(text):
            return LeftOut(SECRET, f"it holds a credential in its {name} ({secret}).")
    return None


def _by_running(block: RlBlock | SampleBlock, rewards: Rewards, problem: Problem) -> LeftOut | Allowance:
    allowance = problem.allowance
    if problem.reference and (block.check_references or needs_measuring(rewards, problem)):
        allowance = measure_reference(rewards, problem)
    if block.check_references and allowance.verdict != PASSED:
        return LeftOut(FAILING_REFERENCE, f"its reference got `{allowance.verdict}`.")
    if block.check_references and block.edition > 1 and (stub := passing_stub(rewards, problem)):
        return LeftOut(PASSING_STUB, f"{stub} passes its tests.")
    return allowance
