"""One real run of the quickstart, on an embedded Prefect server, and all that it promises."""

import gzip
import json
import os
import re
import socket
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import httpx
import pytest
import torch
from llama_server import assert_runs_alike
from manual import commands, examples
from support import cli, command, exact_digest, overlap, read_rows, snapshot, wait_for, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.services.orchestration import Api
from tokenloom import load_recipe
from tokenloom.storage.batches import BatchFolder
from tokenloom.storage.evaluations import evaluation_folder
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.model.weights import read_decoder
from tokenloom.tasks.train.tokenizer_files import read_prompter

pytestmark = [pytest.mark.server, pytest.mark.quickstart]

REQUEST = "Write f(x) to return x plus 7."


@pytest.fixture(scope="module")
def home(tmp_path_factory, needs_isolation):
    home = tmp_path_factory.mktemp("quickstart")
    (home / "tasks.py").write_text("raise SystemExit('the working directory is not for importing')")
    (home / "summary").write_text(cli("run", "quickstart", cwd=home, env={"PREFECT_HOME": str(home / "prefect")}))
    return home


@pytest.fixture(scope="module")
def recipe(home):
    return load_recipe("quickstart", [f"store={home}/tokenloom-store"])


@pytest.fixture(scope="module")
def history(home):
    """The API behind `tokenloom ui`, started after the run has exited."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"PREFECT_HOME": str(home / "prefect")}

    def serves_the_ui():
        try:
            return "Prefect" in httpx.get(url, timeout=60).text
        except httpx.TransportError:
            return False

    with subprocess.Popen(command("ui", "--port", url.rpartition(":")[2]), env=environment) as server:
        try:
            wait_for(serves_the_ui)
            yield Api(f"{url}/api")
        finally:
            server.kill()


def test_the_summary_gives_the_figures_and_owns_up_to_the_toys(home):
    summary = (home / "summary").read_text()
    assert re.search(r"pretrain +352/352 steps +[\d.]+/s", summary)
    for words in (
        "held-out loss",
        "held-out pass rate",
        "toy pass@4",
        "toy",
        "planted bug",
        "runs/quickstart/rl/model",
        "tokenloom ui",
    ):
        assert words in summary


def test_the_mixture_is_exact_and_the_summary_counts_what_its_shards_hold(home, recipe):
    exact_digest(recipe)
    rows = read_rows(mixture_folder(recipe).location)
    for source, quota in (("stdlib", 270_000), ("prose", 90_000)):
        tokens = sum(len(row["input_ids"]) - 1 for row in rows if row["source"] == source)
        assert tokens == quota and re.search(rf"{source} +{tokens:,} ", (home / "summary").read_text())


def test_each_stage_learns(recipe):
    pretrain, sft, rl = (train_folder(recipe, stage).model().standing.held_out for stage in ("pretrain", "sft", "rl"))
    for source in ("stdlib", "prose"):
        assert pretrain[-1].values[source] < pretrain[0].values[source] - 2
    assert sft[-1].values["answers"] < 0.3
    assert 0.2 < rl[0].values["pass rate"] < 0.65
    assert rl[-1].values["pass rate"] > rl[0].values["pass rate"] + 0.15


def test_the_evaluation_shows_each_stage_passing_more_and_every_card_has_its_scores(recipe):
    models = evaluation_folder(recipe).evaluation().models
    pretrain, sft, rl = ({score.name: score for score in model.scores}["toy pass@1"] for model in models)
    assert pretrain.value == 0 < sft.value < rl.value - 0.15
    assert not [each for model in models for each in model.caveats if re.search("trained on|decontaminated", each)]
    for stage, score in zip(recipe.model_stages, (pretrain, sft, rl), strict=True):
        assert f"| {score} |" in Path(train_folder(recipe, stage).location, "model/README.md").read_text()


@pytest.mark.parametrize("stage", ["pretrain", "sft", "rl"])
def test_transformers_loads_each_model_and_agrees_on_ids_and_logits(recipe, stage):
    folder = train_folder(recipe, stage)
    tokenizer = AutoTokenizer.from_pretrained(f"{folder.location}/model")
    theirs, ours = AutoModelForCausalLM.from_pretrained(f"{folder.location}/model"), read_decoder(folder)
    if stage == "pretrain":
        ids = tokenizer(REQUEST)["input_ids"]
    else:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": REQUEST}], add_generation_prompt=True)[
            "input_ids"
        ]
    assert ids == read_prompter(folder).encode(REQUEST).tolist()
    with torch.no_grad():
        logits = ours.logits(ours(torch.tensor([ids]), torch.arange(len(ids))[None]))
        torch.testing.assert_close(logits, theirs(torch.tensor([ids])).logits, atol=1e-4, rtol=1e-4)


def test_generate_answers_as_transformers_does(home, recipe):
    location = f"{train_folder(recipe, 'rl').location}/model"
    tokenizer, model = AutoTokenizer.from_pretrained(location), AutoModelForCausalLM.from_pretrained(location)
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": REQUEST}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = tokenizer.decode(model.generate(**asked, max_new_tokens=40)[0, asked["input_ids"].size(1) :])
    assert answer.startswith("def f(x):") and answer.endswith("<|im_end|>")
    assert cli("generate", "quickstart", REQUEST, cwd=home) == answer.replace("<|im_end|>", "\n")


def test_a_second_run_writes_nothing_and_imports_neither_torch_nor_prefect(home):
    before = snapshot(home / "tokenloom-store")
    python, *words = command("run", "quickstart")
    done = subprocess.run([python, "-X", "importtime", *words], cwd=home, capture_output=True, text=True, check=True)
    output = done.stdout + done.stderr
    imported = set(re.findall(r"^import time:.*\| +(\w+)", output, re.MULTILINE))
    assert "Nothing to do" in output and "Starting" not in output and "pydantic" in imported
    assert not imported & {"torch", "prefect"}
    assert snapshot(home / "tokenloom-store") == before


def test_the_manuals_commands_run(home, api):
    """All but those that serve until Ctrl-C, or need another machine, a cloud, a vision model or several runs."""
    write_jsonl(home / "HumanEval.jsonl", [{"task_id": 1, "text": "y", "test_list": ["assert y == 1"]}])
    (home / "HumanEval.jsonl.gz").write_bytes(gzip.compress((home / "HumanEval.jsonl").read_bytes()))
    write_jsonl(home / "samples.jsonl", [{"task_id": 1, "completion": "y = 1"}])
    elsewhere = re.compile(r"^(ui|serve|deploy|start)\b|s3://|tcp://|rendezvous|--image")
    # compare/test_sweep.py has the first two, and this file the others.
    tested = re.compile(r"^sweep (?!.*--dry-run)|^compare |^generate |^export .*--gguf")
    quick = commands(but=["benchmarks.md"])  # whose experiments take hours
    lines = [words for words in quick if not any(each.search(" ".join(words)) for each in (elsewhere, tested))]
    assert len(lines) > 10
    for words in lines:
        assert cli(*words, cwd=home)


def test_llama_cpp_cuts_continues_and_infills_text_as_the_exported_model_does(home, recipe):
    assert "Wrote the rl model" in cli("export", "quickstart", "--gguf", "q.gguf", cwd=home)
    assert_runs_alike(home / "q.gguf", f"{train_folder(recipe, 'rl').location}/model", REQUEST)


def test_the_manuals_training_loop_lowers_its_loss(home):
    ((_, loop),) = examples("python", "exporting.md")
    printed = subprocess.check_output([sys.executable, "-c", loop], cwd=home, text=True)
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert len(loop.splitlines()) <= 20 and losses[-1] < losses[0] - 0.5


def test_status_and_verify_find_all_done_and_sound(home):
    status = json.loads(cli("status", "quickstart", "--json", cwd=home))
    assert ([stage["state"] for stage in status["stages"].values()], status["next"]) == (["done"] * 5, None)
    assert "objects are sound" in cli("verify", "quickstart", cwd=home)


def test_each_batch_was_sampled_from_its_fixed_version_and_only_needed_versions_remain(recipe):
    folder = train_folder(recipe, "rl")
    for batch in range(16):
        trajectories = BatchFolder.training(folder, batch).trajectories()
        assert {version for each in trajectories for version in each.versions} == {max(0, batch - 2)}
        assert len(trajectories) == 64
    assert folder.checkpoint_steps() == [16]


def test_prefect_holds_every_task_run_after_the_command_has_exited(history, recipe):
    (parent,) = history.flow_runs("quickstart")
    subflows = {stage: history.flow_runs(f"quickstart-{stage}")[0] for stage in recipe.stages}
    assert {run["parent_task_run_id"] for run in subflows.values()} == {
        run["id"] for run in history.task_runs("quickstart").values()
    }
    assert {run["state_name"] for run in (parent, *subflows.values())} == {"Completed"}

    runs = {stage: history.task_runs(f"quickstart-{stage}") for stage in recipe.stages}
    assert {run["state_name"] for of_stage in runs.values() for run in of_stage.values()} == {"Completed"}
    streams = mixture_folder(recipe).plan().streams
    units = {f"tokenize-{name}-{number:05d}" for name in streams for number in range(len(streams[name].parts))}
    assert set(runs["mixture"]) >= {"tokenizer", *units, "shard-00000", "shard-00001", "shard-00002", "manifest"}
    assert len(runs["mixture"]) == 7 + len(os.listdir(f"{recipe.store}/pieces"))
    assert (set(runs["pretrain"]), set(runs["sft"])) == ({"train"}, {"pack", "train"})
    batches = {f"{task}-{batch}" for task in ("rollout", "score", "train") for batch in range(16)}
    assert set(runs["rl"]) == batches | {"screen", "held-out-0", "held-out-16", "export"}


def test_rl_tasks_wait_for_exactly_what_the_design_says(history):
    runs = history.task_runs("quickstart-rl")
    names = {run["id"]: name for name, run in runs.items()}
    for k in range(16):
        for name, waits in {
            f"rollout-{k}": {f"rollout-{k - 1}", f"train-{k - 3}"},
            f"score-{k}": {f"rollout-{k}", f"score-{k - 1}"},
            f"train-{k}": {f"score-{k}", f"train-{k - 1}"},
        }.items():
            edges = {names[edge["id"]] for edge in runs[name]["task_inputs"].get("wait_for", [])}
            assert edges == waits & set(runs)
            start = datetime.fromisoformat(runs[name]["start_time"])
            assert all(datetime.fromisoformat(runs[edge]["end_time"]) <= start for edge in edges)


def test_rollouts_overlap_training(history):
    runs = history.task_runs("quickstart-rl")
    assert any(overlap(runs[f"rollout-{k + ahead}"], runs[f"train-{k}"]) for k in range(14) for ahead in (1, 2))
