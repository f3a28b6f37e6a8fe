import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import build_mixture, exact_digest, project, write_jsonl
from undo import Reader, undo_repository

from tokenloom import RecipeError, load_recipe
from tokenloom.errors import DataError
from tokenloom.tasks.mixture import streams, tokenize
from tokenloom.tasks.stages.checks import preflight

QUESTION = "Write a function that returns the sum of all even numbers in the given list of integers."
FILE = {"language": "Python", "license_type": "permissive", "is_vendor": False, "score": 3.0}


def file(path, content=None, **fields):
    return FILE | {"file_path": path, "content": f"x = '{path}'\n" if content is None else content} | fields


def settings(home, records, filters, *more):
    """One source, allowed to repeat so that the mixture surely takes all of it."""
    project(home)
    pq.write_table(pa.Table.from_pylist(records), home / "data.parquet", row_group_size=2, compression="none")
    kind = "repository" if "files" in records[0] else "text"
    source = {"share": 1, "kind": kind, "epochs": 1000, "filters": filters, "dataset": {"files": "data.parquet"}}
    sources = {"code": None, "web": None, "data": source}
    mixture = {"total_tokens": 3000, "holdout": 0, "unit_bytes": 1000, "sources": sources}
    (home / "filtered.yaml").write_text(json.dumps({"extends": "recipe.yaml", "mixture": mixture}))
    return load_recipe(home / "filtered.yaml", more)


def kept(recipe, wave=1):
    """The documents of the first epoch, and the counts of what was skipped."""
    reader = Reader(build_mixture(recipe, wave))
    summary = reader.folder.manifest().sources["data"]
    assert summary.epochs > 1
    return reader.trained("data")[: summary.documents], summary.skipped


def kept_paths(recipe):
    documents, skipped = kept(recipe)
    return sorted(path for document in documents for path in undo_repository(document)[1]), skipped


@pytest.mark.parametrize(
    ("filters", "odd", "reason"),
    [
        ({"license_types": "Permissive"}, {"license_type": "no_license"}, "license type"),
        ({"languages": ["python", "C"]}, {"language": "Rust"}, "language"),
        ({"languages": "python"}, {"language": None}, "language"),
        ({"drop_vendored": True}, {"is_vendor": True}, "vendored"),
        ({"min_score": 3}, {"score": 2.99}, "score"),
        ({"min_score": 0}, {"score": float("nan")}, "score"),
        ({"min_chars": 8}, {"content": "x = 'b'"}, "too short"),
        ({"max_chars": 8}, {"content": "x = 'bb'\n"}, "too long"),
    ],
)
def test_each_filter_drops_files_and_texts_and_counts_them(tmp_path, filters, odd, reason):
    files = [file("a"), file("b", **odd), file("c")]
    repositories = [{"repo_path": "r", "files": files}, {"repo_path": "only odd", "files": [file("d", **odd)]}]
    assert kept_paths(settings(tmp_path, repositories, filters)) == (["a", "c"], {reason: 2})
    texts = [each | {"text": each["content"]} for each in files]
    found, skipped = kept(settings(tmp_path, texts, filters, "mixture.name=texts"))
    assert (sorted(found), skipped) == (["x = 'a'\n", "x = 'c'\n"], {reason: 1})


def test_by_default_only_nulls_empty_documents_and_repeated_paths_are_skipped(tmp_path):
    files = [file("a"), file("b") | {"content": None}, file("a", "again"), None, file("c", "", is_vendor=True)]
    records = [{"repo_path": "r", "files": files}, {"repo_path": None, "files": None}]
    (document,), skipped = kept(settings(tmp_path, records, {}))
    assert undo_repository(document) == ("r", {"a": "x = 'a'\n", "c": ""})
    assert skipped == {"null file": 2, "repeated path": 1, "empty document": 1}
    (document,), _ = kept(settings(tmp_path, records, {"drop_repeated_paths": False}, "mixture.name=repeats"))
    assert "again" in document
    texts = [{"text": None}, {"text": ""}, {"text": "one two"}]
    assert kept(settings(tmp_path, texts, {}, "mixture.name=texts")) == (["one two"], {"empty document": 2})


def test_a_repository_keeps_the_files_that_fit_its_tokens(tmp_path):
    large = " ".join(map(str, range(200)))
    records = [{"repo_path": "r", "files": [file("a"), file("large", large), file("c"), file("d")]}]
    fim = "mixture.sources.data.fim_rate=1"
    folder = build_mixture(settings(tmp_path, records, {"max_repository_tokens": 100}, fim))
    exact = folder.plan().streams["data"].distinct_tokens
    load = f"mixture.tokenizer.load={folder.store.path(folder.tokenizer_key)}"
    for limit, paths in ((exact, ["a", "c", "d"]), (exact - 1, ["a", "c"])):
        recipe = settings(tmp_path, records, {"max_repository_tokens": limit}, fim, load, f"mixture.name=m{limit}")
        assert kept_paths(recipe) == (paths, {"repository tokens": 4 - len(paths)})


