"""Holds an exported model in llama.cpp against the completions that `evaluate` stored for held-out lines."""

from pathlib import Path

from benchmarks.harness import run_parts
from benchmarks.services.llama import FP32, llama_server
from tokenloom import load_recipe
from tokenloom.storage.evaluations import evaluation_folder
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.evaluate.infilling import draw_gaps
from tokenloom.tasks.evaluate.inputs import held_out_texts
from tokenloom.tasks.train.tokenizer_files import read_prompter


def infill(recipe: Path, gguf: Path, lines: int = 50) -> None:
    """Asks llama-server's /infill for lines spread evenly over those that the recipe's last model was scored on."""
    loaded = load_recipe(str(recipe))
    folder = evaluation_folder(loaded)
    samples = folder.result_folder(folder.evaluation().models[-1].results["held-out-lines"]).samples()
    texts = held_out_texts(mixture_folder(loaded), loaded.evaluate.held_out_bytes)
    gaps = draw_gaps([text for own in texts.values() for text in own], len(samples), 1, loaded.mixture.seq_len)
    asked = list(zip(gaps, samples, strict=True))[:: max(1, len(gaps) // lines)][:lines]
    order = ["--spm-infill"] * read_prompter(train_folder(loaded, "pretrain")).vocabulary.suffix_first
    for settings, precision in (("In fp32", FP32), ("At its defaults", ())):
        prompts = completions = 0
        with llama_server(gguf, *order, context=8192, precision=precision) as ask:
            for gap, ours in asked:
                greedy = {"temperature": 0, "stop": ["\n"], "n_predict": len(ours.ids)}
                theirs = ask("/infill", input_prefix=gap.prefix, input_suffix=gap.suffix, **greedy)
                prompts += theirs["prompt"] == ours.prompt
                completions += theirs["content"] == ours.completion
                if theirs["content"] != ours.completion:
                    print(f"  {gap.passage}, line {gap.line}: {theirs['content']!r}, not {ours.completion!r}")
        print(
            f"{settings}, of {len(asked)} lines, {prompts} have the same prompt and {completions} the same completion."
        )


if __name__ == "__main__":
    run_parts(infill)
