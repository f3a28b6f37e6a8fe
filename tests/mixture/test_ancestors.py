"""A mixture that continues others has their tokenizer and their held-out set, and reads first what they have not."""

import pytest
from checkouts import code, write_files
from support import build_mixture, exact_digest, project, texts
from undo import Reader, undo_repository

from tokenloom.errors import NothingNew, RecipeError
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.tasks.mixture.clean import clean, plan_cleaning
from tokenloom.tasks.mixture.trace import Tracer
from tokenloom.tasks.reports.preview import mixture_vocabulary
from tokenloom.tasks.reports.summary import stage_summary
from tokenloom.tasks.stages.registry import stage_of

ALL = "mixture.total_tokens=all"
OTHERWISE = [
    "mixture.seed=7",
    "mixture.holdout=0.25",
    "mixture.unit_bytes=2500",
    "mixture.sources.code.filters.max_chars=9999",
    "mixture.sources.web=null",
]


def after(ancestors, home, *settings, **resolved):
    recipe = project(home, f"name=after-{len(ancestors)}", *settings)
    return recipe.filled(mixture=recipe.mixture.filled(ancestors=tuple(ancestors), **resolved))


def contents(documents):
    """Each text, and each file of a repository."""
    return [text for each in documents for text in (undo_repository(each)[1].values() if "\0" in each else [each])]


def sides(folder):
    reader, names = Reader(folder), folder.manifest().sources
    return [contents(text for name in names for text in read(name)) for read in (reader.trained, reader.held_out)]


def of_folders(home, kind="text"):
    source = f"mixture.sources.web={{share: 1, kind: {kind}, dataset: {{folders: {home}/notes}}}}"
    return [ALL, "mixture.sources.code=null", source]


@pytest.mark.parametrize("edition", [1, 2])
def test_other_settings_neither_repeat_a_file_nor_move_it_to_the_other_side(tmp_path, edition):
    base = project(tmp_path, "mixture.total_tokens=6000")
    first = build_mixture(base.filled(mixture=base.mixture.filled(edition=edition)))
    first.store.write(
        first.key("settings.json"),
        first.store.read(first.key("settings.json")).replace(b'"edition": 2', b'"edition": %d' % edition),
    )
    clean(first.store, plan_cleaning(first.store))
    renamed = f"mixture.sources.pages={{share: 0.25, dataset: {{files: {tmp_path}/web.jsonl}}}}"
    second = build_mixture(recipe := after(["tiny"], tmp_path, *OTHERWISE, renamed, "mixture.total_tokens=4000"))
    exact_digest(recipe)
    assert second.store.read(second.tokenizer_key) == first.store.read(first.tokenizer_key)
    # Edition 1 knows a repository's files by their names, and these short ones recur under others.
    found = (
        {text for text in side if edition > 1 or len(text) > 160 or "Page" in text}
        for each in (first, second)
        for side in sides(each)
    )
    trained, held_out, trained_next, held_out_next = found
    assert len(trained_next) > 15 and held_out & held_out_next
    assert trained_next.isdisjoint(trained | held_out) and held_out_next.isdisjoint(trained)


def test_it_repeats_only_once_nothing_is_unread_and_counts_the_epochs_of_the_line(tmp_path):
    alone = ["mixture.sources.code=null", "mixture.sources.web.share=1"]
    first = build_mixture(project(tmp_path, *alone, "mixture.total_tokens=4000"))
    second = build_mixture(recipe := after(["tiny"], tmp_path, *alone, "mixture.total_tokens=6000"))
    (before, _), (trained, held_out) = sides(first), sides(second)
    unread = set(texts()) - {*before, *held_out}
    assert len(unread - set(trained[: len(unread) - 1])) == 1  # the one that the first quota cut
    assert len(set(trained)) == len(trained) > len(unread)
    web = second.manifest().sources["web"]
    assert web.line_epochs == pytest.approx(10000 / web.profile.available, rel=0.02) and web.epochs == 1
    assert f"{web.line_epochs:.2f} epochs" in second.store.read(second.report_key).decode()
    assert f"{web.line_epochs:.2f} epochs" in "".join(stage_summary(stage_of(recipe, "mixture")))


