"""Compares the sampler with `transformers`' `generate`, in speed and in its greedy samples."""

import gzip
import json
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.harness import CORES, FENCE, PREFILL, SMOLLM2, cached_models, in_child, run_parts, scratch
from tokenloom import DatasetFactory, load_recipe
from tokenloom.storage.evaluations import evaluation_folder
from tokenloom.tasks.common.rng import permutation
from tokenloom.tasks.common.workers import CHILD_TUNING
from tokenloom.tasks.evaluate.prompts import HUMANEVAL_STOPS
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.sources import Pretrained
from tokenloom.tasks.model.weights import read_decoder
from tokenloom.tasks.train.tokenizer_files import start_prompter

GROUP = 8
GENERATE_GROUPS = 4
Draw = Callable[[Sequence[list[int]], int], int]
"""Takes prompts and the most new tokens, and returns how many tokens it sampled, without padding."""


def tokenloom() -> Draw:
    prompter = start_prompter(start := Pretrained(SMOLLM2, None))
    sampler, seeds = DecoderSampler(read_decoder(start), prompter.vocabulary.decode), iter(range(2**32))

    def draw(prompts: Sequence[list[int]], limit: int) -> int:
        requests = [Request(tuple(prompt), tuple(next(seeds) for _ in range(GROUP))) for prompt in prompts]
        groups = sampler.sample(requests, Sampling(limit, 1.0, prompter.stop_ids, stop=(FENCE,)))
        return sum(len(each.ids) for group in groups for each in group)

    return draw


def generate() -> Draw:
    from transformers import AutoModelForCausalLM, AutoTokenizer, StopStringCriteria

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    stop = [StopStringCriteria(tokenizer, FENCE)]

    def draw(prompts: Sequence[list[int]], limit: int) -> int:
        return sum(
            draw_batch(prompts[at : at + GENERATE_GROUPS], limit) for at in range(0, len(prompts), GENERATE_GROUPS)
        )

    def draw_batch(prompts: Sequence[list[int]], limit: int) -> int:
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP, "pad_token_id": 1}
        ids = model.generate(**inputs, max_new_tokens=limit, stopping_criteria=stop, **options)
        return int((ids[:, inputs["input_ids"].size(1) :] != 1).sum())

    return draw


CONTENDERS = {"Tokenloom": tokenloom, "generate": generate}


def prompts_of(problems: str) -> list[list[int]]:
    prompter = replace(start_prompter(Pretrained(SMOLLM2, None)), template=None)
    found = list(DatasetFactory.create_dataset({"mode": "rl", "dataset": {"files": problems}}))
    return [prompter.encode(found[index].prompt(True), PREFILL).tolist() for index in permutation(len(found), 0)]


def timed(name: str, problems: str, groups: int, limit: int) -> tuple[int, float]:
    prompts, draw = prompts_of(problems), CONTENDERS[name]()
    draw(prompts[-1:], 2)
    start = time.perf_counter()
    return draw(prompts[:groups], limit), time.perf_counter() - start


