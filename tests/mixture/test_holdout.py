"""What is held out is about the asked share, is never trained on, and stays where it is."""

import json

import numpy as np
import pytest
from checkouts import code, write_files
from hypothesis import given
from hypothesis import strategies as st
from support import build_mixture, cli, exact_digest, project, write_jsonl, write_repositories
from undo import Reader, undo_repository

from tokenloom.errors import DataError, RecipeError
from tokenloom.tasks.export.megatron import export_megatron
from tokenloom.tasks.mixture import holdout
from tokenloom.tasks.mixture.clean import clean, plan_cleaning
from tokenloom.tasks.mixture.holdout import FILE, Pool, held_out_digests
from tokenloom.tasks.mixture.sources import draws_of, path_hash
from tokenloom.tasks.mixture.trace import Tracer
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job


def recipe_of(home, *more, kind="repository", **dataset):
    source = json.dumps({"share": 1, "kind": kind, "dataset": dataset or {"folders": f"{home}/repos/*"}})
    only = ["mixture.sources.code=null", "mixture.sources.web=null", f"mixture.sources.own={source}"]
    return project(home, *only, "mixture.total_tokens=all", "mixture.shard_rows=999", *more)


def sides(recipe):
    """The contents that are trained on and those that are held out, each by its file's name."""
    reader = Reader(build_mixture(recipe))
    return [
        {f"{name}/{path}": text for name, files in map(undo_repository, found) for path, text in files.items()}
        for found in (reader.trained("own"), reader.held_out("own"))
    ]


def repos(count, files):
    return {f"r{n}": {f"m{m}.py": code(f"{n} {m}", 2) for m in range(files)} for n in range(count)}


def write_repos(home, found):
    for name, files in found.items():
        write_files(home / "repos" / name, files)


@given(
    st.lists(st.tuples(st.integers(1, 5000), st.integers(1, 4)), min_size=2, max_size=300),
    st.sampled_from([0.001, 0.1, 0.4]),
    st.integers(0, 99),
)
def test_something_is_held_out_and_never_most(sizes_and_copies, share, seed):
    rows = [(number, size) for number, (size, copies) in enumerate(sizes_and_copies) for _ in range(copies)]
    files = np.zeros(len(rows), FILE)
    files["digest"], files["tokens"] = np.array(rows).T
    files["own_draw"] = files["draw"] = draws_of(np.array([path_hash(str(at)) for at in range(len(rows))]), seed)
    sources = [files[files["digest"] < 3], files]  # what the second holds out, the first loses too
    held_out = held_out_digests([[Pool.of(each, share)] for each in sources], [share] * 2)
    for each in sources:
        assert 0 < each["tokens"][np.isin(each["digest"], held_out)].sum() <= each["tokens"].sum() / 2


@pytest.mark.parametrize(("count", "files", "origin"), [(3, 12, "folders"), (3, 12, "files"), (20, 2, "files")])
def test_few_repositories_give_about_the_asked_share_and_audit_names_it(tmp_path, count, files, origin):
    write_repos(tmp_path, found := repos(count, files))
    write_repositories(tmp_path / "own.parquet", found)
    recipe = recipe_of(tmp_path, **({"files": f"{tmp_path}/own.parquet"} if origin == "files" else {}))
    trained, held_out = sides(recipe)
    assert len(trained) + len(held_out) == count * files
    assert 0.05 <= len(held_out) / (count * files) <= 0.2
    assert set(stage_of(recipe, "mixture").audit().sources[0].held_out) == set(held_out)


@pytest.mark.parametrize(("limit", "are_whole"), [(2**20, True), (100, False)])
def test_among_many_a_repository_is_held_out_whole_unless_it_is_large(tmp_path, monkeypatch, limit, are_whole):
    monkeypatch.setattr(holdout, "REPOSITORY_TOKENS", limit)
    write_repositories(tmp_path / "own.parquet", repos(60, 3))
    found = sides(recipe_of(tmp_path, "mixture.unit_bytes=1M", files=f"{tmp_path}/own.parquet"))
    trained, held_out = ({name.partition("/")[0] for name in side} for side in found)
    assert held_out and held_out.isdisjoint(trained) == are_whole


