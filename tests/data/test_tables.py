"""CSV, TSV and Arrow files, and splits among files."""

import csv
import io

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from datasets.data_files import SPLIT_KEYWORDS
from support import build_mixture, exact_digest, project, texts, write_jsonl

from tokenloom import DatasetFactory
from tokenloom.errors import DataError
from tokenloom.storage.mixtures import Unit
from tokenloom.tasks.data import globs, jsonl
from tokenloom.tasks.mixture.sources import Source

PAIRS = [('Say "NA", twice;\r\nthen\tstop', "007"), ("größe 🙂", "NA")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]


def pairs(files, **block):
    found = DatasetFactory.create_dataset({"mode": "sft", "dataset": {"files": str(files), **block}})
    return [tuple(turn.content for turn in each) for each in found]


@pytest.mark.parametrize(
    ("name", "separator", "encoding", "line_end"),
    [
        ("a.csv", ",", "utf-8", "\n"),
        ("a.CSV", ";", "utf-8-sig", "\r\n"),
        ("a.tsv", "\t", "utf-16", "\r\n"),
        ("a.csv.gz", ",", "utf-8", "\r"),
    ],
)
def test_a_table_reads_alike_however_a_spreadsheet_saved_it(tmp_path, name, separator, encoding, line_end):
    rows = [[], ["", "Prompt", " completion"], *([at, *pair] for at, pair in enumerate(PAIRS)), ["", "", ""]]
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=line_end).writerows(rows)
    with pa.output_stream(tmp_path / name) as file:
        file.write(text.getvalue().encode(encoding))
    assert pairs(tmp_path / name) == pairs(tmp_path) == PAIRS


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (b"c,d,e\n", "line 4: it has 3 cells, and the header 2"),
        (b'"c,d\ne,f\n', "line 4: this row cannot be read: unexpected end of data"),
        (b"c,\n", "line 4: `completion` is null"),
        (b"caf\xe9,d\n", "line 1: .*with its text in UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, rest, cause):
    (tmp_path / "a.csv").write_bytes(b'prompt,completion\n"a\nb",c\n' + rest)
    with pytest.raises(DataError, match=f"a.csv, {cause}"):
        pairs(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nprompt;completion\na,1;b",
        '"sep=|"\r\nChats|\r\nprompt|completion\r\na,1|b',
        'Conversations\nprompt,completion\n"a,1",b',
        'Chats,,\n,,\n,Prompt,Completion\n0,"a,1",b',
        "Chats, as of May, by me\n# 1 row\nprompt;completion\na,1;b",
        'Saved by:,me\n\nprompt,completion\n"a,1",b',
    ],
)
def test_a_line_that_names_the_separator_and_a_title_are_passed_over(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, "utf-8-sig", newline="")
    assert pairs(tmp_path) == [("a,1", "b")]


def cells(path, text, **block):
    path.write_text(text)
    return [each.text for each in reader(str(path), "pretrain", **block).open()]


def test_the_header_is_found_by_mapped_names_and_a_cell_of_data_is_not_taken_for_it(tmp_path):
    path = tmp_path / "a.csv"
    assert cells(path, "Pages\nbody\none, two\ntext\n", columns={"text": "body"}) == ["one, two", "text"]
    with pytest.raises(DataError, match=r"line 2: .*it has kind, body"):
        cells(path, "kind,body\ntext,one\ncode,two\n")
    with pytest.raises(DataError, match=r"line 5: it has 3 cells"):
        cells(path, "sep=,\nPages\nid,text\n1,one\n2,two,three\n")


@pytest.mark.parametrize("last", ['"a" + b', 'print("a")', '"unclosed', '"quoted"'])
def test_quotes_in_tsv_are_text_unless_the_file_shows_that_it_is_quoted(tmp_path, last):
    path, wanted = tmp_path / "a.tsv", ['"""Doc."""', last]
    assert cells(path, "".join(f"1\t{cell}\n" for cell in ["text", *wanted])) == wanted
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        csv.writer(text := io.StringIO(), "excel-tab", quoting=quoting).writerows(enumerate(["text", *wanted]))
        assert cells(path, text.getvalue()) == wanted
    assert cells(path, 'text\n"""Doc."""\n', edition=1) == ['"Doc."']


