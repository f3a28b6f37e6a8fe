"""Measures the sandbox: its speed, its verdicts against those of plain scripts, and its limits on busy cores."""

import ast
import gzip
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import CORES, TOKENLOOM, run_parts, scratch
from tokenloom import DatasetFactory, load_recipe
from tokenloom.storage.evaluations import evaluation_folder
from tokenloom.tasks.common.resources import cores
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.rewards.answers import program_of
from tokenloom.tasks.sandbox.grader import Limits, Sandbox
from tokenloom.tasks.sandbox.suite import Suite

TRIVIAL = "def add(a, b):\n    return a + b\n", Suite.mbpp("", ["assert add(1, 2) == 3"])
SWAPS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.FloorDiv, ast.FloorDiv: ast.Div,
    ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq,
    ast.And: ast.Or, ast.Or: ast.And,
}  # fmt: skip


def read(path: Path) -> list[Problem]:
    """`kind: prompt` keeps each problem's record, which holds its solution."""
    return list(DatasetFactory.create_dataset({"mode": "rl", "kind": "prompt", "dataset": {"files": str(path)}}))


def solved(problem: Problem) -> tuple[str, Suite]:
    assert isinstance(problem.tests, Suite), f"{problem.name} has no usable tests"
    solution = problem.record["canonical_solution" if problem.opening else "code"]
    return program_of(problem, solution, chat=False), problem.tests


def time_trivial(sandbox: Sandbox) -> float:
    start = time.perf_counter()
    assert sandbox.grade(*TRIVIAL).passed
    return 1000 * (time.perf_counter() - start)


def speed(files: list[Path], cpu_seconds: float = 3) -> None:
    """Times a trivial sample, and the reference solutions in files of HumanEval's or MBPP's layout."""
    with Sandbox(Limits(cpu_seconds)) as sandbox, ThreadPoolExecutor(CORES) as pool:
        first, *rest = (time_trivial(sandbox) for _ in range(201))
        print(f"A trivial sample: {statistics.median(rest):.1f} ms (median of 200), {first:.0f} ms for the first")
        for path in files:
            problems, start = read(path), time.perf_counter()
            graded = list(pool.map(lambda problem: sandbox.grade(*solved(problem)), problems))
            passed = sum(verdict.passed for verdict in graded)
            print(f"{path.name}: {passed} of {len(problems)} pass in {time.perf_counter() - start:.1f} s")
            for problem, verdict in zip(problems, graded, strict=True):
                if not verdict.passed:
                    print(f"  {problem.name}: {verdict.reason}")


@dataclass(frozen=True)
class Program:
    record: dict
    code: str


def references_in(path: Path) -> list[Program]:
    with gzip.open(path, "rt") as file:
        return [
            Program(each, each["prompt"] + each["canonical_solution"] if "entry_point" in each else each["code"])
            for each in map(json.loads, file)
        ]


def mutant(program: Program, draw: random.Random) -> Program | None:
    """One operator or one integer is changed. Some mutants are still right."""
    tree = ast.parse(program.code)
    places = [
        node
        for node in ast.walk(tree)
        if type(getattr(node, "op", None)) in SWAPS
        or (isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS)
        or (isinstance(node, ast.Constant) and type(node.value) is int)
    ]
    if not places:
        return None
    match node := draw.choice(places):
        case ast.Constant():
            node.value += 1
        case ast.Compare():
            node.ops[0] = SWAPS[type(node.ops[0])]()
        case _:
            node.op = SWAPS[type(node.op)]()
    return Program(program.record, ast.unparse(tree))


def stored_samples(recipe_path: str, path: Path, records: list[dict]) -> list[Program]:
    recipe, by_name = load_recipe(recipe_path), {str(record["task_id"]): record for record in records}
    folder = evaluation_folder(recipe)
    (name,) = (name for name, block in recipe.evaluate.sets.items() if Path(block.location).name == path.name)
    found = []
    for model in folder.evaluation().models:
        for sample in folder.result_folder(model.results[f"solve-{name}"]).samples():
            record = by_name[sample.task_id]
            opening = record["prompt"].strip() if "entry_point" in record else ""
            found.append(Program(record, opening + sample.completion))
    return found


