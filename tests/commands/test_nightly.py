"""A user's own checkouts, from `init` on, as they change from night to night."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from checkouts import AWS_KEY, code, commit, needs_git, write_files
from support import build_mixture, cli, exact_digest, kill_when, project, snapshot, write_jsonl
from undo import Reader, undo_repository

import tokenloom
from tokenloom import RecipeError, load_recipe
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.mixture.sources import relocated
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.mixture import MixtureStage
from tokenloom.tasks.stages.resolve import resolve

SOLUTION = code("a benchmark's solution")
OWN = """
extends: first.yaml
name: night-{date}
mixture:
  total_tokens: all
  seq_len: 512
  holdout: 0
  workers: 1
  tokenizer: {train: {vocab_size: 400}}
  decontaminate: {short_texts: true, sets: {quiz: {files: quiz.jsonl}}}
  sources:
    code: {dataset: {folders: repos/*}, filters: {near_duplicates: 0.8}}
    web: {dataset: {folders: notes}, epochs: 9}
model: {layers: 1, width: 16, heads: 2}
pretrain: {from: "night-{latest}/pretrain", threads: 1, device: cpu}
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("init", "first")
    Path("own.yaml").write_text(OWN)
    write_jsonl("quiz.jsonl", [{"canonical_solution": SOLUTION}])
    for number in range(6):
        commit(tmp_path / f"repos/r{number}", {f"{name}.py": code(f"{number} {name}") for name in "abc"})
    planted = {".gitignore": "local.py\n", "local.py": code("ignored"), "key.py": f"KEY = '{AWS_KEY}'\n{code('key')}"}
    commit(tmp_path / "repos/r0", planted | {"solved.py": SOLUTION, "logo.png": b"\x89PNG\0\0"})
    shutil.copytree(tmp_path / "repos/r1", tmp_path / "repos/fork")
    commit(tmp_path / "repos/fork", {"a.py": f"# Forked\n{code('1 a')}"})
    write_files(tmp_path / "notes", {f"{number}.md": f"# Note\n\n{code(f'note {number}')}" for number in range(9)})
    return tmp_path


def trained_files(name):
    reader = Reader(mixture_folder(load_recipe("own.yaml", [f"name={name}"])))
    contents = [text for each in reader.trained("code") for text in undo_repository(each)[1].values()]
    assert all(text.startswith("# Note") for text in reader.trained("web"))
    return sorted(text.removeprefix("# Forked\n") for text in contents)


@needs_git
@pytest.mark.usefixtures("api")
def test_each_night_takes_in_what_changed_and_goes_on_from_the_last_finished_model(home):
    output = cli("run", "own.yaml", "--set", "name=night-2030-01-01")
    files = ["local.py\n", *(code(f"{number} {name}") for number in range(6) for name in "abc")]
    assert trained_files("night-2030-01-01") == sorted(files)
    for skipped in ("near-duplicate 3", "secret 1", "overlap with quiz 1", "binary file 1"):
        assert skipped in output
    assert "Warning" not in output

    (home / "repos/r2/a.py").unlink()
    commit(home / "repos/r2", {"new.py": code("new")})
    before = snapshot(home / "tokenloom-store")
    for command in ("run", "status"):
        output = cli(command, "own.yaml", "--set", "name=night-2030-01-01")
        assert "code: modified r2\n" in output and "own.yaml --set name=night-2030-01-01 --restart mixture" in output
    assert snapshot(home / "tokenloom-store") == before

    pieces = set(home.glob("tokenloom-store/pieces/*"))
    third = load_recipe("own.yaml", ["name=night-2030-01-03"])
    train_folder(load_recipe("own.yaml", ["name=night-2030-01-02"]), "pretrain").record_failure("It never finished.")
    tokenloom.run(third)
    assert trained_files("night-2030-01-03") == [code("new")]
    assert len(set(home.glob("tokenloom-store/pieces/*")) - pieces) == 1
    assert (
        train_folder(third, "pretrain").binding().inputs["pretrain.from"].location == "runs/night-2030-01-01/pretrain"
    )

    # A night that finishes late changes nothing for those that have started, and only later nights follow it.
    shutil.copytree(
        "tokenloom-store/runs/night-2030-01-01", "tokenloom-store/runs/night-2030-01-02", dirs_exist_ok=True
    )
    starts = [resolve(load_recipe("own.yaml", [f"name=night-2030-01-0{day}"])).pretrain.start for day in "0134"]
    assert starts == [None, None, "night-2030-01-01/pretrain", "night-2030-01-03/pretrain"]


@needs_git
@pytest.mark.usefixtures("api")
def test_with_every_filter_on_neither_workers_nor_a_kill_change_a_row(home):
    for number in range(30):
        write_files(home / f"repos/more{number}", {"a.py": code(number % 25, 30), "b.go": code(-number), "c.py": "x"})
        write_files(home / f"repos/copy{number}", {"d.py": f"# Copy {number}\n{code(f'copied {number % 6}')}"})
    filters = {
        "language_rates": {"Python": 1, "other": 0.5},
        "quality": True,
        "drop_vendored": True,
        "drop_generated": True,
        "drop_duplicates": True,
        "select": {"like": {"folders": "repos/r*"}, "keep": 0.8},
    }
    code_source = json.dumps({"filters": filters, "split_by_language": True})
    settings = ["name=n", "pretrain=null", "mixture.holdout=0.2", f"mixture.sources.code={code_source}"]
    calm, killed = (load_recipe("own.yaml", [*settings, f"store={store}"]) for store in ("calm", "killed"))
    skipped = build_mixture(calm).manifest().sources["code"].skipped
    assert {"language rate", "quality: too little", "secret", "not selected", "near-duplicate"} <= set(skipped)
    arguments = ["materialize", "own.yaml", "--workers=2", *(f"--set={each}" for each in [*settings, "store=killed"])]
    kill_when(lambda: len(list(home.glob("killed/pieces/*/piece.json"))) > 3, *arguments)
    assert not mixture_folder(killed).manifest()
    cli(*arguments)
    assert exact_digest(killed) == exact_digest(calm)
    assert mixture_folder(killed).manifest() == mixture_folder(calm).manifest()


def test_relisting_leaves_a_finished_mixtures_records_as_they_are(tmp_path, capsys):
    recipe = project(tmp_path, f"mixture.sources.web.dataset.files={tmp_path}/*.jsonl")
    folder, stage = build_mixture(recipe), MixtureStage(recipe)
    records = folder.file_lists(), folder.binding()
    assert stage.notices() == []
    write_jsonl(tmp_path / "more.jsonl", [{"text": "New."}])
    write_jsonl(tmp_path / "web.jsonl", [{"text": "Changed."}])
    stage.relist(["web"])
    assert (folder.file_lists(), folder.binding()) == records
    assert "not taken in. For that, run `tokenloom run RECIPE --restart mixture`" in capsys.readouterr().err
    assert ["web: modified web.jsonl; added more.jsonl" in str(notice) for notice in stage.notices()] == [True]

    (listed,) = records[0].sources["web"]
    moved = replace(listed, url="elsewhere")
    assert relocated([listed], [moved]) == (moved,) and relocated([listed], [replace(moved, version="2")]) == (listed,)


def test_a_store_among_the_folders_and_a_first_night_without_a_model_are_refused(tmp_path):
    recipe = project(tmp_path, f"mixture.sources.web.dataset.folders={tmp_path}")
    with pytest.raises(RecipeError, match="holds the store, which would be read as data"):
        preflight(recipe, ["mixture"])
    sft = "sft={from: 'night-{latest}/sft', dataset: {files: a.jsonl}}"
    assert resolve(project(tmp_path, sft)).start_of("sft") == ("tiny", "pretrain")
    with pytest.raises(RecipeError, match="no such run has finished"):
        resolve(project(tmp_path, sft, "pretrain=null"))
