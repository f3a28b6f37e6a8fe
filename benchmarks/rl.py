"""Times RL's real flow on two cores: `graph` with stages of fixed length, and `work` on SmolLM2 against TRL.

`gradient` compares one update's gradient with TRL's, on the same samples.
`weights` times what it takes to hand over and store SmolLM2's weights, and counts the bytes that the store gets.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from exercises import FENCE, MODEL, PREFILL, write_recipe
from harness import measure, scratch, verdict
from huggingface_hub import constants

from tokenloom import load_recipe, run
from tokenloom.tasks.common.workers import CHILD_TUNING
from tokenloom.tasks.rl.grpo import PHASES, Span, Timeline

FIXED_SECONDS = {"rollout": 4, "score": 2, "train": 3}
IDEAL_SECONDS = {3: 17, 5: 25}


def tokenloom(recipe: str, padded: bool) -> list[Span]:
    """The flow as `tokenloom rl` runs it. If `padded`, each stage does its work and then waits out its length."""
    timeline, span = Timeline(), Timeline.span

    @contextmanager
    def watched(own: Timeline, stage: str, batch: int | None) -> Iterator[None]:
        with span(own, stage, batch), span(timeline, stage, batch):
            end = time.monotonic() + (FIXED_SECONDS[stage] if padded and batch is not None else 0)
            yield
            time.sleep(max(0.0, end - time.monotonic()))

    Timeline.span = watched
    run(load_recipe(recipe))
    return timeline.of_batches().spans


def trl(recipe: str, micro_rows: int, before_step: Callable[..., None] | None = None) -> dict[str, list[float]]:
    """The same prompts' ids, stop string, lengths and sandbox. No checkpoints, and no activations computed twice.

    `before_step` gets the model with its gradient, and each sample's prompt, ids and reward.
    """
    from datasets import Dataset
    from transformers import AutoTokenizer, StopStringCriteria, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from tokenloom.tasks.rewards.rewards import Rewards
    from tokenloom.tasks.rl.curriculum import Curriculum
    from tokenloom.tasks.rl.problems import load_problems
    from tokenloom.tasks.train.start import StageModel

    block, prompter, ends = load_recipe(recipe).rl, StageModel(load_recipe(recipe), "rl").prompter, []
    problems, drawn = load_problems(block, prompter, 4096, 0).training, []
    curriculum = Curriculum(range(len(problems)), block.groups, 0)
    order = [index for batch in range(block.batches) for index in curriculum.batch(batch).indexes]
    rows = [{"prompt": prompter.vocabulary.decode(problems[index].prompt), "index": index} for index in order]
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    assert tuple(tokenizer(rows[0]["prompt"])["input_ids"]) == problems[order[0]].prompt

    def reward(completions: list[str], completion_ids: list[list[int]], index: list[int], **_: Any) -> list[float]:
        texts = [PREFILL + each.partition(FENCE)[0] for each in completions]
        scored = rewards.score([(problems[i].problem, t) for i, t in zip(index, texts, strict=True)])
        values = [each.value for each in scored]
        drawn[:] = zip((problems[i].prompt for i in index), completion_ids, values, strict=True)
        return values

    class Clock(TrainerCallback):
        def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
            if before_step:
                before_step(trainer.model, drawn)

        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    settings = GRPOConfig(
        "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=block.learning_rate,
        lr_scheduler_type="constant",
        num_generations=block.group_size,
        max_completion_length=block.max_new_tokens,
        per_device_train_batch_size=micro_rows,
        gradient_accumulation_steps=block.groups * block.group_size // micro_rows,
        max_steps=block.batches,
        shuffle_dataset=False,
        scale_rewards="none",
        temperature=block.temperature,
        max_grad_norm=0 if before_step else block.grad_clip,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_list(rows)
    trainer = GRPOTrainer(MODEL, reward, settings, data, processing_class=tokenizer, callbacks=[Clock()])
    trainer.model.model.embed_tokens.padding_idx = None  # SmolLM2 pads with the end of a turn, which would not learn
    generate, stop = trainer.model.generate, [StopStringCriteria(tokenizer, FENCE)]
    trainer.model.generate = lambda *args, **options: generate(*args, **options, stopping_criteria=stop)
    with Rewards(block.reward, block.sandbox, chat=True) as rewards:
        ends.append(time.perf_counter())
        trainer.train()
    steps = [each for each in trainer.state.log_history if "reward" in each]
    return {
        "seconds": [end - start for start, end in itertools.pairwise(ends)],
        "length": [each["completions/mean_length"] for each in steps],
    }


def gradient(recipe: str, micro_rows: int) -> dict[str, float]:
    """Lets TRL sample a batch, and holds its gradient against ours on those samples."""
    import torch

    from tokenloom.tasks.model.sources import Pretrained
    from tokenloom.tasks.model.weights import read_decoder
    from tokenloom.tasks.rl.loss import Learner, LearnerConfig
    from tokenloom.tasks.train.distributed import Ranks

    block, found = load_recipe(recipe).rl, {}

    def compare(theirs: Any, drawn: list[tuple[tuple[int, ...], list[int], float]]) -> None:
        groups = defaultdict(list)
        for prompt, ids, reward in drawn:
            with torch.no_grad():
                logits = theirs(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1] / block.temperature
            logprobs = logits.log_softmax(-1)[range(len(ids)), ids].tolist()
            groups[prompt].append(
                SimpleNamespace(prompt_ids=prompt, ids=ids, logprobs=logprobs, nucleus=(), reward=reward)
            )
        wanted = torch.cat([each.grad.flatten() for _, each in sorted(theirs.model.named_parameters())]).double()
        for precision in (torch.float32, torch.bfloat16):
            ours, config = (
                read_decoder(Pretrained(MODEL)).place(wanted.device, precision),
                LearnerConfig(0, block.temperature, 768),
            )
            Learner(config, ours, None, None, Ranks(wanted.device)).accumulate(list(groups.values()))
            gradients = torch.cat([each.grad.flatten() for _, each in sorted(ours.named_parameters())])
            found[str(precision)] = float((gradients - wanted).norm() / wanted.norm())

    trl(recipe, micro_rows, compare)
    return found


def weights(recipe: str, batches: int) -> dict[str, float]:
    """The real sampler and trainer in turn, on tiny batches. Nothing overlaps, so a background write counts whole."""
    from tokenloom.storage.batches import TrajectoryScore
    from tokenloom.storage.store import Store
    from tokenloom.tasks.common.workers import WorkerInfo
    from tokenloom.tasks.rl.grpo import Grpo
    from tokenloom.tasks.rl.workers import SamplerRank, TrainerRank

    found = Counter[str]()

    def clocked(kind: type, method: str, label: str) -> None:
        inner = getattr(kind, method)

        def outer(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = inner(*arguments)
            found[label] += time.perf_counter() - start
            found["bytes"] += result.size if kind is Store else 0
            return result

        setattr(kind, method, outer)

    clocked(TrainerRank, "_hand_over", "handing over")
    clocked(SamplerRank, "_take", "taking")
    clocked(TrainerRank, "_checkpoint", "copying a checkpoint")
    clocked(TrainerRank, "_write_checkpoint", "writing it")
    clocked(Store, "write_parts", "")
    grpo = Grpo(load_recipe(recipe))
    sampler, trainer = SamplerRank(grpo._job, WorkerInfo()), TrainerRank(grpo._job, WorkerInfo())
    grpo._sampler.call_all = lambda _, *arguments: [sampler.sample(*arguments)]
    for batch in range(batches):
        grpo.rollout(batch)
        folder = grpo.batch(batch)
        scores = [TrajectoryScore(each.group_id, each.sample, each.sample, "") for each in folder.trajectories()]
        folder.write_scores(scores)
        trainer.train(batch)
        trainer.writer.wait()
    return dict(found) | {"checkpoint": sum(each.size for each in grpo.folder.checkpoint(batches).files.values())}


def time_weights(folder: Path, batch_seconds: float, batches: int = 20) -> None:
    recipe = write_recipe(folder, "weights", max_lag=0, groups=1, group_size=2, max_new_tokens=4, threads=2)
    found = in_child("weights", recipe, batches)
    stored, each_batch, _ = found.pop("bytes"), found.pop("checkpoint"), found.pop("")
    share, ratio = sum(found.values()) / batches / batch_seconds, stored / (batches * each_batch)
    print("Seconds a batch: " + ", ".join(f"{label} {seconds / batches:.3f}" for label, seconds in found.items()))
    print(f"That is {share:.1%} of a batch of {batch_seconds:.1f} s (3%: {verdict(share < 0.03)})")
    print(f"{stored / 1e9:.2f} GB stored, {ratio:.2f} of a checkpoint for each batch (0.2: {verdict(ratio <= 0.2)})")


def in_child(function: str, recipe: Path, option: object, env: dict[str, str] | None = None) -> Any:
    command = [sys.executable, Path(__file__).resolve(), "--child", function, recipe, json.dumps(option)]
    measure(command, recipe.parent, {"HF_HUB_CACHE": constants.HF_HUB_CACHE, **(env or {})})
    return json.loads((recipe.parent / "result.json").read_text())


def time_graph(folder: Path) -> None:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    (tokenizer := AutoTokenizer.from_pretrained(MODEL)).save_pretrained(folder / "tiny")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder / "tiny")
    for batches, ideal in IDEAL_SECONDS.items():
        settings = {"batches": batches, "groups": 2, "max_new_tokens": 4, "eval_problems": 1}
        recipe = write_recipe(folder, f"graph-{batches}", str(folder / "tiny"), **settings)
        seconds = max(Span(*each).end for each in in_child("tokenloom", recipe, True))
        over = seconds / ideal - 1
        print(
            f"{batches} batches: {seconds:.2f} s, {over:.1%} over {ideal} s (5%: {verdict(over <= 0.05)})", flush=True
        )


def ideal_seconds(spans: list[Span], lag: int) -> float:
    """When the last batch would end, if tasks that took as long as these started as soon as the graph lets them."""
    ends: dict[tuple[str, int], float] = {}
    for stage, k, start, end in sorted(spans, key=lambda each: (each.batch, PHASES.index(each.stage))):
        before = {"rollout": ("train", k - lag - 1), "score": ("rollout", k), "train": ("score", k)}[stage]
        ends[stage, k] = max(ends.get(before, 0), ends.get((stage, k - 1), 0)) + end - start
    return max(ends.values())


def time_work(folder: Path, batches: int, micro_rows: list[int]) -> None:
    cases = {"lag 2, a thread each": (2, 1), "lag 0, two threads": (0, 2)}
    settings, timelines = {"batches": batches, "eval_problems": 1}, []
    samples = batches * 64
    for number, (name, (lag, threads)) in enumerate(cases.items()):
        recipe = write_recipe(folder, f"work-{number}", max_lag=lag, threads=threads, **settings)
        timelines.append(timeline := Timeline([Span(*each) for each in in_child("tokenloom", recipe, False)]))
        updates = [json.loads(path.read_text()) for path in folder.glob(f"store/runs/work-{number}/**/update.json")]
        busy = ", ".join(f"{stage} {timeline.busy(stage) / batches:.1f} s" for stage in PHASES)
        print(
            f"{name}: {timeline.seconds:.0f} s, {samples / timeline.seconds:.2f} samples/s, "
            f"{statistics.mean(each['figures']['length'] for each in updates):.1f} tokens a sample; a batch: {busy}",
            flush=True,
        )
    over = timelines[0].seconds / (ideal := ideal_seconds(timelines[0].spans, 2)) - 1
    print(
        f"At lag 2, tasks as long as those allow {ideal:.0f} s: {over:+.1%} (10%: {verdict(over <= 0.1)})", flush=True
    )
    for rows in micro_rows:
        found = in_child("trl", recipe, rows, CHILD_TUNING)
        rate = samples / sum(found["seconds"])
        times = samples / min(each.seconds for each in timelines) / rate
        print(
            f"GRPOTrainer, {rows} rows a pass: {rate:.2f} samples/s, {statistics.mean(found['length']):.1f} tokens a "
            f"sample. Tokenloom at its best is {times:.2f} times that (3.5: {verdict(times >= 3.5)})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["graph", "work", "gradient", "weights"], help="`work` and `gradient` need trl")
    parser.add_argument("--batch-seconds", type=float, help="for `weights`: a batch's time, as `work` gives it")
    parser.add_argument("--batches", type=int, default=6)
    parser.add_argument("--micro-rows", type=int, nargs="*", default=[16], help="TRL's rows in one pass")
    options = parser.parse_args()
    with scratch() as folder:
        if options.what == "graph":
            time_graph(folder)
        elif options.what == "gradient":
            recipe = write_recipe(folder, "gradient", batches=1, groups=4, temperature=0.8)
            for precision, error in in_child("gradient", recipe, options.micro_rows[0]).items():
                print(f"In {precision}, the gradient differs from TRL's by {error:.1e} of its norm.")
        elif options.what == "weights":
            time_weights(folder, options.batch_seconds or parser.error("`weights` needs --batch-seconds."))
        else:
            time_work(folder, options.batches, options.micro_rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        contender = {"tokenloom": tokenloom, "trl": trl, "gradient": gradient, "weights": weights}[sys.argv[2]]
        Path("result.json").write_text(json.dumps(contender(sys.argv[3], json.loads(sys.argv[4]))))
    else:
        main()
