"""`trace`, `preview` and the report, against what the shards themselves hold."""

import itertools
import json
import re
from collections import Counter

import pytest
from support import build_mixture, cli, project, read_rows, repositories, stream_of, texts, write_jsonl
from undo import Reader, undo_repository

from tokenloom.tasks.mixture.trace import Tracer
from tokenloom.tasks.reports.preview import preview_of
from tokenloom.tasks.stages.registry import stage_of

MARKUP = "![x](//x) | <b>"
SETTINGS = [
    "mixture.total_tokens=26001",
    "mixture.sources.code.epochs=3",
    "mixture.sources.web.filters.drop_duplicates=true",
]
FLAGS = [f"--set={each}" for each in SETTINGS]
PAGES = {f"https://example.org/{number}": text for number, text in enumerate(text for text in texts() for _ in "ab")}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    home = tmp_path_factory.mktemp("audit")
    recipe = project(home, *SETTINGS)
    pages = [
        {"url": url, "text": text, "language": MARKUP if "Page 1" in text else "en"} for url, text in PAGES.items()
    ]
    write_jsonl(home / "web.jsonl", pages)
    folder = build_mixture(recipe)
    return home / "recipe.yaml", Reader(folder), Tracer(folder, recipe.mixture, folder.plan())


def test_every_row_leads_to_the_documents_and_files_that_it_holds(built):
    _, reader, tracer = built
    rows, order = read_rows(reader.folder.location), {name: reader.trained(name) for name in ("code", "web")}
    streams = {name: stream_of(rows, name) for name in order}
    end, names = streams["code"][0], list(repositories())
    for number, row in enumerate(rows):
        traced, before = tracer.row(number), streams[row["source"]][1 : row["offset"] + 1].count(end)
        supervised = row["input_ids"][1:]
        edges = sorted({0, *(at + 1 for at, token in enumerate(supervised) if token == end), len(supervised)})
        assert [each.tokens for each in traced.documents] == [b - a for a, b in itertools.pairwise(edges)]
        for found, text in zip(traced.documents, order[row["source"]][before:], strict=False):
            if row["source"] == "web":
                assert PAGES[found.name] == text
                assert found.place == f"line {list(PAGES).index(found.name) + 1}"
            else:
                name, files = undo_repository(text)
                assert (found.name, found.place) == (name, f"row {names.index(name) + 1}")
                assert set(found.paths) <= set(files)
        opened = re.findall(r"<\|file_sep\|>(src/m\d\.py)\n", reader.tokenizer.decode(supervised, False))
        assert set(opened) <= {path for each in traced.documents for path in each.paths}


@pytest.mark.slow
def test_every_document_leads_to_exactly_its_rows_or_says_why_it_has_none(built):
    _, reader, tracer = built
    rows, tokens = {}, Counter()
    for number in range(reader.folder.manifest().rows):
        for each in tracer.row(number).documents:
            rows.setdefault(each.name, set()).add(number)
            tokens[each.name] += each.tokens
    found = [each for name in [*repositories(), *PAGES] for each in tracer.document(name)]
    assert {each.name: set(each.rows) for each in found if each.fate == "trained"} == rows
    assert {each.name: each.tokens for each in found if each.rows} == tokens
    assert {each.fate for each in found} == {"trained", "held out", "duplicate", "past the quota"}
    held_out = {PAGES[each.name] for each in found if (each.source, each.fate) == ("web", "held out")}
    assert held_out == set(reader.held_out("web"))


def test_trace_goes_from_a_step_to_a_document_and_back(built):
    path, *_ = built
    rows = json.loads(cli("trace", path, *FLAGS, "--step", 2, "--json"))["rows"]
    assert [row["row"] for row in rows] == list(range(16, 24))
    name = rows[2]["documents"][0]["name"]
    assert name in cli("trace", path, *FLAGS, "--row", 18)
    (back,) = json.loads(cli("trace", path, *FLAGS, "--document", name, "--json"))["documents"]
    assert 18 in back["rows"] and 2 in back["steps"]
    assert "from 0 to 67" in cli("trace", path, *FLAGS, "--step", 68, status=2)
    assert "exactly one of" in cli("trace", path, *FLAGS, status=2)
    assert "other settings" in cli("trace", path, "--row", 0, status=2)


def test_the_report_counts_languages_and_spans_as_the_shards_hold_them(built):
    _, reader, _ = built
    folder, rows = reader.folder, read_rows(reader.folder.location)
    code, web = folder.manifest().sources.values()
    marked = sum(len(reader.tokenizer.encode(text).ids) for text in reader.trained("web") if "Page 1" in text)
    assert 0 <= web.languages[MARKUP] - marked < 200  # the quota may cut one more
    assert set(code.languages) == {"Python"}

    def spans(ids):
        """Each control token as a letter, so that a whole span reads SPUM and ends at the next S or E."""
        letters = {"file_sep": "S", "fim_prefix": "P", "fim_suffix": "U", "fim_middle": "M", "endoftext": "E"}
        return "".join(letters.get(reader.special_tokens.get(token, "").strip("<|>"), ".") for token in ids)

    found = list(re.finditer(r"S\.*P\.*U\.*M\.*", spans(stream_of(rows, "code"))))
    inside = sum(each.start() // 48 * 48 + 49 >= each.end() for each in found)
    assert code.fim_spans - len(found) in (0, 1) and code.fim_spans_in_one_row - inside in (0, 1)
    assert 0 < inside < len(found)

    report = folder.store.read(folder.report_key).decode()
    assert f"{code.fim_spans_in_one_row / code.fim_spans:.1%} of its" in report
    assert "| code | 75.00% | 19,501 | 19,501 |" in report and "| duplicate |" in report
    assert r"| \!\[x\](//x) \| \<b\> |" in report


def test_preview_shows_the_stored_rows(built):
    path, reader, _ = built
    shown = [json.loads(line) for line in cli("preview", path, "pretrain", *FLAGS, "--limit=3", "--json").splitlines()]
    assert shown == [
        {
            "text": reader.tokenizer.decode(ids[:1], False) + reader.tokenizer.decode(ids[1:], False),
            "supervised": [reader.tokenizer.decode(ids[1:], False)],
        }
        for ids in (row["input_ids"] for row in read_rows(reader.folder.location)[:3])
    ]


def test_preview_needs_no_store_for_any_stage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(
        "chats.jsonl", [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]}]
    )
    write_jsonl("problems.jsonl", [{"text": "Write f()", "test_list": ["assert f()"]}])
    recipe = project(
        tmp_path, "sft.dataset.files=chats.jsonl", "rl={dataset: {files: problems.jsonl}, max_new_tokens: 4}"
    )
    rows = list(itertools.islice(preview_of(stage_of(recipe, "mixture")).examples, 4))
    assert [row.label.split(",")[0] for row in rows] == ["code", "code", "web", "code"]
    assert rows[0].stretches[0] == ("<|endoftext|>", False) and rows[0].stretches[1][0].startswith("<|repo_name|>org/")
    assert [
        text for text, supervised in next(preview_of(stage_of(recipe, "sft")).examples).stretches if supervised
    ] == ["Yo<|im_end|>"]
    assert next(preview_of(stage_of(recipe, "rl")).examples).stretches == [
        ("<|endoftext|><|im_start|>user\nWrite f()<|im_end|>\n<|im_start|>assistant\n", False)
    ]
    assert not (tmp_path / "store").exists()


def test_preview_survives_a_terminal_that_shows_only_ascii(tmp_path):
    project(tmp_path)
    shown = cli("preview", "recipe.yaml", "mixture", "--limit", 12, cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert "gr\\xf6\\xdfe" in shown
