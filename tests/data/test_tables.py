"""CSV, TSV and Arrow files, and splits among files."""

import csv
import io
import re

import datasets
import pyarrow as pa
import pyarrow.feather
import pytest
from support import build_mixture, exact_digest, project, texts, write_jsonl

from tokenloom import DatasetFactory
from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.errors import DataError
from tokenloom.tasks.data.dataset import file_warnings
from tokenloom.tasks.stages.checks import preflight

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


def test_a_space_after_the_comma_belongs_to_the_cell_unless_the_header_has_one_too(tmp_path):
    for space, answer in (("", " b"), (" ", "b")):
        (tmp_path / "a.csv").write_text(f"prompt,{space}completion\na, b")
        assert pairs(tmp_path) == [("a", answer)]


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


@pytest.mark.parametrize(
    ("train", "test"), [("train.jsonl", "test.jsonl"), ("my_training/1.jsonl", "data/eval-00000-of-00001.jsonl")]
)
def test_split_chooses_files_and_without_it_a_run_warns_before_it_starts(tmp_path, capsys, train, test):
    for name, record in zip((train, test), RECORDS, strict=True):
        (path := tmp_path / "test_data" / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(path, [record])
    folder = tmp_path / "test_data"
    assert (pairs(folder, split="train"), pairs(folder, split="test")) == (PAIRS[:1], PAIRS[1:])
    with pytest.raises(DataError, match="No file is named for the split validation"):
        pairs(folder, split="validation")
    for split, warned in (("null", [test]), ("train", [])):
        recipe = project(tmp_path, f"sft={{holdout: 0, dataset: {{files: {folder}, split: {split}}}}}")
        preflight(recipe, recipe.stages)
        assert re.findall(r"Warning: sft.dataset: (\S+) will be trained on", capsys.readouterr().err) == warned


def test_a_table_beside_json_is_left_out_as_it_always_was_but_not_in_silence(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", RECORDS)
    (tmp_path / "notes.csv").write_text("x,y\n1,2")
    assert pairs(tmp_path) == PAIRS
    (warning,) = file_warnings(DatasetBlock(files=str(tmp_path)))
    assert warning.startswith("notes.csv will not be read")
    for folder in "xyz":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "notes.csv").write_text("x,y\n1,2")
    (warning,) = file_warnings(DatasetBlock(files=str(tmp_path)))
    assert warning.startswith("notes.csv, x/notes.csv, y/notes.csv and 1 more will not be read")


def test_a_long_zstd_window_is_named_as_the_cause(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", RECORDS).read_bytes()
    header = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3])  # no size, and a window of 2 ** 31
    (tmp_path / "a.jsonl.zst").write_bytes(header + (len(data) << 3 | 1).to_bytes(3, "little") + data)
    with pytest.raises(DataError, match=r"a.jsonl.zst.*window is over 128 MB.*--long=31"):
        pairs(tmp_path / "a.jsonl.zst")