def test_a_held_out_repository_of_edition_1_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenize, "REPOSITORY_TOKENS", 40)
    recipe = project(tmp_path)
    folder = build_mixture(recipe.filled(mixture=recipe.mixture.filled(edition=1)))
    lengths = pq.read_table(folder.store.path(folder.validation_key("code")))["input_ids"].to_pylist()
    assert lengths and max(map(len, lengths)) <= 40


def test_only_the_first_of_equal_documents_stays_whatever_the_workers(tmp_path):
    texts = [{"text": f"page {number % 30} " * 9, "id": str(number)} for number in range(90)]
    recipe = settings(tmp_path, texts, {"drop_duplicates": True})
    recipes = [recipe, recipe.model_copy(update={"store": str(tmp_path / "many")})]
    for recipe, wave in zip(recipes, (1, 50), strict=True):
        found, skipped = kept(recipe, wave)
        assert (sorted(found), skipped) == (sorted({each["text"] for each in texts}), {"duplicate": 60})
    assert exact_digest(recipes[0]) == exact_digest(recipes[1])


def test_a_fork_is_a_duplicate_and_never_validates_its_original(tmp_path):
    forks = [{"repo_path": f"{owner}/{n}", "files": [file(f"m{n}.py")]} for owner in "abcdef" for n in range(12)]
    reader = Reader(build_mixture(settings(tmp_path, forks, {"drop_duplicates": True}, "mixture.holdout=0.8")))
    trained = {path for each in reader.trained("data") for path in undo_repository(each)[1]}
    held_out = [path for each in reader.held_out("data") for path in undo_repository(each)[1]]
    assert trained and held_out
    assert sorted([*trained, *held_out]) == sorted(f"m{n}.py" for n in range(12))
    assert reader.folder.manifest().sources["data"].skipped == {"duplicate": 60}


def test_what_shares_words_with_an_evaluation_set_is_dropped_under_its_name(tmp_path):
    numbers = "assert f(" + ", ".join(map(str, range(40))) + ")"
    write_jsonl(tmp_path / "eval.jsonl", [{"task_id": 1, "nested": {"prompts": [QUESTION]}, "test": numbers}])
    words = QUESTION.upper().split()
    files = [
        file("copied", '"""' + "\n  # ".join(words[2:15]) + '"""'),
        file("one word short", " ".join(words[2:14])),
        file("numbers", numbers),
    ]
    block = f"mixture.decontaminate.sets.quiz.files={tmp_path}/eval.jsonl"
    recipe = settings(tmp_path, [{"repo_path": "r", "files": files}], {}, block)
    assert kept_paths(recipe) == (["numbers", "one word short"], {"overlap with quiz": 1})
    with pytest.raises(DataError, match=r"sets\.quiz: no field has 50 words"):
        preflight(
            settings(tmp_path, [{"text": "a"}], {}, block, "name=x", "mixture.decontaminate.words=50"), ["mixture"]
        )


def test_a_users_function_sees_the_file_and_its_repository_and_binds_the_name(tmp_path):
    records = [
        {"repo_path": name, "github_metadata": {"stars": stars}, "files": [file(f"{name}.py"), file("test.py")]}
        for name, stars in (("liked", 5), ("ignored", 0))
    ]
    code = "def keep(file):\n    return file['github_metadata']['stars'] > 0 and file['file_path'] != 'test.py'\n"
    (tmp_path / "mine.py").write_text(code, "utf-8-sig")
    recipe = settings(tmp_path, records, {"function": "mine.py:keep"})
    assert kept_paths(recipe) == (["liked.py"], {"function": 3})
    (tmp_path / "mine.py").write_text(code.replace(">", ">="))
    with pytest.raises(RecipeError, match=r"filters\.function: .*mine.py:keep is not what this stage was made from"):
        preflight(recipe, ["mixture"])
    assert kept_paths(recipe.model_copy(update={"name": "changed"}))[0] == ["ignored.py", "liked.py"]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"min_score": 1}, r"data.parquet, row 1: there is no field `score`"),
        ({"drop_vendored": True}, r"row 1: `is_vendor` is 'no'"),
        ({"function": "absent.py:keep"}, "absent.py:keep cannot be loaded: FileNotFoundError"),
        ({"function": "mine.py:kept"}, "it defines no `kept`"),
        ({"function": "mine.py:two"}, "The function takes one dict"),
        ({"function": "no_such.module:keep"}, "ModuleNotFoundError"),
        ({"function": "mine.py:raises"}, "row 1: the filter raises raised KeyError: 'stars'"),
        ({"function": "mine.py:forgets"}, "row 1: the filter forgets returned None"),
    ],
)
def test_a_filter_that_cannot_work_is_refused_before_work_starts(tmp_path, filters, message):
    (tmp_path / "mine.py").write_text("def two(a, b): ...\ndef raises(r): return r['stars']\ndef forgets(r): r\n")
    with pytest.raises(DataError, match=message):
        preflight(settings(tmp_path, [{"text": "a", "is_vendor": "no"}], filters), ["mixture"])


def test_filters_that_keep_nothing_stop_the_run_early(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BARREN_UNITS", 3)
    texts = [{"text": f"page {number}", "language": "en"} for number in range(200)]
    with pytest.raises(DataError, match=r"no token in its first 3 units\. Skipped: language \d"):
        build_mixture(settings(tmp_path, texts, {"languages": "english"}))
