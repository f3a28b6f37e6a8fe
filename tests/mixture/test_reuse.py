"""Epochs, and pieces that are freed, lost or made again."""

import re
import shutil

import pytest
from support import build_mixture, cli, exact_digest, project, snapshot, texts
from undo import Reader

from tokenloom.errors import DataError
from tokenloom.storage.locks import LockedError
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.pieces import whole_pieces
from tokenloom.tasks.mixture.clean import clean, plan_cleaning
from tokenloom.tasks.mixture.shards import build_shard
from tokenloom.tasks.mixture.streams import lost_pieces
from tokenloom.tasks.mixture.tokenize import tokenize_unit
from tokenloom.tasks.mixture.trace import Tracer
from tokenloom.tasks.stages.registry import stage_of

WEB_ALONE = ["mixture.sources.code=null", "mixture.sources.web.share=1"]


def test_a_small_source_repeats_reshuffled_only_for_the_epochs_allowed(tmp_path):
    settings = [*WEB_ALONE, "mixture.total_tokens=25K"]
    with pytest.raises(DataError, match=r"let it repeat with mixture.sources.web.epochs=(\d)") as raised:
        build_mixture(project(tmp_path, *settings))
    epochs = int(re.search(r"epochs=(\d)", str(raised.value))[1])
    assert epochs > 2
    with pytest.raises(DataError, match=f"tokens in {epochs - 1} epochs but its quota"):
        build_mixture(project(tmp_path, *settings, f"mixture.sources.web.epochs={epochs - 1}"))

    reader = Reader(build_mixture(recipe := project(tmp_path, *settings, f"mixture.sources.web.epochs={epochs}")))
    exact_digest(recipe)
    summary, pages = reader.folder.manifest().sources["web"], reader.trained("web")
    first, second, *_, last = (pages[at : at + summary.documents] for at in range(0, len(pages), summary.documents))
    assert sorted(first) == sorted(second) == sorted(set(texts()) - set(reader.held_out("web")))
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 10
    assert len(set(last)) == len(last) and last != second[: len(last)]
    assert epochs - 1 < summary.epochs <= epochs


def test_a_larger_mixture_tokenizes_only_what_it_lacks(tmp_path):
    build_mixture(project(tmp_path, "mixture.total_tokens=3000"))
    before = snapshot(tmp_path / "store/pieces")
    larger = ["mixture.total_tokens=15K", "mixture.seq_len=31", "mixture.sources.web.filters.drop_duplicates=true"]
    build_mixture(reusing := project(tmp_path, "name=larger", *larger))
    assert before.items() < snapshot(tmp_path / "store/pieces").items()
    build_mixture(fresh := project(tmp_path, f"store={tmp_path}/fresh", *larger))
    assert exact_digest(reusing) == exact_digest(fresh)


def test_clean_says_its_cost_first_and_leaves_verify_and_trace_working(tmp_path):
    recipe = project(tmp_path)
    folder = build_mixture(recipe)
    before, traced = snapshot(tmp_path / "store"), Tracer(folder, recipe.mixture, folder.plan()).row(7)
    said = cli("clean", tmp_path / "recipe.yaml")
    assert "tokenized again" in said and "Nothing was deleted" in said
    assert snapshot(tmp_path / "store") == before
    cli("clean", tmp_path / "recipe.yaml", "--yes")
    assert {path.name for path in before.keys() - snapshot(tmp_path / "store").keys()} == {"tokens.bin"}
    assert whole_pieces(folder.store) == set()
    assert "objects are sound" in cli("verify", tmp_path / "recipe.yaml")
    assert Tracer(folder, recipe.mixture, folder.plan()).row(7) == traced


def test_clean_spares_unfinished_mixtures_and_waits_for_running_ones(tmp_path):
    small = build_mixture(project(tmp_path, "name=small", "mixture.total_tokens=3000"))
    build_mixture(large := project(tmp_path, "mixture.total_tokens=15K"))
    small.store.delete(small.shard_key(0))
    cleaning = plan_cleaning(small.store)
    with stage_of(large, "mixture").attempt(), pytest.raises(LockedError):
        clean(small.store, cleaning)
    clean(small.store, cleaning)
    assert (cleaning.finished, cleaning.unfinished) == (["tiny"], ["small"])
    assert whole_pieces(small.store) == {part.key for each in small.plan().streams.values() for part in each.parts}


def test_the_requests_of_clean_do_not_grow_with_the_mixtures_that_it_leaves_alone(proxy, bucket, tmp_path):
    store = build_mixture(project(tmp_path, f"store={bucket}", "mixture.total_tokens=3000")).store
    cleaning, counts = plan_cleaning(store), []
    for mixtures in (1, 20):
        for number in range(mixtures):
            store.write(f"mixtures/other-{number}/settings.json", b"{}")
        proxy.requests.clear()
        clean(store, cleaning)
        counts.append(len(proxy.requests) - 2 * len(cleaning.pieces))
    assert max(counts) < 20 and not whole_pieces(store)


def test_a_shard_is_rebuilt_from_only_its_own_units_even_after_the_data_moved(tmp_path):
    (home := tmp_path / "home").mkdir()
    settings = ["mixture.shard_rows=3", "mixture.total_tokens=15K"]
    build_mixture(project(home, *settings))
    recipe = project(shutil.copytree(home, tmp_path / "moved", copy_function=shutil.copy), *settings)
    shutil.rmtree(home)
    folder, digest = mixture_folder(recipe), exact_digest(recipe)
    clean(folder.store, plan_cleaning(folder.store))
    plan = folder.plan()
    for number in (0, 17, len(folder.built_shards()) - 1):
        jobs = lost_pieces(folder, recipe.mixture, plan, [number])
        assert len(jobs) <= 6 < sum(len(stream.parts) for stream in plan.streams.values())
        list(map(tokenize_unit, jobs))
        folder.store.delete(folder.shard_key(number))
        build_shard(folder, plan, number)
    assert exact_digest(recipe) == digest


def test_a_lost_piece_is_not_made_again_from_other_text(tmp_path):
    recipe = project(tmp_path)
    folder = build_mixture(recipe)
    clean(folder.store, plan_cleaning(folder.store))
    (tmp_path / "web.jsonl").write_bytes((tmp_path / "web.jsonl").read_bytes().replace(b"loom", b"room"))
    with pytest.raises(DataError, match="no longer gives the tokens"):
        list(map(tokenize_unit, lost_pieces(folder, recipe.mixture, folder.plan(), [0, 1, 2, 3])))


def test_bad_data_never_costs_a_folder_its_shards(tmp_path):
    folder = build_mixture(recipe := project(tmp_path))
    folder.store.delete(folder.plan_key)
    with pytest.raises(DataError), stage_of(recipe, "mixture").attempt():
        raise DataError("A record is bad.")
    assert folder.built_shards() == {0, 1, 2, 3}