@pytest.mark.parametrize("origin", ["folders", "files"])
def test_no_copy_of_a_held_out_file_is_trained_on(tmp_path, origin):
    found = {f"{owner}-{name}": files | {"LICENSE": "Free."} for owner in "abc" for name, files in repos(12, 1).items()}
    write_repos(tmp_path, found)
    write_repositories(tmp_path / "own.parquet", found)
    trained, held_out = sides(
        recipe_of(tmp_path, **({"files": f"{tmp_path}/own.parquet"} if origin == "files" else {}))
    )
    assert held_out and set(held_out.values()).isdisjoint(trained.values())


def test_nor_is_a_copy_in_another_source(tmp_path):
    write_repos(tmp_path, found := repos(4, 10))
    write_jsonl(tmp_path / "copies.jsonl", [{"text": text} for files in found.values() for text in files.values()])
    copies = f"mixture.sources.copies={{share: 0.5, dataset: {{files: {tmp_path}/copies.jsonl}}}}"
    recipe = recipe_of(tmp_path, copies, "mixture.sources.own.share=0.5")
    (trained, held_out), reader = sides(recipe), Reader(stage_of(recipe, "mixture").folder)
    assert held_out and {*held_out.values(), *reader.held_out("copies")}.isdisjoint(
        [*trained.values(), *reader.trained("copies")]
    )


@pytest.mark.parametrize("kind", ["text", "repository"])
def test_neither_an_edit_nor_further_files_move_a_folders_file(tmp_path, kind):
    def held_out(name, count, edit):
        write_files(tmp_path / "repos/r", {f"{n}.py": f"# file {n}\n{code(f'{n}{edit}', 1)}" for n in range(count)})
        texts = Reader(build_mixture(recipe_of(tmp_path, f"name={name}", kind=kind))).held_out("own")
        return {n for n in range(100) if any(f"# file {n}\n" in text for text in texts)}

    assert held_out("first", 100, "") == held_out("edited", 100, "edited") == held_out("more", 130, "") != set()


def test_a_single_text_is_trained_on_and_the_report_says_that_nothing_is_held_out(tmp_path):
    write_repos(tmp_path, repos(1, 1))
    folder = build_mixture(recipe_of(tmp_path, kind="text"))
    assert "own has nothing held out" in folder.store.read(folder.report_key).decode()


def test_the_holdout_is_gathered_again_after_clean_and_needs_no_other_pieces(tmp_path):
    first = build_mixture(project(tmp_path))
    clean(first.store, plan_cleaning(first.store))
    again = build_mixture(project(tmp_path, "name=again"))
    assert again.manifest().sources == first.manifest().sources
    other = build_mixture(
        recipe := project(tmp_path, "name=other", "mixture.holdout=0.2", f"mixture.tokenizer.load={first.location}")
    )
    exact_digest(recipe)
    assert other.plan().streams["web"].parts[0] == first.plan().streams["web"].parts[0]


def test_trace_and_audit_say_which_files_are_held_out(tmp_path):
    write_repos(tmp_path, repos(1, 20))
    _, held_out = sides(recipe := recipe_of(tmp_path))
    folder = stage_of(recipe, "mixture").folder
    tracer = Tracer(folder, recipe.mixture, folder.plan())
    (whole,) = tracer.document("r0")
    assert {f"r0/{each.path}": each.reason for each in whole.dropped} == dict.fromkeys(held_out, "held out")
    assert (whole.fate, next(tracer.document(min(held_out))).fate) == ("trained", "held out")
    assert "are held out" in cli("audit", tmp_path / "recipe.yaml")


