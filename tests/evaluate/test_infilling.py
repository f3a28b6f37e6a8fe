"""Infilling on held-out code: which gaps are drawn, what a model is given, and how its completions are scored."""

from difflib import SequenceMatcher

import pytest
from evaluating import Inline, evaluate, results, scores
from support import cli, project

from tokenloom.configs.evaluate import EvaluateBlock
from tokenloom.storage.evaluations import evaluation_folder
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.evaluate.infilling import draw_gaps
from tokenloom.tasks.evaluate.prompts import PromptBuilder
from tokenloom.tasks.model.samples import Sample

FILE = "".join(f"def f{n}(x):\n    # why\n    y = x + {n}\n    y *= 2\n    return y\n\n" for n in range(40))
ALONE = "evaluate.sets={functions: null, tasks: null}", "evaluate.held_out_bytes=100000", "evaluate.infill_lines=12"


@pytest.mark.parametrize("lines", [1, 3])
def test_a_gap_is_whole_lines_of_code_from_their_indent_on_within_its_context(lines):
    gaps = draw_gaps([FILE, "x = 1\n"], 30, lines, 100)
    assert len({(gap.passage, gap.line) for gap in gaps}) == 30
    for gap in gaps:
        assert f"\n{gap.prefix}{gap.middle}{gap.suffix}" in f"\n{FILE}"
        assert gap.middle == "\n".join(FILE.split("\n")[gap.line - 1 : gap.line - 1 + lines]).lstrip()
        assert "#" not in gap.middle and gap.suffix[0] == gap.suffix[-1] == "\n"
        assert 0 < len(gap.prefix) < 220 and len(gap.suffix) <= 51
    assert draw_gaps([FILE.replace("\n", "\r\n"), "x = 1\n"], 30, lines, 100) == gaps


def test_every_line_is_drawn_if_there_are_too_few_but_none_that_is_cut_short():
    assert len(draw_gaps([FILE + "cut_sho"], 1000, 1, 100)) == 4 * 40 - 1  # the first line has no prefix
    assert draw_gaps([], 1000, 1, 100) == draw_gaps(["", "\n\n"], 1000, 1, 100) == []


def test_a_long_prompt_loses_what_is_farthest_from_the_cursor(pretrained):
    builder = PromptBuilder.of(train_folder(project(pretrained), "pretrain"), EvaluateBlock())
    ids = builder.infill_ids(FILE + "before", "after" + FILE, 60)
    text = builder.vocabulary.decode(ids)
    assert len(ids) == 60 and "before<|fim_suffix|>after" in text and text.endswith("<|fim_middle|>")
    assert builder.vocabulary.decode(builder.prefix_ids("return ", "", 60)) == "<|endoftext|>return"
    assert len(builder.prefix_ids(FILE, "", 20)) == 20


class Scripted(Inline):
    """A model that has one answer when it is asked to infill, and another when it is asked to continue."""

    def call(self, method, *arguments):
        if method != "sample":
            return super().call(method, *arguments)
        vocabulary = Vocabulary(self._arguments[2])
        middle = vocabulary.special_tokens.fim_middle
        texts = ("return\nb\nc\nd" if each.prompt[-1] == middle else " return x + 1 \nb" for each in arguments[0])
        return [[Sample(tuple(vocabulary.encode([text]).values.tolist()), (), (), 0, True)] for text in texts]


def test_a_loaded_model_is_scored_at_its_better_prompt_and_paired_with_the_trained_one(unscored):
    recipe = project(unscored, *ALONE, "evaluate.infill_lines=100", "evaluate.models=[pretrain]")
    evaluate(recipe, Scripted)
    middles = [each.reason.removeprefix("the file has: ") for each in results(recipe, "held-out-lines").samples()]
    similarity = sum(SequenceMatcher(None, each, "return").ratio() for each in middles) / len(middles)
    assert scores(recipe)["held-out lines exact match"] == 0
    assert scores(recipe)["held-out lines edit similarity"] == pytest.approx(similarity)
    assert {each.completion for each in results(recipe, "held-out-blocks").samples()} == {"return\nb\nc"}

    load = f"model={{load: {train_folder(recipe, 'pretrain').location}/model, layers: null, width: null, heads: null}}"
    both = "name=both", "mixture.name=tiny", "pretrain=null", load, "evaluate.models=[loaded, tiny/pretrain]"
    evaluate(recipe := project(unscored, *ALONE, "evaluate.infill_lines=100", *both), Scripted)
    share = middles.count("return x + 1") / len(middles)
    assert 0 < share == pytest.approx(scores(recipe, "loaded")["held-out lines exact match"])
    loaded, trained = evaluation_folder(recipe).evaluation().models
    assert "by their prefix alone. Posed as llama.cpp's /infill does, 0.0% match" in " ".join(loaded.notes)
    before, after = (next(s for s in each.scores if s.name.endswith("lines exact match")) for each in (loaded, trained))
    assert after.change_from(before).value == pytest.approx(-share)


def test_generate_with_a_suffix_gives_what_evaluate_scored(unscored):
    recipe = project(unscored, *ALONE)
    assert evaluate(recipe)[1:] == ["pretrain-held-out-lines", "pretrain-held-out-blocks"]
    sample = next(each for each in results(recipe, "held-out-lines").samples() if each.completion.strip())
    prefix, _, suffix = sample.prompt.removesuffix("<|fim_middle|>").partition("<|fim_suffix|>")
    prefix = prefix.partition("<|fim_prefix|>")[2]
    output = cli("generate", unscored / "recipe.yaml", "--max-new-tokens=12", f"--suffix={suffix}", "--", prefix)
    assert output.split("\n")[0] == sample.completion
