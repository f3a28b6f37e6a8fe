"""Made-up problem sets, and the evaluation in this process."""

from unittest import mock

from tokenloom.storage.evaluations import evaluation_folder
from tokenloom.tasks.common.workers import WorkerInfo
from tokenloom.tasks.evaluate.tasks import Evaluator
from tokenloom.tasks.evaluate.worker import Worker
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.registry import stage_of

EVALUATE = """
evaluate:
  sets: {functions: {files: functions.jsonl}, tasks: {files: tasks.jsonl}}
  samples: 3
  k: [1, 3]
  max_new_tokens: 8
  held_out_bytes: 600
  infill_lines: 0
  micro_rows: 4
  threads: 1
  device: cpu
  sandbox: {isolation: none, workers: 1}
"""
HUMANEVAL = [
    {
        "task_id": f"Made/{number}",
        "prompt": f'\ndef f(x):\n    """{words}"""\n',
        "canonical_solution": f"    y = x + {number}\n\n    return y\n",
        "test": f"def check(candidate):\n    assert candidate(1) == {number + 1}\n",
        "entry_point": "f",
    }
    for number, words in enumerate(["a", "the", "Zq" * 60])
]
MBPP = [
    {"task_id": number, "text": "a", "code": f"def f():\r\n  return {number}", "test_list": [f"assert f()=={number}"]}
    for number in (1, 2)
]


class Inline:
    """Stands in for the model's child process, which would import torch again for each test."""

    def __init__(self, name, target, *arguments, world_size):
        self._arguments, self._worker = (*arguments, WorkerInfo()), None

    def call(self, method, *arguments):
        self._worker = self._worker or Worker(*self._arguments)
        return getattr(self._worker, method)(*arguments)

    def call_all(self, method, *arguments):
        return [self.call(method, *arguments)]

    def __exit__(self, *_):
        pass


def evaluate(recipe, child=Inline):
    """The flow's work without Prefect. Returns the measurements that it made."""
    made = []
    if preflight(recipe, ["evaluate"]):
        with (
            mock.patch("tokenloom.tasks.evaluate.measure.WorkerGroup", child),
            stage_of(recipe, "evaluate").attempt(),
            Evaluator(recipe) as evaluator,
        ):
            for model in evaluator.models:
                for measurement in evaluator.pending(model):
                    evaluator.measure(model, measurement)
                    made.append(f"{model}-{measurement}")
            evaluator.finish()
    return made


def scores(recipe, model="pretrain"):
    return {score.name: score.value for score in _scored(recipe, model).scores}


def results(recipe, measurement, model="pretrain"):
    return evaluation_folder(recipe).result_folder(_scored(recipe, model).results[measurement])


def _scored(recipe, model):
    return next(each for each in evaluation_folder(recipe).evaluation().models if each.name == model)
