"""With `skip_bad_records`, a malformed file costs a repository only that file, however the repository is read."""

import json
from dataclasses import replace

import pyarrow as pa
import pytest
from support import build_mixture, exact_digest, project, write_jsonl
from undo import Reader, undo_repository

from benchmarks.services.hub import HubServer, parquet_bytes
from tokenloom.errors import DataError
from tokenloom.storage import pieces
from tokenloom.tasks.data import parquet
from tokenloom.tasks.mixture.clean import clean, plan_cleaning
from tokenloom.tasks.mixture.sources import Source
from tokenloom.tasks.mixture.streams import lost_pieces
from tokenloom.tasks.mixture.tokenize import tokenize_unit

KEEP = "def keep(file):\n    return 1 / ('unjudgeable' not in file['content'])\n"
OWN = "class Own:\n    def __init__(self, config): ...\n    def __iter__(self): yield {}\n"


def record(bad="b", **fault):
    files = [{"file_path": path, "content": f"x = '{path}'\n"} for path in "abcd"]
    return {"repo_path": "r", "files": [file | fault if file["file_path"] in bad else file for file in files]}


def as_parquet(found):
    return parquet_bytes(pa.Table.from_pylist([found]), compression="none", write_statistics=False)


def recipe_of(home, dataset, *more):
    (home / "mine.py").write_text(KEEP)
    dataset = {"skip_bad_records": True} | dataset
    source = {"share": 1, "kind": "repository", "epochs": 100, "dataset": dataset}
    source["filters"] = {"function": f"{home}/mine.py:keep"}
    settings = ["mixture.sources.web=null", "mixture.sources.code=null", f"mixture.sources.data={json.dumps(source)}"]
    return project(home, *settings, "mixture.total_tokens=200", "mixture.holdout=0", *more)


def read(home, **dataset):
    """The paths that are kept, and the counts of what was skipped."""
    source = Source.of(recipe_of(home, dataset).mixture, "data")
    source.check_first_record()
    filters, units = source.filters(), source.units(source.dataset().files())
    documents = (document for unit in units for document in source.documents(unit, filters))
    return "".join(file.path for document in documents for file in document.files), filters.skipped


@pytest.mark.parametrize("bad", ["a", "b", "bd"])
@pytest.mark.parametrize("way", ["lines", "array", "arrow", "paged", "lazy", "lazy bytes", "hub", "class"])
def test_only_the_malformed_files_are_left_out_and_each_is_counted(tmp_path, monkeypatch, way, bad):
    if way in ("paged", "lazy", "lazy bytes"):
        monkeypatch.setattr(parquet, "PAGED_BYTES", 0)
        monkeypatch.setattr(parquet, "LAZY_BYTES", 2**24 if way == "paged" else 0)
    data = as_parquet(record(bad, content="unjudgeable" + " " * 200))
    if way == "hub":
        with HubServer() as hub:
            hub.publish("org/set", {"a.parquet": data})
            found = read(tmp_path, hub="org/set")
    elif way == "class":
        (tmp_path / "own.py").write_text(OWN.format(record(bad, content=7)))
        found = read(tmp_path, **{"class": f"{tmp_path}/own.py:Own"})
    elif way in ("lines", "array"):
        mistyped = record(bad, content=7)
        (path := tmp_path / "a.json").write_text(json.dumps([mistyped] if way == "array" else mistyped))
        found = read(tmp_path, files=str(path))
    else:
        data = data.replace(b"unjudgeable", b"not UTF-8 \xff") if way == "lazy bytes" else data
        (path := tmp_path / "a.parquet").write_bytes(data)
        found = read(tmp_path, files=str(path))
    assert found == ("".join(path for path in "abcd" if path not in bad), {"malformed file": len(bad)})


def test_a_repository_of_another_layout_is_one_malformed_record(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [record("abcd", content=7), record("")])
    assert read(tmp_path, files=str(path)) == ("abcd", {"malformed record": 1})


def test_without_skipping_a_malformed_file_stops_the_run(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [record(content=7)])
    with pytest.raises(DataError, match=r"a.jsonl, line 1: `content` should be text"):
        read(tmp_path, files=str(path), skip_bad_records=False)


@pytest.mark.parametrize(
    ("ends", "paths", "skipped"),
    [(False, "acd", {"malformed file": 1}), (True, "a", {"malformed file": 1, "after a malformed file": 2})],
)
def test_the_manifest_counts_what_was_left_out_and_a_cleaned_piece_is_made_again_as_it_was(
    tmp_path, monkeypatch, ends, paths, skipped
):
    recipe = recipe_of(tmp_path, {"files": str(write_jsonl(tmp_path / "a.jsonl", [record(content=7)]))})
    recipe = recipe.filled(mixture=recipe.mixture.filled(edition=1 if ends else 2))
    with monkeypatch.context() as patch:
        patch.setattr(Source, "of", lambda *args, of=Source.of: replace(of(*args), ends_at_bad_file=ends))
        folder = build_mixture(recipe)
    assert "".join(undo_repository(Reader(folder).trained("data")[0])[1]) == paths
    assert folder.manifest().sources["data"].skipped == skipped
    before = exact_digest(recipe)
    clean(folder.store, plan_cleaning(folder.store))
    folder.store.delete_folder(folder.key("shards"))
    build_mixture(recipe)
    assert exact_digest(recipe) == before


def test_edition_1_is_repaired_though_another_mixture_left_other_tokens_under_its_key(tmp_path, monkeypatch):
    dataset = {"files": str(write_jsonl(tmp_path / "a.jsonl", [record(content=7)]))}
    load = f"mixture.tokenizer.load={build_mixture(project(tmp_path)).location}"
    recipes = [recipe_of(tmp_path, dataset, load, f"name={name}") for name in ("early", "late")]
    early, late = (each.filled(mixture=each.mixture.filled(edition=1)) for each in recipes)
    with monkeypatch.context() as patch:
        patch.setattr(Source, "of", lambda *args, of=Source.of: replace(of(*args), ends_at_bad_file=True))
        folder = build_mixture(early)
    folder.store.delete_folder("pieces")
    pieces._frames.cache_clear()  # as in another process
    build_mixture(late)
    assert len(jobs := lost_pieces(folder, early.mixture, folder.plan(), [0])) == 1
    assert tokenize_unit(jobs[0]) == folder.plan().streams["data"].distinct_tokens
