"""Parquet's columns, damage and limits, and rows too large to convert at once."""

import io
import random
import subprocess
import sys
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import repositories, texts

from benchmarks.services.hub import parquet_bytes, stack_file
from tokenloom import DatasetFactory
from tokenloom.configs.blocks import DatasetBlock
from tokenloom.errors import DataError
from tokenloom.storage.mixtures import Unit
from tokenloom.tasks.data import parquet
from tokenloom.tasks.data.globs import list_files

STRINGS = st.sampled_from(["", "a", "größe 🙂" * 30]) | st.text(max_size=5)


@pytest.fixture(params=["by Arrow", "by page"])
def either_decoder(request, monkeypatch):
    monkeypatch.setattr(parquet, "PAGED_BYTES", 0 if request.param == "by page" else 2**40)


def records(path, columns=None):
    (file,) = list_files([str(path)])
    return [
        record
        for _, record in parquet.ParquetReader(DatasetBlock(files=path)).records(Unit(file, 0, file.size), columns)
    ]


def examples(path, kind="text"):
    return list(DatasetFactory.create_dataset({"mode": "pretrain", "kind": kind, "dataset": {"files": str(path)}}))


def of_one_file(contents):
    """A table of repositories that have one file each."""
    return pa.Table.from_pylist([{"repo_path": "r", "files": [{"file_path": "a", "content": c}]} for c in contents])


@st.composite
def tables(draw):
    """Strings at the top and in a list of structs, with each level required or not."""

    def field(name, kind, values):
        nullable = draw(st.booleans())
        return pa.field(name, kind, nullable), (values | st.none() if nullable else values)

    def struct(parts):
        return [each for each, _ in parts], st.fixed_dictionaries({each.name: values for each, values in parts})

    members = [field("content", pa.string(), STRINGS), field("path", pa.large_string(), STRINGS)]
    members += [field("size", pa.int32(), st.integers(0, 9))] if draw(st.booleans()) else []
    fields, values = struct(members)
    item, items = field("element", pa.struct(fields), values)
    fields, rows = struct([field("text", pa.string(), STRINGS), field("files", pa.list_(item), st.lists(items))])
    return pa.Table.from_pylist(draw(st.lists(rows, max_size=8)) * draw(st.sampled_from([1, 20])), pa.schema(fields))


WRITERS = st.fixed_dictionaries(
    {
        "compression": st.sampled_from(["none", "snappy", "zstd", "gzip", "brotli"]),
        "data_page_version": st.sampled_from(["1.0", "2.0"]),
        "version": st.sampled_from(["1.0", "2.6"]),
        "use_dictionary": st.booleans(),
        "dictionary_pagesize_limit": st.sampled_from([10, 10**6]),
        "data_page_size": st.sampled_from([10, 10**6]),
        "write_batch_size": st.sampled_from([3, 1024]),
        "row_group_size": st.sampled_from([7, 1000]),
        "write_page_checksum": st.booleans(),
    }
)


@settings(max_examples=200)
@given(tables(), WRITERS)
@pytest.mark.slow
def test_pages_decode_to_what_was_written(tmp_path_factory, table, options):
    path = tmp_path_factory.getbasetemp() / "pages.parquet"
    path.write_bytes(parquet_bytes(table, **options))
    with (
        mock.patch.object(parquet, "PAGED_BYTES", 0),
        mock.patch.object(parquet, "column_values", wraps=parquet.column_values) as spy,
    ):
        for name in table.column_names:
            assert records(path, [name]) == table.select([name]).to_pylist()
    assert spy.call_count >= bool(len(table))


@pytest.mark.parametrize(
    "options", [{"compression": "lz4"}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}]
)
def test_a_large_column_in_a_rare_encoding_is_left_to_arrow(tmp_path, monkeypatch, options):
    monkeypatch.setattr(parquet, "PAGED_BYTES", 0)
    table = pa.table({"files": [[{"content": text, "file_path": "a"} for text in texts(9)]]})
    pq.write_table(table, tmp_path / "a.parquet", **options)
    assert records(tmp_path / "a.parquet") == table.to_pylist()


@pytest.mark.usefixtures("either_decoder")
def test_columns_name_members_of_structs_and_lists_and_may_be_absent(tmp_path):
    (path := tmp_path / "a.parquet").write_bytes(stack_file({"org/a": {"a.py": "pass"}}))
    columns = ["repo_path", "files.language", "files.detected_licenses", "github_metadata.stars", "absent", "absent.x"]
    assert records(path, columns) == [
        {
            "repo_path": "org/a",
            "github_metadata": {"stars": 5},
            "files": [{"language": "Python", "detected_licenses": ["MIT"]}],
        }
    ]
    assert records(path) == pq.read_table(path).to_pylist()


def test_columns_are_found_behind_maps_and_nested_lists(tmp_path):
    table = pa.table({"map": pa.array([[("k", [1])]], pa.map_(pa.string(), pa.list_(pa.int8()))), "deep": [[[1]]]})
    pq.write_table(table.append_column("text", [["x"]]), tmp_path / "a.parquet")
    assert records(tmp_path / "a.parquet", ["text"]) == [{"text": "x"}]


@pytest.mark.parametrize(
    ("kind", "record", "message"),
    [
        ("text", {"body": "x", "id": 1}, r"`text` \(it has body, id\)"),
        (
            "repository",
            {"repo_path": "a", "files": [{"file_path": "b", "code": "c"}]},
            r"`content` \(it has file_path, code\)",
        ),
    ],
)
def test_a_missing_column_is_named_with_those_that_are_there(tmp_path, kind, record, message):
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    with pytest.raises(DataError, match=f"a.parquet, row 1: there is no field {message}"):
        examples(tmp_path / "a.parquet", kind)