def script_of(program: Program) -> str:
    record = program.record
    check = [f"check({record['entry_point']})"] if "entry_point" in record else []
    return "\n".join(
        [program.code, *record.get("test_imports", ()), *record.get("test_list", ()), record["test"], *check]
    )


def by_scripts(programs: list[Program], folder: Path) -> list[str]:
    limits = ["--cpu=120", f"--as={(4096 + 128) << 20}"]  # NumPy takes 128 MB

    def run(number: int) -> str:
        (path := folder / f"script{number}.py").write_text(script_of(programs[number]))
        done = subprocess.run(
            ["prlimit", *limits, sys.executable, path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd=folder,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
            check=False,
        )
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return last_line[:80] or f"status {done.returncode}" if done.returncode else "passed"

    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(run, range(len(programs))))


def by_tokenloom(programs: list[Program], problems: Path, folder: Path) -> list[str]:
    lines = (json.dumps({"task_id": each.record["task_id"], "completion": each.code}) + "\n" for each in programs)
    (samples := folder / "samples.jsonl").write_text("".join(lines))
    command = [*TOKENLOOM, "grade", problems, samples]
    env = os.environ | {"XDG_CACHE_HOME": str(folder)}
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=env).stdout
    return [json.loads(line)["reason"] for line in printed.splitlines()]


def compare(label: str, programs: list[Program], problems: Path) -> None:
    with scratch() as folder:
        start = time.perf_counter()
        ours = by_tokenloom(programs, problems, folder)
        middle = time.perf_counter()
        theirs = by_scripts(programs, folder)
        end = time.perf_counter()
    counts = Counter((one == "passed", other == "passed") for one, other in zip(ours, theirs, strict=True))
    print(
        f"{problems.name}, {len(programs)} {label}: {counts[True, True]} pass both, {counts[False, False]} fail both, "
        f"{counts[True, False] + counts[False, True]} differ. "
        f"Tokenloom {middle - start:.1f} s, scripts {end - middle:.1f} s.",
        flush=True,
    )
    for program, one, other in zip(programs, ours, theirs, strict=True):
        if (one == "passed") != (other == "passed") or (label == "references" and one != "passed"):
            print(f"  {program.record['task_id']}: ours {one}; as a script {other}", flush=True)


def verdicts(files: list[Path], mutants: int = 0, samples: str | None = None) -> None:
    """Compares `tokenloom grade` with running each program and its tests as one script, with your own rights.

    FILES are EvalPlus's sets, as gzipped JSON Lines. The programs are their reference solutions, `--mutants` copies of
    each with one small change, and what `tokenloom evaluate` stored for the recipe `--samples`.
    """
    for path in files:
        references, draw = references_in(path), random.Random(0)
        compare("references", references, path)
        if changed := [found for each in references for _ in range(mutants) if (found := mutant(each, draw))]:
            compare("mutants", changed, path)
        if samples:
            compare("samples", stored_samples(samples, path, [each.record for each in references]), path)


def load(files: list[Path], busy: int = 2) -> None:
    """Grades the reference solutions of EvalPlus's sets beside busy processes, with limits that are measured anew."""
    for path in files:
        references = references_in(path)
        with scratch() as folder, ExitStack() as held:
            for _ in range(busy):
                held.callback(held.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
            reasons = by_tokenloom(references, path, folder)
        print(f"{path.name}: {reasons.count('passed')} of {len(references)} pass")
        for program, reason in zip(references, reasons, strict=True):
            if reason != "passed":
                print(f"  {program.record['task_id']}: {reason}", flush=True)


if __name__ == "__main__":
    run_parts(speed, verdicts, load)
