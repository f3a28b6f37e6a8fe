"""FIM examples fit the rows and look like an editor's requests, and a started mixture keeps the ones that it had."""

import json
import re
import sysconfig
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import build_mixture, project, write_repositories
from undo import Reader, undo_repository

from tokenloom.tasks.mixture.tokenize import fim_middle
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve

DEFAULTS = ["mixture.sources.code.fim_span_chars=null", "mixture.sources.code.fim_line_rate=null"]


def real_code(home, *more):
    files = {path.name: path.read_text() for path in Path(sysconfig.get_path("stdlib"), "json").glob("*.py")}
    only_code = ["mixture.sources.web=null", "mixture.sources.code.share=1", "mixture.sources.code.fim_rate=1"]
    sizes = ["mixture.total_tokens=all", "mixture.holdout=0", "mixture.tokenizer.train.vocab_size=2048"]
    recipe = project(home, *DEFAULTS, *only_code, *sizes, *more)
    write_repositories(home / "code.parquet", {"json": files, "last": {"a.py": "pass"}})
    return build_mixture(recipe), files


@pytest.mark.parametrize("seq_len", [512, 1024])
def test_most_spans_are_whole_within_a_row_and_most_middles_end_with_a_line(tmp_path, seq_len):
    folder, files = real_code(tmp_path, f"mixture.seq_len={seq_len}")
    source = folder.manifest().sources["code"]
    assert source.fim_spans_in_one_row > 0.6 * source.fim_spans and "FIM" not in str(source.profile.warnings)
    text = next(each for each in Reader(folder).trained("code") if "decoder.py" in each)
    assert undo_repository(text) == ("json", files)
    spans = re.findall("\0fim_suffix\0([^\0]*)\0fim_middle\0([^\0]*)", text)
    lines = [middle.count("\n") + 1 for suffix, middle in spans if suffix.startswith("\n")]
    assert lines.count(1) > 0.2 * len(spans) and len(lines) - lines.count(1) > 0.2 * len(spans)


def test_spans_that_are_too_long_for_the_rows_get_a_warning(tmp_path):
    folder, _ = real_code(tmp_path, "mixture.seq_len=512", "mixture.sources.code.fim_span_chars=2000")
    assert "Lower mixture.sources.code.fim_span_chars" in str(folder.manifest().sources["code"].profile.warnings)


@given(st.text("a \r\n", min_size=1, max_size=40), st.integers(0, 2**64 - 1))
def test_a_middle_of_lines_leaves_its_last_line_break_to_the_suffix(span, seed):
    start, end = fim_middle(span, seed, 1)
    assert 0 <= start <= end <= len(span)
    assert span[end : end + 1] in "\r\n" and not span[start:end].endswith(("\r", "\n"))


def test_a_mixture_that_began_under_the_earlier_defaults_keeps_them(tmp_path):
    stage = stage_of(old := resolve(project(tmp_path, "mixture.sources.code.fim_span_chars=2000")), "mixture")
    stage.bind()
    path = Path(stage.folder.location, "settings.json")
    stored = json.loads(path.read_text())
    stored["settings"] = {key: value for key, value in stored["settings"].items() if "fim_line_rate" not in key}
    path.write_text(json.dumps(stored))
    again = resolve(project(tmp_path, *DEFAULTS))
    assert again.mixture.model_dump() == old.mixture.model_dump()
    stage_of(again, "mixture").check_binding()
    anew = resolve(again, restart="mixture").mixture.sources["code"]
    assert (anew.fim_span_chars, anew.fim_line_rate) == (48, 0.75)