def test_a_line_past_the_limit_is_refused_before_its_end_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_RECORD_BYTES", 100)
    (tmp_path / "a.csv").write_bytes(b"prompt,completion\n" + b"a," * 10**5 + b"\xff")
    with pytest.raises(DataError, match="line 2: this line is over the limit of 100 bytes"):
        pairs(tmp_path)


def test_a_map_in_parquet_is_an_object(tmp_path):
    turns = [[("role", "user"), ("content", "a")], [("role", "assistant"), ("content", "b")]]
    column = pa.array([turns], pa.list_(pa.map_(pa.string(), pa.string())))
    pyarrow.parquet.write_table(pa.table({"messages": column}), tmp_path / "a.parquet")
    assert pairs(tmp_path) == [("a", "b")]


def test_a_space_after_the_comma_belongs_to_the_cell_unless_the_header_has_one_too(tmp_path):
    for space, answer in (("", " b"), (" ", "b")):
        (tmp_path / "a.csv").write_text(f"prompt,{space}completion\na, b")
        assert pairs(tmp_path) == [("a", answer)]


def test_a_score_may_have_a_decimal_comma_unless_that_may_mark_thousands(tmp_path):
    (tmp_path / "a.csv").write_text("text;Score\na;3,5\nb;2,500")
    found = reader(str(tmp_path), "pretrain").open().reader
    (file,) = found.files()
    assert [record["Score"] for _, record in found.records(Unit(file, 0, file.size), None)] == [3.5, "2,500"]


