import itertools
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
    stream_of,
    texts,
    write_jsonl,
)
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tokenloom.configs.errors import DamagedError, DataError
from tokenloom.tasks.data.modes import Repository
from tokenloom.tasks.data.vocabulary import Vocabulary
from tokenloom.tasks.folders import mixture_folder
from tokenloom.tasks.mixture.documents import spans, usable
from tokenloom.tasks.mixture.shards import build_shard
from tokenloom.tasks.mixture.sources import tokenize_unit
from tokenloom.tasks.mixture.streams import FirstPass, freeze_tokenizer
from tokenloom.tasks.mixture.tokenizer import load_tokenizer


class Reader:
    """Undoes a mixture with the `tokenizers` library alone, and requires that library's ids for every text."""

    def __init__(self, folder):
        self.folder = folder
        self.tokenizer = Tokenizer.from_str(folder.store.read(folder.tokenizer_key).decode())
        self.tokenizer.encode_special_tokens = True
        self.controls = {number: token.content for number, token in self.tokenizer.get_added_tokens_decoder().items()}

    def trained(self, source):
        stream = stream_of(read_rows(self.folder.location), source)
        ends = [at for at, token in enumerate(stream) if self.controls.get(token) == "<|endoftext|>"]
        assert ends[0] == 0
        return [self.parse(stream[start + 1 : end + 1]) for start, end in itertools.pairwise(ends)]

    def held_out(self, source):
        rows = pq.read_table(self.folder.store.path(self.folder.validation_key(source))).to_pylist()
        return [self.parse(row["input_ids"]) for row in rows]

    def parse(self, ids):
        """The document as text, with each control token between NULs."""
        text = ""
        for is_control, run in itertools.groupby(ids, self.controls.__contains__):
            tokens = list(run)
            if is_control:
                text += "".join(f"\0{self.controls[token].strip('<|>')}\0" for token in tokens)
            else:
                text += (piece := self.tokenizer.decode(tokens))
                assert self.tokenizer.encode(piece).ids == tokens
        assert text.endswith("\0endoftext\0")
        return text.removesuffix("\0endoftext\0")


def undo_repository(text):
    assert text.startswith("\0repo_name\0")
    name, *entries = text.removeprefix("\0repo_name\0").split("\0file_sep\0")
    files = {}
    for entry in entries:
        path, _, body = entry.partition("\n")
        if fim := re.fullmatch("\0fim_prefix\0(.*)\0fim_suffix\0(.*)\0fim_middle\0(.*)", body, re.DOTALL):
            body = fim[1] + fim[3] + fim[2]
        files[path] = files.get(path, "") + body
    return name, files


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    recipe = project(tmp_path_factory.mktemp("mixture"), "mixture.total_tokens=16001")
    return recipe, Reader(build_mixture(recipe))


def test_every_document_decodes_back_to_its_input(built):
    _, reader = built
    pages = reader.trained("web") + reader.held_out("web")
    assert len(set(pages)) == len(pages) > 50
    assert set(pages) <= set(texts())
    assert any(LOOKALIKES in page for page in pages)

    code = reader.trained("code") + reader.held_out("code")
    found, wanted = dict(map(undo_repository, code)), repositories()
    assert len(found) == len(code) > 30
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


def test_a_unit_that_failed_counts_only_if_the_stream_needs_it(tmp_path):
    recipe = project(tmp_path)
    folder = mixture_folder(recipe)
    freeze_tokenizer(folder, recipe.mixture)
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


def test_what_cannot_be_trained_on_is_skipped_and_counted(tmp_path):
    project(tmp_path)
    write_jsonl(tmp_path / "web.jsonl", [{"text": text} for text in [None, "", *texts()]])
    folder = build_mixture(project(tmp_path, "mixture.unit_bytes=1M"))
    assert folder.manifest().sources["web"].skipped == {"empty document": 2}
    skipped = Counter()
    kept = usable(Repository("r", [("a", "1"), ("b", None), ("a", "2"), ("c", "")]), skipped)
    assert (kept.files, skipped) == ([("a", "1"), ("c", "")], {"null file": 1, "repeated path": 1})


@given(st.text("ab\n", min_size=1, max_size=80), st.integers(1, 20))
def test_spans_restore_their_file_and_end_at_line_ends_where_there_are_any(content, limit):
    cut = list(spans(content, limit))
    assert "".join(cut) == content
    assert all(0 < len(span) <= limit for span in cut)
    assert all(span.endswith("\n") or "\n" not in span for span in cut[:-1])


def test_a_loaded_tokenizer_keeps_its_control_tokens_and_ids_past_16_bits(tmp_path):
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
    controls = Vocabulary(reader.folder.store.read(reader.folder.tokenizer_key)).controls
    assert (controls.end_of_text, controls.file_sep, controls.fim_prefix, controls.repo_name) == (
        65756,
        65757,
        65758,
        65759,
    )
    found, wanted = dict(map(undo_repository, reader.trained("code") + reader.held_out("code"))), repositories()
    assert found == {name: wanted[name] for name in found}
    assert any("<|endoftext|>" in name for name in found)


def test_a_file_that_is_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps({"a": 1}))
    with pytest.raises(DataError, match="cannot be loaded"):
        load_tokenizer(str(tmp_path))
