import gzip
import json

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import texts, write_jsonl

from tokenloom import DatasetFactory
from tokenloom.errors import DataError
from tokenloom.tasks.data import jsonl
from tokenloom.tasks.data.conversations import Turn
from tokenloom.tasks.data.texts import Text

PAGES = [{"id": str(number), "text": f"{text}\u2028\x85"} for number, text in enumerate(texts(30))]
LINES = "".join(json.dumps(page, ensure_ascii=False) + "\n" for page in PAGES)
CHAT = {"messages": [{"role": "User", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
PROBLEM = {"task_id": 1, "text": "Add one.", "test_list": ["assert inc(1) == 2"]}


def dataset(files, mode="pretrain", **more):
    return DatasetFactory.create_dataset({"mode": mode, "dataset": {"files": str(files)}, **more})


def by_units(found, unit_bytes):
    return [
        each for file in found.files() for unit in found.units(file, unit_bytes) for _, each in found.examples(unit)
    ]


def test_roles_match_in_any_case_and_a_problem_tells_its_functions_name(tmp_path):
    assert list(dataset(write_jsonl(tmp_path / "a.jsonl", [CHAT]), "sft")) == [
        (Turn("user", "Hi"), Turn("assistant", "Hello"))
    ]
    (problem,) = dataset(write_jsonl(tmp_path / "a.jsonl", [PROBLEM]), "rl")
    assert problem.statement == "Add one.\nYour code should pass this test:\nassert inc(1) == 2"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", LINES.rstrip().encode()),
        ("a.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl", LINES.replace("\n", "\r\n").encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode("utf-8-sig"))),
        ("a.jsonl.zst", pa.compress(LINES.encode(), "zstd", asbytes=True)),
        ("a.jsonl", json.dumps(PAGES, indent=2).encode()),
        ("a.json", json.dumps(PAGES).encode("utf-16")),
        ("a [1].json", LINES.encode()),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("unit_bytes", [1, 97, 10**9])
def test_json_as_people_save_it_gives_each_record_once_however_it_is_cut(tmp_path, name, data, unit_bytes):
    (tmp_path / name).write_bytes(data)
    found, wanted = dataset(tmp_path / name), [Text(*page.values()) for page in PAGES]
    assert list(found) == wanted
    assert sorted(by_units(found, max(unit_bytes, len(data) // 400)), key=lambda text: int(text.name)) == wanted


@pytest.mark.parametrize(("codec", "name", "count"), [("gzip", "a.jsonl.gz", 4), ("zstd", "a.jsonl.zst", 16)])
def test_a_large_compressed_file_spreads_evenly_over_units_that_know_their_lines(tmp_path, codec, name, count):
    lines = "".join(json.dumps({"id": number, "text": text}) + "\n" for number, text in enumerate(texts(2000), 1))
    halves = lines[:99_999].encode(), lines[99_999:].encode()  # as `cat` joins two compressed files
    (tmp_path / name).write_bytes(b"".join(pa.compress(half, codec, asbytes=True) for half in halves))
    found = dataset(tmp_path / name)
    (file,) = found.files()
    assert len(found.units(file, file.size // 7)) == 1
    shares = {unit: list(found.examples(unit)) for unit in found.units(file, 100)}
    assert len(shares) == count
    assert sum(map(len, shares.values())) == 2000
    assert max(map(len, shares.values())) < 1.4 * 2000 / count
    assert all(found.reader.place(unit, share[-1][0]) == f"line {share[-1][1].name}" for unit, share in shares.items())


@pytest.mark.parametrize("unit_bytes", [100, 3000, 10**9])
def test_parquet_gives_each_row_once_however_it_is_cut(tmp_path, unit_bytes):
    pq.write_table(pa.Table.from_pylist(PAGES), tmp_path / "a.parquet", row_group_size=4)
    assert by_units(dataset(tmp_path / "a.parquet"), unit_bytes) == [Text(*page.values()) for page in PAGES]


def test_files_on_s3_read_like_local_ones(bucket):
    fsspec.filesystem("s3").pipe(f"{bucket}/deep/a.jsonl", LINES.encode())
    assert by_units(dataset(f"{bucket}/**/*.jsonl"), 1000) == [Text(*page.values()) for page in PAGES]


def test_a_folder_stands_for_its_data_files_and_a_link_for_its_target(tmp_path):
    (tmp_path / "data/deep").mkdir(parents=True)
    write_jsonl(tmp_path / "data/deep/a.jsonl", PAGES[:1])
    (tmp_path / "data/b.jsonl").symlink_to(write_jsonl(tmp_path / "outside.jsonl", PAGES[1:]))
    (tmp_path / "data/README.md").write_text("about")
    (tmp_path / "data/._a.jsonl").write_text("\0")
    assert [file.name for file in dataset(tmp_path / "data").files()] == ["b.jsonl", "deep/a.jsonl"]
    assert len(by_units(dataset(tmp_path / "data"), 1000)) == len(PAGES)


@pytest.mark.parametrize(
    ("mode", "line", "message"),
    [
        ("pretrain", '{"text": "cut', "this is not valid JSON"),
        ("pretrain", '{"text": "\\ud800"}', "there is a lone surrogate escape"),
        ("pretrain", '{"text": "a\\udc00b"}', "there is a lone surrogate escape"),
        ("pretrain", '{"text": "\\ud83d\\u0041"}', "there is a lone surrogate escape"),
        ("pretrain", '{"text": "\\ud83d\\n"}', "there is a lone surrogate escape"),
        ("pretrain", '{"text": "C:\\users"}', "this is not valid JSON: invalid escape"),
        ("pretrain", '"text"', "this is not a JSON object"),
        ("pretrain", '{"body": "x"}', "there is no field `text` (it has body)"),
        ("pretrain", '{"text": 5}', "`text` should be text, not int"),
        ("sft", '{"messages": [{"role": "user", "content": "x"}]}', "the conversation has no assistant turn"),
        ("sft", '{"messages": [{"role": "bot", "content": "x"}]}', "the role 'bot' is unknown"),
        ("rl", '{"text": "x", "test_list": ["assert ("]}', "its tests cannot be used"),
        (
            "rl",
            '{"text": "x", "test_list": ["assert f()"], "test_imports": [1]}',
            "its tests cannot be used: `test_imports` should be text or a list of lines",
        ),
        ("rl", '{"text": "x", "test_list": []}', "its tests cannot be used"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line_in_whichever_unit(tmp_path, mode, line, message):
    good = json.dumps({"pretrain": PAGES[0], "sft": CHAT, "rl": PROBLEM}[mode])
    (tmp_path / "a.jsonl").write_text(f"{good}\n\n" * 10 + f"{line}\n{good}\n")
    with pytest.raises(DataError) as raised:
        by_units(dataset(tmp_path / "a.jsonl", mode), 1000)
    assert f"{tmp_path}/a.jsonl, line 21: {message}" in str(raised.value)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.parquet", b"PAR1 cut", " cannot be read"),
        ("a.parquet", b"", " cannot be read"),
        ("a.parquet", LINES.encode(), " cannot be read"),
        ("a.jsonl.gz", LINES.encode(), " cannot be read"),
        (
            "a.jsonl.gz",
            gzip.compress(LINES.encode() * 400)[:-99],
            r", line \d{4,}: the file is damaged here or further",
        ),
        ("a.jsonl", b'\n{"text": "caf\xe9"}', ", line 2: the text near column 1[45] is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\r{"text": "b"}\r', ", line 1: .* bare carriage return"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", ", line 1: .* `git lfs pull`"),
        ("a.jsonl", b'```json\n{"text": "a"}\n```', ", line 1: .* Remove comments and Markdown fences"),
        ("a.json", b'// pages\n[{"text": "a"}]', ", line 1: .* Remove comments"),
        (
            "a.json",
            b'[{"text": "a"},\n{"text": "\\ud800"}]',
            r", line 2 \(record 2\): there is a lone surrogate escape",
        ),
    ],
    ids=range(11),
)
def test_an_unreadable_file_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DataError, match=name + message):
        list(dataset(tmp_path / name))


@pytest.mark.parametrize(("name", "encoding"), [("a.jsonl", "utf-8"), ("a.jsonl", "utf-16"), ("a.jsonl.gz", "utf-8")])
def test_a_line_past_the_limit_is_named(tmp_path, monkeypatch, name, encoding):
    monkeypatch.setattr(jsonl, "MAX_RECORD_BYTES", 50)
    data = ('{"text": "short"}\n' * 9 + LINES).encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    with pytest.raises(DataError, match=f"{name}, line 10: this line is over the limit of 50 bytes"):
        by_units(dataset(tmp_path / name), 40)


def test_a_place_far_into_a_file_is_named_without_counting_the_lines_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "_COUNTED_BYTES", 10)
    (tmp_path / "a.jsonl").write_text('{"text": "short"}\n' * 3 + '{"text": 12345  }\n')
    with pytest.raises(DataError, match="line 2 of those that start from byte 36 on: `text` should be text"):
        by_units(dataset(tmp_path / "a.jsonl"), 36)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        (".home/data", ["a.jsonl"]),
        (".home/**/*.jsonl", ["a.jsonl"]),
        (".home/data/.cache", ["b.jsonl"]),
        (".home/*/.cache/*.jsonl", ["b.jsonl"]),
    ],
)
def test_hidden_folders_are_entered_only_by_name(tmp_path, pattern, names):
    for name in ("a.jsonl", ".cache/b.jsonl", "deep/.ipynb_checkpoints/a-checkpoint.jsonl"):
        (path := tmp_path / ".home/data" / name).parent.mkdir(parents=True)
        write_jsonl(path, PAGES)
    assert [file.name for file in dataset(tmp_path / pattern).files()] == names


@pytest.mark.parametrize(
    ("pattern", "names", "released"),
    [
        ("m/*/*.jsonl", "2025/a 2026/b _old/c", "2025/a _old/c"),
        ("m", "2025/a 2026/b", "2025/_temporary/0/a 2025/a _old/c"),
        ("m/**/*.jsonl", "2025/a 2026/b", "2025/_temporary/0/a 2025/a _old/c"),
        ("m/202?", "2025/a 2026/b", None),
        ("m/*", "2025/a 2026/b", None),
        ("m/_old", "_old/c", "_old/c"),
    ],
)
def test_a_glob_enters_linked_folders_and_a_folder_leaves_out_what_pyarrow_does(tmp_path, pattern, names, released):
    for name in ("m/2025/a", "m/2025/_temporary/0/a", "m/_old/c", "disk/b"):
        (tmp_path / name).parent.mkdir(parents=True)
        write_jsonl(tmp_path / f"{name}.jsonl", PAGES[:1])
    for link, target in (("m/2026", "disk"), ("m/latest", "m/2025"), ("m/2025/up", "m"), ("disk/back", "m")):
        (tmp_path / link).symlink_to(tmp_path / target)

    def listed(**block):
        found = dataset(tmp_path, dataset={"files": f"{tmp_path}/{pattern}", **block})
        return " ".join(file.url.removeprefix(f"{tmp_path}/m/").removesuffix(".jsonl") for file in found.files())

    assert listed() == names
    assert not released or listed(edition=1) == released
    assert "_old/c.jsonl" in next(dataset(tmp_path / "m").reader.left_out())


def test_a_star_that_matches_files_enters_no_folder(tmp_path):
    (tmp_path / "old").mkdir()
    write_jsonl(tmp_path / "old/b.jsonl", PAGES)
    write_jsonl(tmp_path / "a.txt", PAGES)
    for block, name in (({}, "b.jsonl"), ({"backend": "jsonl"}, "a.txt")):
        assert [file.name for file in dataset("", dataset={"files": f"{tmp_path}/*", **block}).files()] == [name]


@pytest.mark.parametrize("limit", [1000, 10**6])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_array_gives_the_same_records_whether_it_is_streamed_or_not(tmp_path, monkeypatch, limit, encoding):
    monkeypatch.setattr(jsonl, "MAX_RECORD_BYTES", limit)
    pages = [{"id": number / 2, "text": f"größe {number}"} for number in range(99)]
    for text in (json.dumps(pages), "".join(json.dumps(page, indent=1) for page in pages)):
        (tmp_path / "a.json").write_text(text, encoding)
        assert [each.fields for each in dataset(tmp_path)] == pages


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"text": "a", "x": NaN},\n{"text" "b"}]', " is not valid JSON: Expecting ':' delimiter: line 2"),
        ('[{"text": "a"},\n{"text": "b"}', " is not valid JSON: Expecting ',' delimiter: line 2"),
        ('[{"text": "a"}]\n[{"text": "b"}]', " is not valid JSON: Expecting value: line 1"),
        ('[{"text": "a"}, [1]', " ends within its array"),
        ("[" * 10**4, " is not valid JSON: maximum recursion"),
        ('{"data": [{"text": "a"}]}', ", line 1: there is no field `text` .*`jq .data FILE`"),
        ("[" + '{"text": "a"},' * 10**4 + "{]", ", record 10001: this is not strict JSON"),
        ('[{"text": "a"}, "' + "a" * 10**6, ", record 2: it has over 100,000 bytes"),
    ],
    ids=range(8),
)
def test_a_broken_array_is_explained(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(jsonl, "MAX_RECORD_BYTES", 10**5)
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(DataError, match=f"a.json{message}"):
        list(dataset(tmp_path))


def test_a_file_that_changed_after_listing_is_refused(tmp_path):
    found = dataset(write_jsonl(tmp_path / "a.jsonl", PAGES))
    (unit,) = found.units(found.files()[0], 10**9)
    write_jsonl(tmp_path / "a.jsonl", PAGES[1:])
    with pytest.raises(DataError, match="changed or vanished"):
        list(found.examples(unit))
