"""Compares pretraining on two CPU cores with `transformers`' model under `Trainer`: same shape, precision and rows.

Each contender runs in a process of its own. Its rate is from the median step after the first two. Both use AdamW.
`Trainer` is spared the masks between documents, which would only slow it. It runs as installed, and again with the
allocator and OpenMP settings that Tokenloom gives its own processes.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from harness import code_source, materialize, measure, scratch, text_source, verdict

from tokenloom import load_recipe
from tokenloom.configs.schema import Recipe
from tokenloom.tasks.common.workers import CHILD_TUNING
from tokenloom.tasks.train.prepare import pretrain_job

WARM_STEPS = 2


def tokenloom(recipe: Recipe) -> list[float]:
    from tokenloom.tasks.train.loop import train

    steps = [each.values for each in train(pretrain_job(recipe)) if each.step]
    print(f"data wait {statistics.mean(each['data_wait'] for each in steps[WARM_STEPS:]):.3%}")
    return [recipe.pretrain.batch_rows * recipe.mixture.seq_len / each["tokens_per_second"] for each in steps]


def trainer(recipe: Recipe) -> list[float]:
    from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    job, block, ends = pretrain_job(recipe), recipe.pretrain, [time.perf_counter()]
    rows = np.concatenate([job.loader.batch(step).ids[:, :-1] for step in range(job.loader.steps)]).astype(np.int64)

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    arguments = TrainingArguments(
        "trainer",
        use_cpu=True,
        bf16=block.precision == "bf16",
        torch_compile=block.compile,
        optim="adamw_torch_fused",
        per_device_train_batch_size=block.micro_rows,
        gradient_accumulation_steps=block.batch_rows // block.micro_rows,
        num_train_epochs=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    config = AutoConfig.for_model(**json.loads(job.setup.files["config.json"]), use_cache=False)
    model = AutoModelForCausalLM.from_config(config)
    data = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(model, arguments, train_dataset=data, callbacks=[Clock()]).train()
    return [end - start for start, end in itertools.pairwise(ends)]


CONTENDERS = {
    "Tokenloom": (tokenloom, CHILD_TUNING),
    "Trainer": (trainer, {}),
    "Trainer with our settings": (trainer, CHILD_TUNING),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder that corpus.py made")
    parser.add_argument("--precision", nargs="+", choices=["bf16", "fp32"], default=["bf16"])
    parser.add_argument("--compile", action="store_true", help="compile both")
    parser.add_argument("--steps", type=int, default=7)
    options = parser.parse_args()
    corpus, model, rows = options.corpus.resolve(), load_recipe("nanocoder").model.model_dump(exclude_none=True), 2
    with scratch() as folder:
        materialize(
            folder,
            total_tokens=1_000_000,
            holdout=0,
            tokenizer={"load": str(corpus / "tokenizer.json")},
            sources={"code": code_source(0.75, [corpus / "code"]), "prose": text_source(0.25, [corpus / "prose"])},
        )
        for precision in options.precision:
            pretrain = {"batch_rows": rows, "micro_rows": 1, "stop_after_tokens": options.steps * rows * 2048}
            pretrain |= {"precision": precision, "compile": options.compile, "device": "cpu", "optimizer": "adamw"}
            settings = [f"name={precision}", "mixture.name=benchmark", f"model={json.dumps(model)}"]
            rates = {}
            for name, (_, env) in CONTENDERS.items():
                words = ["--child", name, *settings, f"pretrain={json.dumps(pretrain)}"]
                run = measure([sys.executable, Path(__file__).resolve(), *words], folder, env)
                *printed, last = (folder / "output.log").read_text().splitlines()
                rates[name] = rows * 2048 / statistics.median(json.loads(last)[WARM_STEPS:])
                wait = "".join(f", {line}" for line in printed if line.startswith("data wait"))
                print(
                    f"{name}, {precision}: {rates[name]:,.0f} tokens/s, {run.peaks[0] / 1e9:.1f} GB{wait}", flush=True
                )
            ours = rates.pop("Tokenloom")
            for name, rate in rates.items():
                print(f"{ours / rate:.2f} times {name} (1.3: {verdict(ours / rate >= 1.3)})", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(CONTENDERS[sys.argv[2]][0](load_recipe("recipe.yaml", sys.argv[3:]))))
    else:
        main()
