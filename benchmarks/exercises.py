"""Small generated programming problems in MBPP's layout, and the RL recipe that poses them to SmolLM2."""

import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFILL, FENCE = "```python\n", "```"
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


def write_problems(folder: Path) -> Path:
    (path := folder / "problems.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in exercises()))
    return path


def write_recipe(folder: Path, name: str, model: str = MODEL, **rl: Any) -> Path:
    settings = {
        "dataset": {"files": write_problems(folder).name},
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