def test_a_mixture_takes_a_table_and_filters_by_its_scores(tmp_path):
    with (tmp_path / "web.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "score"), *((text, at % 10) for at, text in enumerate(texts()))])
    given = f"mixture.sources.web={{share: 0.25, dataset: {{files: {tmp_path}/web.csv}}, filters: {{min_score: 1}}}}"
    recipe = project(tmp_path, given)
    assert build_mixture(recipe).manifest().sources["web"].skipped == {"score": 15}
    exact_digest(recipe)


def test_a_folder_from_save_to_disk_is_read_without_its_notes_and_caches(tmp_path):
    splits = {"train": RECORDS, "train_more": RECORDS[:1], "test": RECORDS[1:]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_list(each) for name, each in splits.items()})
    saved.save_to_disk(tmp_path, num_shards={"train": 2})
    datasets.load_from_disk(tmp_path).map(lambda record: {"prompt": "changed"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert (
        pairs(tmp_path / "train") == pairs(tmp_path, split="train") == pairs(tmp_path / "train", split="train") == PAIRS
    )
    assert (pairs(tmp_path, split="train_more"), pairs(tmp_path, split="test")) == (PAIRS[:1], PAIRS[1:])


def test_a_damaged_arrow_file_is_named(tmp_path):
    pyarrow.feather.write_feather(pa.Table.from_pylist(RECORDS), path := tmp_path / "a.feather")
    assert pairs(path) == PAIRS
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"a.feather, row 1: the file is damaged"):
        pairs(path)


def write_named(folder, names):
    """Writes files whose one record has the file's name as its question."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / name, [{"question": f"{name:40}", "answer": "1"}])


def reader(files, mode="sft", default="train", kind="text", **block):
    config = {"mode": mode, "kind": kind, "dataset": {"files": files, **block}}
    return DatasetFactory.readers(config, default)[""]


@pytest.mark.parametrize(
    ("names", "glob", "train", "test"),
    [
        ("train.jsonl validation.jsonl test.jsonl extra.jsonl", "", "train.jsonl", "test.jsonl"),
        ("my_training/1.jsonl d/eval-00000-of-00001.jsonl", "**", "my_training/1.jsonl", "d/eval-00000-of-00001.jsonl"),
        ("train/unit_test.jsonl test/training_log.jsonl", "", "train/unit_test.jsonl", "test/training_log.jsonl"),
        ("a.jsonl latest.jsonl", "*.jsonl", "a.jsonl latest.jsonl", "a.jsonl latest.jsonl"),
        ("a.jsonl training_notes.jsonl", "", "a.jsonl training_notes.jsonl", None),
        ("split=train/0.jsonl split=test/0.jsonl", "", "split=train/0.jsonl", "split=test/0.jsonl"),
        ("a.jsonl dev.jsonl", "", None, None),
        ("test.jsonl", "", None, "test.jsonl"),
        ("train.jsonl test.jsonl a.jsonl b.jsonl", "", None, None),
        ("train.jsonl dev.jsonl", "dev.jsonl", "dev.jsonl", "dev.jsonl"),
        ("train-1.jsonl dev-1.jsonl", "dev*", "dev-1.jsonl", "dev-1.jsonl"),
        ("train/a.jsonl dev/b.jsonl", "dev", "b.jsonl", "b.jsonl"),
    ],
)
def test_where_names_show_splits_train_is_trained_on_and_test_is_scored(tmp_path, names, glob, train, test):
    write_named(folder := tmp_path / "test", names)
    for default, wanted in (("train", train), ("test", test)):
        found = reader(f"{folder}/{glob}", default=default).open()
        if wanted:
            assert [file.name for file in found.files()] == wanted.split()
        else:
            with pytest.raises(DataError, match=r"show splits.*`dataset.split`"):
                found.files()


def test_other_splits_are_named_and_are_read_if_asked_for(tmp_path):
    write_named(tmp_path, "train.jsonl test.jsonl")
    files = str(tmp_path)
    assert reader(files).left_out() == ["1 file will not be read: test.jsonl. To read every split, set `split: all`."]
    compared = [reader(files, "pretrain", kind=kind) for kind in ("fields", "examples")]
    for each in (reader(files, split="all"), reader([files, f"{files}/test.jsonl"]), *compared):
        assert (len(list(each.open())), each.left_out()) == (2, [])
    assert pairs(files, split="test") == [(f"{'test.jsonl':40}", "1")]
    with pytest.raises(DataError, match="No file is named for the split validation"):
        pairs(files, split="validation")


def test_a_readme_that_is_kept_from_a_reader_class_is_named_and_is_read_if_asked_for(tmp_path):
    for name in ("a.log", "README.md"):
        (tmp_path / name).write_text("text")
    (tmp_path / ".own.py").write_text("def Own(config): yield {'text': 'a'}")
    own = {"class": f"{tmp_path}/.own.py:Own"}
    (warning,) = reader(str(tmp_path), "pretrain", **own).left_out()
    assert "README.md" in warning
    both = reader([str(tmp_path), f"{tmp_path}/README.md"], "pretrain", **own)
    assert (len(list(both.open())), both.left_out()) == (2, [])


def test_splits_have_the_words_that_datasets_gives_them():
    assert {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words} == globs._SPLITS


def test_every_file_is_read_whatever_its_format_and_one_that_is_no_data_stops_the_run(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", RECORDS)
    (tmp_path / "b.csv").write_text("A title,\nprompt,completion\nx,y")
    pyarrow.parquet.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "c.parquet")
    assert pairs(tmp_path) == [*PAIRS, ("x", "y"), *PAIRS]
    (tmp_path / "notes.tsv").write_text("x\ty\n1\t2")
    with pytest.raises(DataError, match=r"notes.tsv, line 2: .* leave it out of `dataset.files`"):
        pairs(tmp_path)


def test_a_mixture_finds_a_table_of_notes_before_any_work(tmp_path):
    (tmp_path / "data").mkdir()
    write_jsonl(tmp_path / "data/a.jsonl", [{"text": text} for text in texts(2000)])
    (tmp_path / "data/sizes.csv").write_text("file,rows\na.jsonl,2000")
    source = Source.of(project(tmp_path, f"mixture.sources.web.dataset.files={tmp_path}/data").mixture, "web")
    with pytest.raises(DataError, match=r"sizes.csv, line 2: .* leave it out of `dataset.files`"):
        source.check_first_record()


def test_a_stage_that_a_release_started_keeps_its_files_and_their_digest(tmp_path):
    alone = reader(str(write_jsonl(tmp_path / "a.jsonl", RECORDS)))
    (tmp_path / "b.csv").write_text("prompt,completion\nx,y")
    old = reader(str(tmp_path), edition=1)
    assert (old.open().files(), old.digest()) == (alone.open().files(), alone.digest())


def test_a_long_zstd_window_is_named_as_the_cause(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", RECORDS).read_bytes()
    header = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3])  # no size, and a window of 2 ** 31
    (tmp_path / "a.jsonl.zst").write_bytes(header + (len(data) << 3 | 1).to_bytes(3, "little") + data)
    with pytest.raises(DataError, match=r"a.jsonl.zst.*window is over 128 MB.*--long=31"):
        pairs(tmp_path / "a.jsonl.zst")