def llama_cpp(folder: Path, prompts: Sequence[list[int]], length: int) -> float:
    """Its tokens/s, with each prompt read once. It draws no token and checks no stop, so it needs no vocabulary."""
    import gguf

    config = (model := read_decoder(Pretrained(SMOLLM2, None))).config
    writer, names = (
        gguf.GGUFWriter(folder / "model.gguf", "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers),
    )
    sizes = {
        "context_length": config.context,
        "embedding_length": config.width,
        "block_count": config.layers,
        "feed_forward_length": config.ffn_width,
        "head_count": config.heads,
        "head_count_kv": config.kv_heads,
        "layer_norm_rms_eps": config.norm_eps,
        "vocab_size": config.vocab_size,
        "tokenizer_model": "no_vocab",
    }
    for key, value in sizes.items():
        getattr(writer, f"add_{key}")(value)
    for name, weight in model.file_names(model.state_dict()).items():
        writer.add_tensor(names.get_name(name, (".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    prompt, rows = sum(map(len, prompts)) // len(prompts), min(64, GROUP * len(prompts))
    # Each row has a cache of its own. To share a prompt they would share one, and attend over all of it.
    options = f"-npp {prompt} -ntg {length} -npl {rows} -c {rows * (prompt + length + 256)} -t {CORES}"
    options += " -ctk f32 -ctv f32 -fa off"
    command = ["llama-batched-bench", "-m", folder / "model.gguf", *options.split(), "--output-format", "jsonl"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True)
    found = next(json.loads(line) for line in (printed.stdout + printed.stderr).splitlines() if line.startswith("{"))
    tokens = GROUP * len(prompts) * length
    return tokens / (len(prompts) * found["t_pp"] / rows + tokens / found["speed_tg"])


def speed(humaneval: Path, groups: int = 8, max_new_tokens: int = 256) -> None:
    """Samples groups of 8 from SmolLM2 in fp32 at temperature 1, up to the closing code fence.

    The sampler gets all prompts in one call, and `generate` a batch at a time, with the same allocator settings. With
    `llama-batched-bench` on PATH, llama.cpp decodes as many rows, all of the mean length.
    """
    problems, lengths = str(humaneval.resolve()), {}
    with scratch() as folder:
        for name in CONTENDERS:
            (tokens, seconds), _ = in_child(
                folder, timed, name, problems, groups, max_new_tokens, env=CHILD_TUNING | cached_models()
            )
            lengths[name] = tokens / groups / GROUP
            print(f"{name}: {tokens / seconds:,.0f} tokens/s, {lengths[name]:.1f} tokens a sample", flush=True)
        if shutil.which("llama-batched-bench"):
            rate = llama_cpp(folder, prompts_of(problems)[:groups], round(lengths["Tokenloom"]))
            print(f"llama.cpp: {rate:,.0f} tokens/s")


class Stops:
    """`stop_strings` would also match across the end of the prompt, which the harnesses do not."""

    def __init__(self, tokenizer, asked) -> None:
        self._tokenizer, self._start = tokenizer, asked["input_ids"].size(1)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor, **_: object) -> torch.Tensor:
        text = self._tokenizer.decode(ids[0, self._start :])
        return torch.tensor([any(stop in text for stop in HUMANEVAL_STOPS)])


def greedy(recipe_file: Path, humaneval: Path, count: int = 16) -> None:
    """Compares the greedy samples that `tokenloom evaluate` stored for `model.load` with those of `generate`.

    The recipe's set `humaneval` must be HUMANEVAL. Prompts are built here anew, with the model's own tokenizer.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    recipe = load_recipe(recipe_file)
    folder, block = evaluation_folder(recipe), recipe.evaluate
    (scored,) = (model for model in folder.evaluation().models if model.name == "loaded")
    results = folder.result_folder(scored.results["solve-humaneval"])
    ours, manner = {each.task_id: each for each in results.samples()}, results.result().prompts

    torch.set_num_threads(block.threads or torch.get_num_threads())
    tokenizer = AutoTokenizer.from_pretrained(recipe.model.load)
    model = AutoModelForCausalLM.from_pretrained(recipe.model.load, dtype=torch.float32)
    with gzip.open(humaneval, "rt") as file:
        problems = [json.loads(line) for line in file]
    same, chosen = 0, problems[:: len(problems) // count][:count]
    for problem in chosen:
        prompt = problem["prompt"].strip() if "without" in manner else problem["prompt"]
        if "chat" in manner:
            request = [
                {"role": "user", "content": f"Complete this function.\n```python\n{problem['prompt'].strip()}\n```"}
            ]
            opened = tokenizer.apply_chat_template(request, add_generation_prompt=True, tokenize=False)
            prompt = f"{opened}```python\n{prompt}"
        asked = tokenizer(prompt, return_tensors="pt", add_special_tokens="chat" not in manner)
        ids = model.generate(
            **asked, do_sample=False, max_new_tokens=block.max_new_tokens, stopping_criteria=[Stops(tokenizer, asked)]
        )[0, asked["input_ids"].size(1) :].tolist()
        sample = ours[problem["task_id"]]
        same += (is_same := sample.prompt == tokenizer.decode(asked["input_ids"][0]) and list(sample.ids) == ids)
        print(f"{problem['task_id']}: {len(ids)} tokens, {'the same' if is_same else 'DIFFERENT'}", flush=True)
    print(f"{same} of {len(chosen)} have the same prompt and ids, posed {manner}.")


if __name__ == "__main__":
    run_parts(speed, greedy)
