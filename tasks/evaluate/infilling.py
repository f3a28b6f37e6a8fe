"""Infilling on a mixture's held-out code, as an editor asks for it: which lines are left out, and how they are scored.

Gaps are chosen in the text, so that models with any tokenizers get the same ones. They come several to a passage, and
share the start of their prefix, which is then computed once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import accumulate, groupby

from tokenloom.storage.evaluations import GradedSample, Result, ResultFolder, Score
from tokenloom.tasks.common.rng import permutation
from tokenloom.tasks.evaluate.measure import Earlier, ScoredModel, by_problem, pooled_score, tally
from tokenloom.tasks.evaluate.prompts import Prompt
from tokenloom.tasks.model.samples import Sampling

BLOCK_LINES = 3
_GAPS_IN_A_PASSAGE = 4
_LONGEST_PASSAGE = 2048  # in characters, like the next
_LONGEST_LINE = 120
_TOKENS_FOR_A_LINE = 48
_COMMENTS = ("#", "//", "/*", "*")


@dataclass(frozen=True)
class Gap:
    """The cursor stands after a line's indent, and the `middle` runs to the end of that line or of a later one."""

    passage: str
    line: int
    prefix: str
    middle: str
    suffix: str


def draw_gaps(files: Sequence[str], count: int, lines: int, seq_len: int) -> list[Gap]:
    """Returns a fixed draw of up to `count` gaps, each of so many lines of code, with the context that suits a row."""
    size = min(seq_len, _LONGEST_PASSAGE)
    passages = [
        list(gaps)
        for number, text in enumerate(files)
        for _, gaps in groupby(_gaps_in(text, f"file {number}", lines, size), lambda gap: gap.passage)
    ]
    most = _GAPS_IN_A_PASSAGE
    while sum(min(most, len(each)) for each in passages) < min(count, sum(map(len, passages))):
        most += 1
    drawn = [
        passages[index][at]
        for index in permutation(len(passages), "passages", lines).tolist()
        for at in sorted(permutation(len(passages[index]), "gaps", index)[:most].tolist())
    ]
    return drawn[:count]


def _gaps_in(text: str, name: str, span: int, size: int) -> Iterator[Gap]:
    """Yields every gap. A passage has the lines that start within `size` characters, and the one before is context."""
    lines = [line.removesuffix("\r") for line in text.split("\n")[:-1]]  # the text may be cut within its last line
    text, starts = "\n".join([*lines, ""]), [0, *accumulate(len(line) + 1 for line in lines)]
    for number in range(1, len(lines) - span + 1):
        code = [line.strip() for line in lines[number : number + span]]
        if all(3 < len(line) <= _LONGEST_LINE and not line.startswith(_COMMENTS) for line in code):
            passage, end = starts[number] // size, starts[number + span] - 1
            first = text.rfind("\n", 0, max(0, passage - 1) * size) + 1
            cursor = starts[number + 1] - 1 - len(lines[number].lstrip())
            suffix = text[end : text.rfind("\n", end, end + size // 2 + 1) + 1]
            yield Gap(f"{name}, passage {passage}", number + 1, text[first:cursor], text[cursor:end], suffix)


@dataclass(frozen=True)
class InfillHeldOut:
    """Exact match and edit similarity of greedy completions, cut to as many `lines` as are missing.

    Unless the model `learned_fim` here, it is also given the prefix alone, and its better prompt counts.
    """

    label: str
    digest: str
    gaps: Sequence[Gap]
    lines: int
    learned_fim: bool

    def run(self, model: ScoredModel, folder: ResultFolder, earlier: Earlier) -> None:
        builder, limit = model.prompt_builder, min(self.lines * _TOKENS_FOR_A_LINE, model.context // 4)
        styles = {"as llama.cpp's /infill does": builder.infill_ids} if builder.can_infill else {}
        if builder.is_loaded or not self.learned_fim:
            styles["by their prefix alone"] = builder.prefix_ids
        stop, room = ("\n",) if self.lines == 1 else ("\n\n",), model.context - limit
        prompts = [
            Prompt(gap.passage, gap.line, ids_of(gap.prefix, gap.suffix, room), stop, middle=gap.middle)
            for ids_of in styles.values()
            for gap in self.gaps
        ]
        sampling = Sampling(limit, 0.0, builder.infill_stop_ids)
        graded, count = model.sample_and_grade(folder, prompts, sampling, earlier), len(self.gaps)
        results = [self._result(graded[at * count : (at + 1) * count], style) for at, style in enumerate(styles)]
        best, *others = sorted(results, key=lambda each: -sum(each.passed))
        worse = "".join(f". Posed {each.prompts}, {sum(each.passed) / count:.1%} match" for each in others)
        folder.finish(replace(best, prompts=best.prompts + worse), graded)

    def _result(self, graded: Sequence[GradedSample], style: str) -> Result:
        ratios = (
            SequenceMatcher(None, gap.middle.strip(), each.completion.strip(), autojunk=False).ratio()
            for gap, each in zip(self.gaps, graded, strict=True)
        )
        similarity = tuple(math.fsum(next(ratios) for _ in own) for own in by_problem(graded).values())
        return replace(tally(graded), similarity=similarity, prompts=style, finishes={})

    def scores(self, result: Result) -> list[Score]:
        sums = {"exact match": result.passed, "edit similarity": result.similarity}
        return [pooled_score(f"{self.label} {name}", each, result.tries, self.digest) for name, each in sums.items()]
