"""Measures RL on two cores, with SmolLM2 on small generated problems. `work` and `gradient` need TRL."""

import itertools
import json
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.harness import FENCE, PREFILL, SMOLLM2, cached_models, in_child, run_parts, scratch
from tokenloom import load_recipe, run
from tokenloom.tasks.common.workers import CHILD_TUNING
from tokenloom.tasks.rl.grpo import PHASES, Span, Timeline

FIXED_SECONDS = {"rollout": 4, "score": 2, "train": 3}
IDEAL_SECONDS = {3: 17, 5: 25}
_NAMES = ("f", "solve", "compute", "answer", "check", "run")
_INPUTS: dict[str, list[Any]] = {
    "x": [0, 3, 4, 7, 12, 30, -5],
    "xs": [[4, 1, 9, 12, 7, 3, 20, 8, 2, 6], [5, 2, 8, 2, 11, 6, 30, 9, 14, 3, 1]],
    "s": ["hello brave world", "Token Loom weaves"],
}
# The argument, what is asked about a number n, and the answer.
_KINDS: list[tuple[str, str, Callable[[Any, int], Any]]] = [
    ("x", "x plus {n}", lambda x, n: x + n),
    ("x", "{n} minus x", lambda x, n: n - x),
    ("x", "x times {n}, plus 1", lambda x, n: x * n + 1),
    ("x", "the remainder of x divided by {n}", lambda x, n: x % n),
    ("x", "x divided by {n}, rounded down", lambda x, n: x // n),
    ("x", "x to the power of {n}", lambda x, n: x**n),
    ("x", "the square of x, minus {n}", lambda x, n: x * x - n),
    ("x", "the larger of x and {n}", max),
    ("x", "the smaller of x and {n}", min),
    ("x", "the absolute difference between x and {n}", lambda x, n: abs(x - n)),
    ("x", "True if x is divisible by {n}, and False otherwise", lambda x, n: x % n == 0),
    ("x", "True if x is greater than {n}, and False otherwise", lambda x, n: x > n),
    ("xs", "the first {n} items of the list xs", lambda xs, n: xs[:n]),
    ("xs", "the last {n} items of the list xs", lambda xs, n: xs[-n:]),
    ("xs", "the sum of the list xs, plus {n}", lambda xs, n: sum(xs) + n),
    ("xs", "the length of the list xs, times {n}", lambda xs, n: len(xs) * n),
    ("xs", "the largest number in the list xs, minus {n}", lambda xs, n: max(xs) - n),
    ("xs", "the numbers in the list xs that are greater than {n}", lambda xs, n: [x for x in xs if x > n]),
    ("xs", "a list of each number in xs times {n}", lambda xs, n: [x * n for x in xs]),
    ("xs", "how many times {n} occurs in the list xs", lambda xs, n: xs.count(n)),
    ("s", "the string s repeated {n} times", lambda s, n: s * n),
    ("s", "the first {n} characters of the string s", lambda s, n: s[:n]),
    ("s", "the last {n} characters of the string s", lambda s, n: s[-n:]),
    ("s", "the string s without its first {n} characters", lambda s, n: s[n:]),
]


def exercises() -> Iterator[dict[str, Any]]:
    """Each kind with each number, once. So a held-out problem is of a known kind, with a number that is new to it."""
    draw = random.Random(0)
    for kind, (argument, asked, solve) in enumerate(_KINDS):
        for n in range(2, 10):
            name = draw.choice(_NAMES)
            yield {
                "task_id": f"{kind}-{n}",
                "text": f"Write a Python function {name}({argument}) that returns {asked.format(n=n)}.",
                "test_list": [f"assert {name}({each!r}) == {solve(each, n)!r}" for each in _INPUTS[argument]],
            }


def write_recipe(folder: Path, name: str, model: str = SMOLLM2, **rl: Any) -> Path:
    (folder / "problems.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in exercises()))
    settings = {
        "dataset": {"files": "problems.jsonl"},
        "groups": 8,
        "max_new_tokens": 32,
        "chat_template": "chatml",
        "prefill": PREFILL,
        "stop": [FENCE],
        "learning_rate": 1e-5,
        "holdout": 0.25,
        "device": "cpu",
    }
    recipe = {"name": name, "store": "store", "model": {"load": model}, "rl": settings | rl}
    (path := folder / f"{name}.yaml").write_text(json.dumps(recipe))
    return path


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
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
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
    trainer = GRPOTrainer(SMOLLM2, reward, settings, data, processing_class=tokenizer, callbacks=[Clock()])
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


def timeline_of(recipe: Path, padded: bool) -> Timeline:
    spans, _ = in_child(recipe.parent, tokenloom, recipe, padded, env=cached_models())
    return Timeline([Span(*each) for each in spans])


def graph() -> None:
    """Runs the real flow on a tiny model, with tasks of fixed lengths, against the task graph's lower bound."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    with scratch() as folder:
        (tokenizer := AutoTokenizer.from_pretrained(SMOLLM2)).save_pretrained(folder / "tiny")
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder / "tiny")
        for batches, ideal in IDEAL_SECONDS.items():
            settings = {"batches": batches, "groups": 2, "max_new_tokens": 4, "eval_problems": 1}
            recipe = write_recipe(folder, f"graph-{batches}", str(folder / "tiny"), **settings)
            seconds = max(each.end for each in timeline_of(recipe, padded=True).spans)
            print(f"{batches} batches: {seconds:.2f} s, against a lower bound of {ideal} s", flush=True)


def work(batches: int = 6, micro_rows: int = 16) -> None:
    """Compares the samples a second with those of TRL's `GRPOTrainer`, which takes `--micro-rows` in one pass."""
    samples = batches * 64
    with scratch() as folder:
        for name, (lag, threads) in {"Lag 2, a thread each": (2, 1), "Lag 0, two threads": (0, 2)}.items():
            recipe = write_recipe(folder, f"lag-{lag}", max_lag=lag, threads=threads, batches=batches, eval_problems=1)
            timeline = timeline_of(recipe, padded=False)
            updates = [json.loads(path.read_text()) for path in folder.glob(f"store/runs/lag-{lag}/**/update.json")]
            busy = ", ".join(f"{stage} {timeline.busy(stage) / batches:.1f} s" for stage in PHASES)
            print(
                f"{name}: {timeline.seconds:.0f} s, {samples / timeline.seconds:.2f} samples/s, "
                f"{statistics.mean(each['figures']['length'] for each in updates):.1f} tokens a sample; {busy}",
                flush=True,
            )
        found, _ = in_child(folder, trl, recipe, micro_rows, env=CHILD_TUNING | cached_models())
    rate, length = samples / sum(found["seconds"]), statistics.mean(found["length"])
    print(f"GRPOTrainer: {rate:.2f} samples/s, {length:.1f} tokens a sample")


def gradient_errors(recipe: str, micro_rows: int) -> dict[str, float]:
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
                read_decoder(Pretrained(SMOLLM2)).place(wanted.device, precision),
                LearnerConfig(0, block.temperature, 768),
            )
            Learner(config, ours, None, None, Ranks(wanted.device)).accumulate(list(groups.values()))
            gradients = torch.cat([each.grad.flatten() for _, each in sorted(ours.named_parameters())])
            found[str(precision)] = float((gradients - wanted).norm() / wanted.norm())

    trl(recipe, micro_rows, compare)
    return found


def gradient(micro_rows: int = 16) -> None:
    """Compares one update's gradient with TRL's, on the same samples."""
    with scratch() as folder:
        recipe = write_recipe(folder, "gradient", batches=1, groups=4, temperature=0.8)
        errors, _ = in_child(folder, gradient_errors, recipe, micro_rows, env=cached_models())
    for precision, error in errors.items():
        print(f"In {precision}, the gradient differs from TRL's by {error:.1e} of its norm.")


def weight_costs(recipe: str, batches: int) -> dict[str, float]:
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
    trainer._checkpoint()  # a run ends with one, whatever its length
    trainer.writer.wait()
    return dict(found) | {"checkpoint": sum(each.size for each in grpo.folder.checkpoint(batches).files.values())}


def weights(batches: int = 20) -> None:
    """Times what it takes to hand over and store the weights, and counts the bytes that the store gets."""
    with scratch() as folder:
        recipe = write_recipe(folder, "weights", max_lag=0, groups=1, group_size=2, max_new_tokens=4, threads=2)
        found, _ = in_child(folder, weight_costs, recipe, batches, env=cached_models())
    stored, checkpoint, _ = found.pop("bytes"), found.pop("checkpoint"), found.pop("")
    print("Seconds a batch: " + ", ".join(f"{label} {seconds / batches:.3f}" for label, seconds in found.items()))
    print(f"{stored / 1e9:.2f} GB stored, {stored / (batches * checkpoint):.2f} of a checkpoint for each batch")


if __name__ == "__main__":
    run_parts(graph, work, gradient, weights)