@pytest.mark.parametrize("kind", ["text", "repository"])
def test_a_night_trains_on_what_changed_and_one_without_a_change_leaves_its_name_free(tmp_path, kind):
    notes, settings = {f"{number}.py": code(number) for number in range(30)}, of_folders(tmp_path, kind)
    write_files(tmp_path / "notes", notes)
    trained, held_out = sides(build_mixture(project(tmp_path, *settings)))
    for size in ([], ["mixture.total_tokens=500"]):
        with pytest.raises(NothingNew):
            build_mixture(recipe := after(["tiny"], tmp_path, *settings, *size, follows_latest=True))
        assert not mixture_folder(recipe).binding()

    edited = {path: text + "# edited\n" for path, text in notes.items() if text in (trained[0], held_out[0])}
    write_files(tmp_path / "notes", edited)
    night = build_mixture(recipe := after(["tiny"], tmp_path, *settings, "mixture.seed=1"))
    assert sides(night) == [[trained[0] + "# edited\n"], [held_out[0] + "# edited\n", *held_out[1:]]]
    assert night.manifest().sources["web"].skipped == {"read by an earlier run": len(trained) - 1}
    old = next(path for path, text in notes.items() if text == trained[1])
    assert next(Tracer(night, recipe.mixture, night.plan()).document(f"notes/{old}")).fate == "read by an earlier run"
    with pytest.raises(NothingNew):
        build_mixture(after(["tiny", "after-1"], tmp_path, *settings, follows_latest=True))
    with pytest.raises(NothingNew):  # the first night has been deleted
        build_mixture(after(["after-1"], tmp_path, *settings, "name=later", follows_latest=True))
    again = build_mixture(after(["tiny", "after-1"], tmp_path, *settings))  # a second epoch, on purpose
    assert again.manifest().sources["web"].line_epochs == pytest.approx(2)


def test_only_the_rows_that_an_ancestor_was_trained_on_count_as_read(tmp_path):
    write_files(tmp_path / "notes", {f"{number}.py": code(number, 1) for number in range(60)})
    settings = [*of_folders(tmp_path), "mixture.holdout=0", "mixture.seq_len=256"]
    first = build_mixture(recipe := project(tmp_path, *settings))
    tracer = Tracer(first, recipe.mixture, first.plan())
    read = {document.name for row in range(3) for document in tracer.row(row).documents}
    second = build_mixture(after(["tiny"], tmp_path, *settings, ancestor_rows={"tiny": 3}))
    assert 3 < len(read) < 30
    assert set(sides(second)[0]) == {code(number, 1) for number in range(60) if f"notes/{number}.py" not in read}


def test_with_all_a_source_with_nothing_unread_repeats_to_keep_its_share(tmp_path):
    write_files(tmp_path / "notes", {f"{number}.py": code(number) for number in range(3)})
    settings = [ALL, "mixture.holdout=0", f"mixture.sources.web.dataset.folders={tmp_path}/notes"]
    settings.append("mixture.sources.web.epochs=20")
    build_mixture(project(tmp_path, *settings))
    write_files(tmp_path / "notes", {"new.py": code("new")})
    night = build_mixture(recipe := after(["tiny"], tmp_path, *settings))
    exact_digest(recipe)
    assert Reader(night).trained("web") == [code("new")] and night.manifest().sources["code"].line_epochs > 1


def test_another_tokenizer_is_refused_before_any_build(tmp_path):
    first = build_mixture(project(tmp_path))
    other = build_mixture(project(tmp_path, "name=other", "mixture.tokenizer.train.vocab_size=300"))
    for setting in ("mixture.tokenizer.train.vocab_size=500", f"mixture.tokenizer.load={other.location}"):
        with pytest.raises(RecipeError, match=r"Remove mixture\.tokenizer to inherit"):
            stage_of(after(["tiny"], tmp_path, setting), "mixture").preflight(["mixture"])
    for setting in ("mixture.tokenizer=null", f"mixture.tokenizer.load={first.location}"):
        (stage := stage_of(after(["tiny"], tmp_path, setting), "mixture")).preflight(["mixture"])
        assert mixture_vocabulary(stage.recipe).definition == first.store.read(first.tokenizer_key)
