import json
import re
from collections import Counter
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    LOOKALIKES,
    build_mixture,
    exact_digest,
    project,
    read_rows,
    repositories,
    snapshot,
    texts,
    write_jsonl,
)
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from undo import Reader, undo_repository

from tokenloom.errors import DamagedError, DataError
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.store import Store
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.mixture import tokenize
from tokenloom.tasks.mixture.fitting import freeze_tokenizer
from tokenloom.tasks.mixture.shards import build_shard
from tokenloom.tasks.mixture.sources import sources_of
from tokenloom.tasks.mixture.streams import FirstPass
from tokenloom.tasks.mixture.tokenize import fim_spans, tokenize_unit
from tokenloom.tasks.mixture.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    recipe = project(tmp_path_factory.mktemp("mixture"), "mixture.total_tokens=16001")
    return recipe, Reader(build_mixture(recipe))


def whole_repositories(reader):
    """Each that is trained on, with its held-out files."""
    trained, held_out = (list(map(undo_repository, read("code"))) for read in (reader.trained, reader.held_out))
    found = dict(trained)
    assert len(found) == len(trained)
    for name, files in held_out:
        assert files.items() <= repositories()[name].items() and found.get(name, {}).keys().isdisjoint(files)
        if name in found:
            found[name] |= files
    return found


def test_every_document_decodes_back_to_its_input(built):
    _, reader = built
    pages = reader.trained("web") + reader.held_out("web")
    assert len(set(pages)) == len(pages) > 50
    assert set(pages) <= set(texts())
    assert any(LOOKALIKES in page for page in pages)

    code = reader.trained("code") + reader.held_out("code")
    found, wanted = whole_repositories(reader), repositories()
    assert len(found) > 30
    assert found == {name: wanted[name] for name in found}
    assert any("<|endoftext|>" in name for name in found)
    in_fim = Counter("\0fim_prefix\0" in entry for text in code for entry in text.split("\0file_sep\0")[1:])
    assert min(in_fim[True], in_fim[False]) > 20


def test_the_manifest_counts_what_the_shards_hold(built):
    recipe, reader = built
    exact_digest(recipe)
    for name, source in reader.folder.manifest().sources.items():
        assert source.tokens == source.quota == {"code": 12001, "web": 4000}[name]
        assert source.documents - len(reader.trained(name)) in (0, 1)  # the quota may cut the last one
        assert source.held_out_documents == len(reader.held_out(name)) > 0


def test_shards_have_the_stated_columns(built):
    folder = built[1].folder
    schema = pq.read_schema(folder.store.path(folder.shard_key(0)))
    assert [(field.name, str(field.type)) for field in schema] == [
        ("source", "string"),
        ("offset", "int64"),
        ("input_ids", "list<element: int32>"),
    ]


def test_neither_the_size_of_waves_nor_of_shards_changes_a_row(tmp_path):
    recipes = [project(tmp_path, f"store={tmp_path}/{rows}", f"mixture.shard_rows={rows}") for rows in (7, 50, 1000)]
    for recipe, wave in zip(recipes, (1, 3, 100), strict=True):
        build_mixture(recipe, wave)
    assert len({exact_digest(recipe) for recipe in recipes}) == 1
    assert len({mixture_folder(each).manifest().sources["web"].validation for each in recipes}) == 1


def test_a_mixture_with_other_shares_and_rows_reuses_the_pieces(tmp_path):
    build_mixture(project(tmp_path), wave=100)
    pieces = snapshot(tmp_path / "store/pieces")
    shares = ["mixture.sources.code.share=0.4", "mixture.sources.web.share=0.6"]
    other = project(tmp_path, "mixture.name=other", "mixture.seq_len=31", "mixture.turn_rows=3", *shares)
    build_mixture(other)
    exact_digest(other)
    assert snapshot(tmp_path / "store/pieces") == pieces


def test_a_source_one_token_short_is_named_and_the_remedy_works(tmp_path):
    alone = ["mixture.sources.code=null", "mixture.sources.web.share=1"]
    with pytest.raises(DataError) as raised:
        build_mixture(project(tmp_path, *alone, "mixture.total_tokens=1M"))
    has = int(re.search(r"lower mixture.total_tokens to ([\d,]+)\.", str(raised.value))[1].replace(",", ""))
    with pytest.raises(DataError, match=rf"web has {has:,} tokens but its quota is {has + 1:,} \(1 short\)"):
        build_mixture(project(tmp_path, *alone, f"mixture.total_tokens={has + 1}"))
    reader = Reader(build_mixture(project(tmp_path, *alone, f"mixture.total_tokens={has}")))
    assert sorted(reader.trained("web") + reader.held_out("web")) == sorted(texts())


def test_the_shortfall_names_the_scarcest_source_whatever_the_workers(tmp_path):
    messages = set()
    for wave in (1, 100):
        with pytest.raises(DataError) as raised:
            build_mixture(project(tmp_path, f"store={tmp_path}/{wave}", "mixture.total_tokens=1M"), wave)
        messages.add(str(raised.value))
    (message,) = messages
    fits = re.search(r"lower mixture.total_tokens to ([\d,]+)\.", message)[1]
    build_mixture(recipe := project(tmp_path, f"mixture.total_tokens={fits}"))
    exact_digest(recipe)