@pytest.mark.usefixtures("either_decoder")
def test_a_flipped_bit_is_named_by_its_row_where_pages_have_checksums(tmp_path):
    data = parquet_bytes(of_one_file(texts(30)), row_group_size=10, compression="none", write_page_checksum=True)
    (tmp_path / "a.parquet").write_bytes(data.replace(b"Page 23.", b"Page 22."))
    with pytest.raises(DataError, match=r"a.parquet, row 21: the file is damaged here or further on \(.*checksum"):
        examples(tmp_path / "a.parquet", "repository")


@pytest.mark.usefixtures("either_decoder")
def test_damage_anywhere_is_either_harmless_or_named(tmp_path):
    sound, draw, named = stack_file(repositories(8), group_rows=100, write_statistics=False), random.Random(0), []
    for _ in range(400):
        data = bytearray(sound)
        data[draw.randrange(len(data))] = draw.randrange(256)
        (tmp_path / "a.parquet").write_bytes(data)
        try:
            examples(tmp_path / "a.parquet", "repository")
        except DataError as error:
            named.append(str(error))
    assert len(named) > 40
    assert all(message.startswith(f"{tmp_path}/a.parquet") for message in named)


@pytest.mark.usefixtures("either_decoder")
def test_a_text_past_the_limit_is_named_by_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_RECORD_BYTES", 1000)
    pq.write_table(of_one_file(["x" * 900] * 12 + ["x" * 1001, "x"]), tmp_path / "a.parquet", row_group_size=10)
    with pytest.raises(DataError, match=r"a.parquet, row 13: .* over the limit of 1,000"):
        examples(tmp_path / "a.parquet", "repository")


def test_a_repository_past_the_limit_is_refused_though_a_dictionary_hides_its_size(tmp_path):
    count = parquet.PAGED_MEMBERS
    content = pa.DictionaryArray.from_arrays([0] * count, ["x" * 10**6])
    files = pa.ListArray.from_arrays(
        [0, 1, count], pa.StructArray.from_arrays([content, [""] * count], ["content", "file_path"])
    )
    pq.write_table(pa.table({"files": files}), tmp_path / "a.parquet")
    with pytest.raises(
        ValueError, match="`files` holds 9,999,000,000 bytes, over the limit of 2,000,000,000"
    ) as raised:
        records(tmp_path / "a.parquet")
    assert raised.value.position == 1


@pytest.mark.parametrize(
    ("where", "rows", "read"),
    [
        ({"n": {"min": 3, "max": 4}}, "34", 4),
        ({"n": [0, "7", "x"]}, "07", 4),
        ({"kind": "b"}, "34567", 6),
        ({"spelt": {"min": 9}}, "4567", 8),
        ({"meta.n": 5, "kind": "b"}, "5", 2),
    ],
)
def test_row_groups_that_cannot_match_are_counted_and_not_read(tmp_path, monkeypatch, where, rows, read):
    table = [{"text": f"{n}", "n": n, "kind": "ab"[n > 2], "spelt": f"{n + 5}", "meta": {"n": n}} for n in range(8)]
    pq.write_table(pa.Table.from_pylist(table), tmp_path / "a.parquet", row_group_size=2)
    monkeypatch.setattr(parquet, "to_records", spy := mock.Mock(wraps=parquet.to_records))
    found = DatasetFactory.create_dataset({"mode": "pretrain", "dataset": {"files": tmp_path, "where": where}})
    assert "".join(f"{position}" for _, position, each in found.placed() if each.text == f"{position}") == rows
    assert (found.skipped.total(), sum(len(call.args[0]) for call in spy.call_args_list)) == (8 - len(rows), read)
    assert records(tmp_path / "a.parquet", ()) == [{}] * 8


def test_a_large_list_is_a_sequence_like_any_other(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "PAGED_BYTES", 0)
    monkeypatch.setattr(parquet, "LAZY_BYTES", 100)
    (tmp_path / "a.parquet").write_bytes(data := stack_file({"org/a": {f"{n}.py": "é" * 99 * n for n in range(5)}}))
    files, wanted = records(tmp_path / "a.parquet")[0]["files"], pq.read_table(io.BytesIO(data))["files"][0].as_py()
    assert not isinstance(files, list)
    assert (len(files), list(files), files[-1], files[1:4:2]) == (5, wanted, wanted[-1], wanted[1:4:2])


def test_a_large_repository_is_held_in_memory_about_once(tmp_path):
    script = """
import psutil, sys
from tokenloom.configs.blocks import DatasetBlock
from tokenloom.storage.mixtures import Unit
from tokenloom.tasks.data import globs, parquet
(file,), before = globs.list_files(sys.argv[1:]), psutil.Process().memory_info().rss
((_, record),) = parquet.ParquetReader(DatasetBlock(files="a")).records(Unit(file, 0, file.size), None)
print(sum(len(each["content"]) for each in record["files"]), psutil.Process().memory_info().rss - before)
"""
    contents = [{"file_path": "a", "content": f"{number:05d}🙂" + "x" * 19_994} for number in range(5000)]
    pq.write_table(pa.Table.from_pylist([{"files": contents}]), tmp_path / "a.parquet")
    characters, held = map(int, subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.parquet"]).split())
    assert characters == 10**8
    assert held < 1.6 * 10**8
