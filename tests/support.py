"""Small data, small recipes, and ways to drive the product that several tests share."""

import json
import os
import random
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.recount import exact_digest, read_rows, scheduled, stream_of  # noqa: F401
from benchmarks.services.processes import wait_for
from tokenloom import load_recipe
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.tasks.mixture.filters import examples_reader
from tokenloom.tasks.mixture.fitting import adopt_fitted, freeze_classifier, freeze_tokenizer
from tokenloom.tasks.mixture.manifest import survey_source, write_manifest
from tokenloom.tasks.mixture.shards import build_shard
from tokenloom.tasks.mixture.sources import freeze_files, sources_of
from tokenloom.tasks.mixture.streams import FirstPass, lost_pieces
from tokenloom.tasks.mixture.tokenize import tokenize_unit
from tokenloom.tasks.stages.registry import stage_of

LOOKALIKES = "<|endoftext|><|file_sep|> <|fim_prefix|>x<|fim_suffix|><|fim_middle|><|repo_name|><|im_start|><|im_end|>"
WORDS = ["the", "loom", "weaves", "a", "token", "of", "größe", "中文", "🙂", "it's", "12345", "\n", "\r\n", "\t", "  "]

# conftest.py sets these two. Scripts that use this module keep the defaults.
fork_server = None
may_start_server = True

RECIPE = """
name: tiny
store: store
mixture:
  total_tokens: 8001
  seq_len: 48
  shard_rows: 50
  holdout: 0.1
  unit_bytes: 4000
  workers: 1
  tokenizer: {train: {vocab_size: 400}}
  sources:
    code: {share: 0.75, kind: repository, fim_rate: 0.5, fim_span_chars: 60, fim_line_rate: 0,
      dataset: {files: code.parquet}}
    web: {share: 0.25, dataset: {files: web.jsonl}}
model: {layers: 1, width: 32, heads: 2}
pretrain: {batch_rows: 8, checkpoint_every: 5, learning_rate: 3e-3, threads: 1, device: cpu}
"""


def texts(count=150):
    draw = random.Random(0)
    pages = [f"Page {number}. " + " ".join(draw.choices(WORDS, k=draw.randint(5, 60))) for number in range(count)]
    return [f"{page} {LOOKALIKES}" if number % 10 == 0 else page for number, page in enumerate(pages)]


def repositories(count=60):
    draw = random.Random(1)

    def source():
        return "".join(f"def f{draw.randint(0, 99)}(x):\n    return x + {line}\n" for line in range(draw.randint(0, 9)))

    found = {
        f"org/repo-{n}": {f"src/m{index}.py": source() for index in range(draw.randint(1, 4))} for n in range(count)
    }
    for name in list(found)[::7]:
        found[f"{name}<|endoftext|>"] = {
            "<|file_sep|>.py": f"s = '{LOOKALIKES}'\n" * 2,
            "long.txt": "é" * 150,
            "empty": "",
        }
    return found


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def write_repositories(path, found):
    rows = [
        {"repo_path": name, "files": [{"file_path": p, "language": "Python", "content": c} for p, c in files.items()]}
        for name, files in found.items()
    ]
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=4, compression="none")


def write_project(folder, more=""):
    """A recipe with its two sources. Returns the recipe's path."""
    write_repositories(folder / "code.parquet", repositories())
    write_jsonl(folder / "web.jsonl", [{"id": f"page-{number}", "text": text} for number, text in enumerate(texts())])
    (folder / "recipe.yaml").write_text(RECIPE + more)
    return folder / "recipe.yaml"


def project(folder, *overrides):
    return load_recipe(
        folder / "recipe.yaml" if (folder / "recipe.yaml").exists() else write_project(folder), overrides
    )


def build_mixture(recipe, wave=1):
    """The mixture's two passes in this process, without Prefect."""
    folder = mixture_folder(recipe)
    with stage_of(recipe, "mixture").attempt():
        adopt_fitted(folder, recipe.mixture)
        freeze_files(folder, sources := sources_of(recipe.mixture))
        if not folder.store.exists(folder.tokenizer_key):
            freeze_tokenizer(folder, recipe.mixture.tokenizer, sources)
        for source in sources:
            if (select := source.block.filters.select) and not folder.store.exists(folder.classifier_key(source.name)):
                freeze_classifier(folder, source, examples_reader(select))
        if not (plan := folder.plan()):
            first_pass = FirstPass(folder, recipe.mixture)
            while jobs := first_pass.next_wave(wave, {}):
                for job in reversed(jobs):
                    tokenize_unit(job)
            plan = first_pass.freeze_plan()
        for job in lost_pieces(folder, recipe.mixture, plan, plan.shards):
            tokenize_unit(job)
        for number in plan.shards:
            build_shard(folder, plan, number)
        sources = recipe.mixture.sources.items()
        surveys = {name: survey_source(folder, plan, name, each, recipe.mixture.holdout) for name, each in sources}
        write_manifest(folder, plan, surveys)
    return folder


def snapshot(folder):
    """Every file below the folder with its time of writing, to show that nothing was touched."""
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in Path(folder).rglob("*") if path.is_file()}


def command(*arguments, python=sys.executable):
    return [python, "-P", "-m", "tokenloom", *map(str, arguments)]


def forked_command(*arguments):
    """The same command, for a test that is not about its process. It starts at once: see forks.py."""
    return command(*arguments, python=fork_server.python() if fork_server else sys.executable)


def require_server_mark():
    assert may_start_server, "A test that starts a server needs `@pytest.mark.server`, or `make check` would run it."


def cli(*arguments, status=0, cwd=None, env=None):
    """Run the command, and return all that it printed. With `env`, even an empty one, it gets a new interpreter."""
    done = subprocess.run(
        forked_command(*arguments) if env is None else command(*arguments),
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    output = done.stdout + done.stderr
    assert done.returncode == status, output
    assert "Traceback" not in output, output
    if status == 0 and "Starting an embedded Prefect server" in output:
        require_server_mark()
    return output


def kill_when(condition, *arguments, signal=9):
    """Start a command, signal it once the condition holds, and require that all of its processes end."""
    process = psutil.Popen(command(*arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: condition() or process.poll() is not None)
        assert process.poll() is None, "the command ended before it could be stopped"
        children = process.children(recursive=True)
        process.send_signal(signal)
        assert process.wait(120), "the command went on to its end"
    finally:
        if process.poll() is None:
            process.kill()
    assert children
    wait_for(lambda: not any(map(is_alive, children)), seconds=60)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def overlap(*task_runs):
    starts, ends = ([datetime.fromisoformat(run[key]) for run in task_runs] for key in ("start_time", "end_time"))
    return max(starts) < min(ends)