def test_one_file_gives_each_document_once_and_validation_none_of_them(tmp_path):
    alone = ["mixture.sources.code=null", "mixture.sources.web.share=1", "mixture.unit_bytes=1000"]
    project(tmp_path)
    pages = [f"Document {number}." * 9 for number in range(100)]
    write_jsonl(tmp_path / "web.jsonl", [{"text": page} for page in pages])
    found = []
    for workers in (1, 8):
        recipe = project(tmp_path, *alone, f"store={tmp_path}/{workers}", "mixture.total_tokens=2500")
        reader = Reader(build_mixture(recipe, workers))
        found.append((reader.trained("web"), reader.held_out("web")))
    trained, held_out = found[0]
    assert found[0] == found[1]
    assert len(set(trained + held_out)) == len(trained) + len(held_out)
    assert len(trained) > 40 and held_out


def test_input_sorted_by_language_is_mixed_in_every_step(tmp_path):
    alone = ["mixture.sources.code=null", "mixture.sources.web.share=1", "mixture.seq_len=8", "mixture.shard_rows=4K"]
    project(tmp_path)
    write_jsonl(
        tmp_path / "web.jsonl", [{"text": f"{word} " * 50} for word in ("one", "two", "six") for _ in range(900)]
    )
    reader = Reader(build_mixture(project(tmp_path, *alone, "mixture.total_tokens=30K", "mixture.holdout=0")))
    rows = [reader.tokenizer.decode(row["input_ids"]).split()[1] for row in read_rows(reader.folder.location)]
    for step in range(0, len(rows) - 256, 256):
        words = Counter(rows[step : step + 256])
        assert min(words[word] for word in ("one", "two", "six")) > 30


def test_a_record_that_the_tokenizer_fails_on_is_named(tmp_path, monkeypatch):
    def encode(self, texts, then=None, real=Vocabulary.encode, **_):
        if any(text.startswith("Page 77.") for text in texts):
            raise ValueError("backtrack limit exceeded")
        return real(self, texts, then)

    monkeypatch.setattr(Vocabulary, "encode", encode)
    with pytest.raises(DataError, match=r"web.jsonl, line 78: the tokenizer fails on it: backtrack"):
        build_mixture(project(tmp_path, "mixture.unit_bytes=1M"))


def test_the_size_of_the_encoders_batches_changes_nothing(tmp_path, monkeypatch):
    whole = build_mixture(project(tmp_path, f"store={tmp_path}/whole")).manifest()
    monkeypatch.setattr(tokenize, "_BATCH_CHARS", 1)
    cut = build_mixture(project(tmp_path)).manifest()
    assert (cut.shards, cut.sources) == (whole.shards, whole.sources)


def test_a_unit_that_failed_counts_only_if_the_stream_needs_it(tmp_path):
    recipe = project(tmp_path)
    folder = mixture_folder(recipe)
    freeze_tokenizer(folder, recipe.mixture.tokenizer, sources_of(recipe.mixture))
    first_pass = FirstPass(folder, recipe.mixture)
    first, *middle, last = first_pass.next_wave(100, {})
    failures = {first.key: DataError("needed"), last.key: DataError("beyond the quota")}
    for job in middle:
        tokenize_unit(job)
    with pytest.raises(DataError, match="needed"):
        first_pass.next_wave(100, failures)
    tokenize_unit(first)
    assert first_pass.next_wave(100, failures) == []


def test_a_shard_that_comes_out_differently_is_not_stored(tmp_path):
    folder = build_mixture(project(tmp_path))
    before = snapshot(folder.location)
    with pytest.raises(DamagedError, match="other tokens"):
        build_shard(folder, replace(folder.plan(), seed=1), 0)
    assert snapshot(folder.location) == before


@given(st.text("ab\n", min_size=1, max_size=80), st.integers(1, 20))
def test_spans_restore_their_file_and_end_at_line_ends_where_there_are_any(content, limit):
    cut = list(fim_spans(content, limit))
    assert "".join(cut) == content
    assert all(0 < len(span) <= limit for span in cut)
    assert all(span.endswith("\n") or "\n" not in span for span in cut[:-1])


def test_a_loaded_tokenizer_keeps_its_special_tokens_and_ids_past_16_bits(tmp_path):
    filler = {f"unused{number}": number for number in range(65_500)}
    alphabet = {byte: 65_500 + at for at, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    theirs = Tokenizer(models.BPE(filler | alphabet, []))
    theirs.pre_tokenizer, theirs.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    theirs.add_special_tokens(["<|endoftext|>", "<file_sep>"])
    theirs.add_tokens([AddedToken("<|fim_prefix|>", special=False)])
    theirs.enable_truncation(5)
    theirs.save(str(tmp_path / "tokenizer.json"))

    recipe = project(tmp_path, f"mixture.tokenizer.load={tmp_path}")
    reader = Reader(build_mixture(recipe))
    special_tokens = Vocabulary(reader.folder.store.read(reader.folder.tokenizer_key)).special_tokens
    assert (
        special_tokens.end_of_text,
        special_tokens.file_sep,
        special_tokens.fim_prefix,
        special_tokens.repo_name,
    ) == (
        65756,
        65757,
        65758,
        65759,
    )
    found, wanted = whole_repositories(reader), repositories()
    assert found == {name: wanted[name] for name in found}
    assert any("<|endoftext|>" in name for name in found)


def test_a_file_that_is_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps({"a": 1}))
    with pytest.raises(DataError, match="cannot be loaded"):
        load_tokenizer(str(tmp_path))


def test_a_tokenizer_loads_from_a_bucket(built, bucket):
    folder = built[1].folder
    Store(bucket).write("model/tokenizer.json", folder.store.read(folder.tokenizer_key))
    assert load_tokenizer(f"{bucket}/model") == load_tokenizer(folder.store.path(folder.tokenizer_key))
