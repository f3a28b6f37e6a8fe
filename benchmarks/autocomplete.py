"""Poses the held-out lines of a finished recipe in other ways than `evaluate` did, and compares the completions."""

from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.harness import run_parts
from benchmarks.services.llama import FP32, llama_server
from tokenloom import load_recipe
from tokenloom.configs.schema import Recipe
from tokenloom.storage.evaluations import GradedSample, evaluation_folder
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.evaluate.infilling import Gap, draw_gaps
from tokenloom.tasks.evaluate.inputs import held_out_texts
from tokenloom.tasks.evaluate.measure import pooled_score, tally
from tokenloom.tasks.evaluate.prompts import PromptBuilder
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.weights import read_decoder
from tokenloom.tasks.train.tokenizer_files import read_prompter


def _scored(recipe: Recipe, model: int) -> tuple[list[Gap], list[GradedSample]]:
    """Returns the held-out lines, and the samples that the evaluation's model of that number has for them."""
    folder = evaluation_folder(recipe)
    samples = folder.result_folder(folder.evaluation().models[model].results["held-out-lines"]).samples()
    texts = held_out_texts(mixture_folder(recipe), recipe.evaluate.held_out_bytes)
    code = [text for own in texts.values() for text in own]
    return draw_gaps(code, len(samples), 1, recipe.mixture.seq_len), samples


def prefix(recipe: Path) -> None:
    """Gives the trained model the prefix alone, as a loaded model without FIM had it."""
    loaded = load_recipe(str(recipe))
    (gaps, before), folder = _scored(loaded, 0), train_folder(loaded, "pretrain")
    builder, model = PromptBuilder.of(folder, loaded.evaluate), read_decoder(folder)
    sampler = DecoderSampler(model.place_for_sampling(torch.device("cpu"), torch.float32), builder.vocabulary.decode)
    sampling = Sampling(48, 0.0, builder.infill_stop_ids, stop=("\n",))
    requests = [Request(builder.prefix_ids(gap.prefix, "", model.config.context - 48), (0,)) for gap in gaps]
    after = []
    for gap, theirs, (sample,) in zip(gaps, before, sampler.sample(requests, sampling), strict=True):
        text = sampling.cut(builder.vocabulary.decode([each for each in sample.ids if each not in sampling.stop_ids]))
        after.append(replace(theirs, passed=text.strip() == gap.middle.strip()))
    old, new = (pooled_score("", each.passed, each.tries, "lines") for each in map(tally, (before, after)))
    print(f"Exact match from the prefix alone: loaded {old}, trained {new}, a change of {new.change_from(old)}.")


def infill(recipe: Path, gguf: Path, lines: int = 50) -> None:
    """Asks llama-server's /infill for lines spread evenly over those that the trained model was scored on."""
    loaded = load_recipe(str(recipe))
    gaps, samples = _scored(loaded, -1)
    asked = list(zip(gaps, samples, strict=True))[:: max(1, len(gaps) // lines)][:lines]
    order = ["--spm-infill"] * read_prompter(train_folder(loaded, "pretrain")).vocabulary.suffix_first
    for settings, precision in (("In fp32", FP32), ("At its defaults", ())):
        same = 0
        with llama_server(gguf, *order, context=8192, precision=precision) as ask:
            for gap, ours in asked:
                greedy = {"temperature": 0, "stop": ["\n"], "n_predict": len(ours.ids)}
                theirs = ask("/infill", input_prefix=gap.prefix, input_suffix=gap.suffix, **greedy)
                same += theirs["content"] == ours.completion
                if theirs["content"] != ours.completion:
                    print(f"  {gap.passage}, line {gap.line}: {theirs['content']!r}, not {ours.completion!r}")
        print(f"{settings}, {same} of {len(asked)} completions are the same.")


if __name__ == "__main__":
    run_parts(prefix, infill)
