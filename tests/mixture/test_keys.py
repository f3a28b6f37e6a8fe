"""Work is shared only under a key that holds all that it depends on."""

from dataclasses import replace

import pytest
from support import build_mixture, project
from undo import Reader

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.mixture import FiltersBlock, MixtureBlock, SelectBlock, SourceBlock, TrainTokenizerBlock
from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.storage.records import fingerprint
from tokenloom.tasks.mixture.fitting import tokenizer_key
from tokenloom.tasks.mixture.sources import Source
from tokenloom.tasks.mixture.tokenize import piece_key

# Each recipe key is hashed by its value, or is listed here, or fails the first test.
HASHED_OTHERWISE = {
    "the unit": "unit_bytes dataset.files dataset.folders dataset.hub dataset.config dataset.path "
    "dataset.revision dataset.split",
    "a field of its own": "edition seed filters.near_duplicates",
    "a digest": "tokenizer decontaminate kept_out dataset.reader filters.function filters.select",
}
NO_MATTER = {
    "used once pieces exist": "total_tokens seq_len shard_rows turn_rows share epochs filters.drop_duplicates "
    "phases holdout held_out ancestors ancestor_rows follows_latest",
    "where and how fast": "name reuse_fitted cache_pieces workers scheduler slurm",
    "not for a source": "dataset.image_folder dataset.allow_images_from dataset.mix dataset.weight dataset.origin",
    "blocks of other keys": "sources dataset filters",
}
UNIT = Unit(DataFile("a", "a", 1, "1"), 0, 1)


@pytest.fixture
def source(tmp_path):
    return Source.of(project(tmp_path, "mixture.sources.code.fim_line_rate=null").mixture, "code")


def with_other(source, key):
    inner, _, name = key.rpartition(".")
    values = {inner: getattr(source.block, inner).filled(**{name: "other"})} if inner else {name: "other"}
    return replace(source, block=source.block.filled(**values))


def test_every_recipe_key_changes_a_pieces_key_or_is_known_not_to_matter(source):
    blocks = [("", MixtureBlock), ("", SourceBlock), ("dataset.", DatasetBlock), ("filters.", FiltersBlock)]
    keys = {prefix + name for prefix, block in blocks for name in block.model_fields}
    listed = set(" ".join([*HASHED_OTHERWISE.values(), *NO_MATTER.values()]).split())
    same = piece_key(source, UNIT, "", "")
    assert [key for key in keys - listed if piece_key(with_other(source, key), UNIT, "", "") == same] == []
    assert set(TrainTokenizerBlock.model_fields) == {"vocab_size", "sample_chars"}  # as `tokenizer_key` has
    assert set(SelectBlock.model_fields) == {"like", "keep"}  # as `classifier_key` has


def test_how_a_source_is_read_is_in_the_keys_of_pieces_and_of_what_is_fitted(source):
    others = [
        with_other(source, "dataset.backend"),
        replace(source, ends_at_bad_file=True),
        replace(source, seed=1),
        with_other(source, "filters.secrets"),
    ]
    assert len({piece_key(each, UNIT, "", "") for each in (source, *others)}) == 5
    others += [replace(source, unit_bytes=1), with_other(source, "dataset.split")]
    assert len({tokenizer_key(TrainTokenizerBlock(), [each]) for each in (source, *others)}) == 7


def test_one_file_read_as_csv_and_as_tsv_gives_each_its_own_text(tmp_path):
    (tmp_path / "both.txt").write_text("a,text,b\ttext\n1,comma,2\ttab\n")
    tokenizer = build_mixture(project(tmp_path)).location
    for backend, text in (("csv", "comma"), ("tsv", "tab")):
        dataset = f"mixture.sources.web={{share: 1, dataset: {{files: {tmp_path}/both.txt, backend: {backend}}}}}"
        settings = ["mixture.sources.code=null", "mixture.total_tokens=all", "mixture.holdout=0", dataset]
        recipe = project(tmp_path, f"name={backend}", f"mixture.tokenizer.load={tokenizer}", *settings)
        assert Reader(build_mixture(recipe)).trained("web") == [text]


def test_edition_1_finds_what_it_fitted(tmp_path):
    source = Source.of(project(tmp_path).mixture.filled(edition=1), "web")
    dataset, filters = source.block.dataset.filled(split="all"), source.block.filters.filled(secrets=False)
    source = replace(source, block=source.block.filled(dataset=dataset, filters=filters))
    settings = [{"files": [str(tmp_path / "web.jsonl")]}, "text", {}, None, 0, 0.1]
    stored = fingerprint([{"vocab_size": 32768, "sample_chars": 40_000_000}, {"web": settings}])[:16]
    assert tokenizer_key(TrainTokenizerBlock(), [source]) == stored