@pytest.mark.parametrize(("count", "more"), [(4, []), (40, ["mixture.sources.own.held_out=by_file"])])
def test_few_repositories_are_drawn_by_file_and_so_are_many_on_request(tmp_path, count, more):
    write_repositories(tmp_path / "own.parquet", repos(count, 160 // count))
    for seed in range(3):
        settings = [f"name=s{seed}", f"mixture.seed={seed}", "mixture.holdout=0.25", "mixture.unit_bytes=1M", *more]
        found = sides(recipe_of(tmp_path, *settings, files=f"{tmp_path}/own.parquet"))
        trained, held_out = ({name.partition("/")[0] for name in side} for side in found)
        assert len(held_out & trained) > count / 2


@pytest.mark.parametrize("origin", ["folders", "files"])
def test_what_is_named_is_held_out_whole_with_its_copies_however_little_is_trained_on(tmp_path, origin):
    found = repos(30, 3)
    found["r7"]["tests/a/t.py"] = code("test", 2)
    for files in found.values():
        files["copy.py"] = found["r2"]["m0.py"]
    write_repos(tmp_path, found)
    write_repositories(tmp_path / "own.parquet", found)
    settings = ["mixture.sources.own.held_out=[r2, '*/tests']", "mixture.sources.own.fim_rate=1"]
    dataset = {"files": f"{tmp_path}/own.parquet"} if origin == "files" else {}
    recipe = recipe_of(tmp_path, *settings, "mixture.total_tokens=2000", **dataset)
    trained, held_out = sides(recipe)
    named = {"r7/tests/a/t.py", *(f"r2/{path}" for path in found["r2"]), *(f"{name}/copy.py" for name in found)}
    assert held_out == {name: found[name.partition("/")[0]][name.partition("/")[2]] for name in named}
    assert trained and set(trained.values()).isdisjoint(held_out.values())
    stage = stage_of(recipe, "mixture")
    assert not any("\0fim_" in text for text in Reader(stage.folder).held_out("own"))
    assert list(stage.audit().sources[0].held_out_repositories)[:2] == ["r2", "r7"]


def test_a_name_that_holds_nothing_out_is_refused(tmp_path):
    write_repos(tmp_path, repos(3, 3))
    recipe = recipe_of(tmp_path, "mixture.sources.own.held_out=[r1, r]")
    assert "no file to hold out for `r`" in str(stage_of(recipe, "mixture").audit().sources[0].profile.warnings)
    with pytest.raises(DataError, match="no file to hold out for `r`"):
        build_mixture(recipe)
    with pytest.raises(RecipeError, match="a list of names"):
        recipe_of(tmp_path, "mixture.sources.own.held_out=r1")
    with pytest.raises(RecipeError, match="gives a share to own"):
        recipe_of(tmp_path, "mixture.sources.own.held_out=all")


@pytest.mark.parametrize("total", ["all", 500])
def test_a_source_of_its_own_is_measured_and_neither_it_nor_its_copies_are_trained_on(tmp_path, total):
    write_repos(tmp_path, found := repos(2, 4))
    write_files(tmp_path / "newer", newer := {"new.py": code("new", 2), "copy.py": found["r0"]["m1.py"]})
    source = f"mixture.sources.newer={{held_out: all, kind: repository, dataset: {{folders: {tmp_path}/newer}}}}"
    recipe = resolve(recipe_of(tmp_path, source, "mixture.holdout=0", f"mixture.total_tokens={total}"))
    trained, _ = sides(recipe)
    stage = stage_of(recipe, "mixture")
    assert trained and set(trained.values()).isdisjoint(newer.values())
    assert list(map(undo_repository, Reader(stage.folder).held_out("newer"))) == [("newer", newer)]
    assert set(stage.audit().sources[1].held_out) == {"newer/new.py", "newer/copy.py"}
    assert [path.name for path in export_megatron(stage.folder, tmp_path / "out")] == ["own"]
    assert any("newer" in key for key in list(train(pretrain_job(recipe)))[-1].values)
