"""The stage `sample`, and what `sft` and `rl` get of it. The teacher is the small project's model: `y=1` or `y=2`."""

import json
import shutil
from unittest import mock

import pyarrow.parquet as pq
import pytest
from evaluating import Inline
from pretrained import byte_level_tokenizer, published
from staged import write_stages
from support import cli, kill_when, project, write_jsonl

from tokenloom import RecipeError, TokenloomError, load_recipe
from tokenloom.configs.schema import Recipe
from tokenloom.configs.settings import as_data
from tokenloom.errors import ChangedError
from tokenloom.storage.batches import BatchFolder, read_problem_counts
from tokenloom.storage.runs import train_folder
from tokenloom.storage.samples import sample_folder
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.model.samples import Sample
from tokenloom.tasks.rl.screening import freeze_screening
from tokenloom.tasks.sample.tasks import RejectionSampler
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.registry import dependants, stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.stages.sweep import check_variants, variants_of
from tokenloom.tasks.stages.verify import verify
from tokenloom.tasks.train.lineage import lineage, trained_texts

RECIPE = """
name: student
store: store
model: {load: student}
sample:
  model: tiny/sft
  dataset: {files: posed.jsonl}
  samples: 6
  prompts: rl
  max_new_tokens: 6
  micro_rows: 3
  device: cpu
  sandbox: {isolation: none}
sft: {dataset: {from: sample}, epochs: 1, holdout: 0, device: cpu}
rl:
  dataset: {from: sample}
  batches: 3
  groups: 8
  group_size: 2
  max_new_tokens: 4
  holdout: 0
  device: cpu
  sandbox: {isolation: none}
"""
WANTED = {f"y({number})": 1 + number % 3 for number in range(18)}  # the teacher never says 3
KEY = "AKIA" + "Q3EGRI7VLNWXT5ZB"


@pytest.fixture
def home(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(home := shutil.copytree(trained, tmp_path / "a [project]"))
    tokenizer = byte_level_tokenizer(["<|endoftext|>"])
    published(
        home / "student", "llama", tokenizer, {"eos_token": "<|endoftext|>"}, std=0.05, max_position_embeddings=256
    )
    write_jsonl("posed.jsonl", [{"text": text, "test_list": [f"assert y == {y}"]} for text, y in WANTED.items()])
    (home / "student.yaml").write_text(RECIPE)
    return home


def student(*overrides):
    return resolve(load_recipe("student.yaml", overrides))


def draw(recipe, child=Inline):
    """The flow's work without Prefect."""
    preflight(recipe, ["sample"])
    with mock.patch("tokenloom.tasks.evaluate.measure.WorkerGroup", child), stage_of(recipe, "sample").attempt():
        freeze_screening(recipe, "sample")
        with RejectionSampler(recipe, 1) as sampler:
            for part in sampler.pending():
                sampler.draw(part)
            return sampler.finish()


def answering(*answers):
    """A model whose n-th sample of every problem is the n-th answer. One that ends in … is cut off."""

    class Scripted(Inline):
        def call(self, method, requests, sampling):
            vocabulary = Vocabulary(self._arguments[2])
            ids = [tuple(vocabulary.encode([each.rstrip("…")]).values.tolist()) for each in answers]
            return [[Sample(own, (), (), 0, "…" not in text) for own, text in zip(ids, answers, strict=True)]] * len(
                requests
            )

    return Scripted


def kept(recipe):
    rows = pq.ParquetFile(f"{sample_folder(recipe).location}/conversations.parquet").read().to_pylist()
    return [tuple(turn["content"] for turn in row["messages"]) for row in rows]


def test_a_killed_stage_resumes_to_the_same_answers_and_a_student_with_another_tokenizer_gets_only_right_ones(
    home, api
):
    cli("sample", "student.yaml", "--set=name=unbroken", "--set=sample.ranks=2")
    folder = sample_folder(recipe := student())
    kill_when(folder.part(0).samples_so_far, "sample", "student.yaml", "--set=sample.ranks=2")
    assert 0 < len(folder.part(0).samples_so_far()) < 18 * 6
    output = cli("run", "student.yaml", "--set=sample.ranks=2")
    samples = folder.part(0).samples()
    assert samples == sample_folder(student("name=unbroken")).part(0).samples()
    assert folder.sampled().digest == sample_folder(student("name=unbroken")).sampled().digest
    assert len(samples) == 18 * 6 and {each.passed for each in samples} == {True, False}
    assert {"draw-0", "keep"} <= api.task_runs("student-sample").keys()

    sft, rl = lineage(train_folder(recipe, "rl"), train_folder(recipe, "rl").model())
    assert (
        sft.folder.model().files["tokenizer.json"] != train_folder(project(home), "sft").model().files["tokenizer.json"]
    )
    taught = {text.split()[1]: text.split()[-1] for text in trained_texts(sft)}
    solved = {list(WANTED)[int(each.task_id)] for each in samples if each.passed}
    assert taught == {text: f"y={WANTED[text]}" for text in solved} and len(solved) > 8
    posed = {each.problem for batch in range(3) for each in BatchFolder.training(rl.folder, batch).trajectories()}
    assert posed == {each.task_id for each in samples if each.passed}
    assert read_problem_counts(rl.folder).unsolved == 18 - len(solved)
    assert f"{len(solved)} of 18 problems solved" in output and "RL changed no weight" in output
    card = (home / "store/runs/student/rl/model/README.md").read_text().replace("\\", "")
    assert "| student/sample | from: tiny/sft" in card
    assert dependants(recipe, "sample") == ["sample", "sft", "rl"]
    assert preflight(recipe, recipe.stages) == [] and verify(recipe)[1] == []
    assert cli("doctor", "student.yaml")


def test_the_first_distinct_answers_that_passed_and_ended_are_kept(home, monkeypatch):
    monkeypatch.setattr("tokenloom.tasks.sample.tasks.PART_SAMPLES", 30)
    recipe = student("sample.keep=2", "sample.micro_rows=30")
    sampled = draw(recipe, answering("y=2", "y=1+0…", "y=1", "y=1\n", "y=2-1", "y=3-2"))
    assert kept(recipe)[:3] == [("y(0)", "y=1"), ("y(0)", "y=2-1"), ("y(1)", "y=2")]
    assert (sampled.parts, sampled.solved, sampled.kept, sampled.cut_off) == (4, 12, 18, 18)
    assert sampled.pass_rate.value == pytest.approx(6 / 18)


def test_the_benchmarks_prompts_give_a_whole_program_in_a_fence(home):
    problem = {"prompt": "def f():\n", "entry_point": "f", "test": "def check(f):\n    assert f() == 7\n"}
    write_jsonl("posed.jsonl", [problem])
    recipe = student("sample.model=loaded", "sample.prompts=harness", "sample.samples=1", "sample.last_newline=keep")
    draw(recipe, answering("    return 7\n\nprint(f())"))
    assert kept(recipe)[0][1] == "```python\ndef f():\n    return 7\n```"


def test_nothing_is_drawn_for_a_scored_problem_a_credential_or_tests_that_check_nothing(home):
    scored = {
        "text": "Write a function to set y to one more than the number of legs of a snake.",
        "test_list": ["assert y == 1"],
    }
    write_jsonl("scored.jsonl", [scored])
    others = [{"text": KEY, "test_list": ["assert y == 1"]}, {"text": "Any", "test_list": ["assert y"]}]
    write_jsonl("posed.jsonl", [scored, *others, {"text": "y(0)", "test_list": ["assert y == 1"]}])
    recipe = student("evaluate={sets: {own: {files: scored.jsonl}}}", "sample.samples=1")
    draw(recipe, answering("y=1"))
    counts = read_problem_counts(sample_folder(recipe))
    assert (counts.contaminated, counts.secrets, counts.passing_stubs) == (1, 1, 1)
    assert kept(recipe) == [("y(0)", "y=1")]


def test_a_stage_that_solves_nothing_says_what_to_change(home):
    with pytest.raises(TokenloomError, match=r"None of the 18 samples .* stronger sample.model"):
        draw(student("sample.samples=1"), answering("y=9"))
    assert stage_of(student("sample.samples=1"), "sample").status().state == "failed"


def test_other_samples_are_refused_by_a_stage_that_began_on_these_and_damage_is_found(home):
    draw(recipe := student("sample.samples=1"), answering("y=1"))
    stage_of(recipe, "sft").bind()
    with pytest.raises(ChangedError, match=r"`sample.name: student`, `sample.model: tiny/sft`"):
        preflight(student("sft.epochs=2", "sample.samples=1"), ["sft"])
    assert preflight(student("name=other", "sample.name=student", "sample.samples=1"), ["sample", "sft"]) == ["sft"]
    (home / "store/runs/student/sample/conversations.parquet").write_text("PAR1")
    assert "--restart sample" in "".join(verify(recipe)[1])
    shutil.rmtree(home / "store/runs/student/sample")
    draw(recipe, answering("y=2"))
    with pytest.raises(ChangedError, match=r"sft.sample: runs/student/sample is not what"):
        preflight(recipe, ["sft"])


def test_sampled_data_mixes_with_other_sets_which_are_checked_at_once(home):
    mixed = [
        f"{stage}.dataset={{from: null, mix: {{own: {{from: sample}}, more: {{files: {file}}}}}}}"
        for stage, file in (("sft", "chats.jsonl"), ("rl", "problems.jsonl"))
    ]
    recipe = student(*mixed, "sample.samples=1")
    assert preflight(recipe, recipe.stages) == ["sample", "sft", "rl"]
    with pytest.raises(RecipeError, match="Run the stage `sample`"):
        preflight(recipe, ["sft"])
    draw(recipe, answering("y=1"))
    assert {name: len(list(each)) for name, each in stage_of(recipe, "sft").datasets().items()} == {
        "own": 6,
        "more": 64,
    }
    assert len(freeze_screening(recipe).left_out) == 12
    passed_on = resolve(Recipe.model_validate(json.loads(json.dumps(as_data(recipe)))))
    assert passed_on.model_dump() == recipe.model_dump()
    write_jsonl("chats.jsonl", [{"nothing": 1}])
    with pytest.raises(RecipeError, match=r"chats.jsonl, line 1"):
        preflight(student(*mixed, "name=other"), ["sample", "sft"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sample=null", "no stage `sample`"),
        ("sample.model=rl", "not before it"),
        ("sample.model=tiny/rl", "has no finished model"),
        ("sft.dataset.files=chats.jsonl", "cannot have `files` with `from`"),
        ("sample.dataset={from: sample, files: null}", "in sample.dataset, but only sft.dataset and rl.dataset"),
    ],
)
def test_a_mistake_is_refused_before_any_work(home, override, message):
    with pytest.raises(RecipeError, match=message):
        preflight(recipe := student(override), recipe.stages)


def test_a_sweep_over_a_later_stage_shares_the_samples_of_the_pretrained_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stages(tmp_path, "sample: {dataset: {files: problems.jsonl}, sandbox: {isolation: none}}")
    variants = variants_of("recipe.yaml", ["rl.kl=0,0.1"], ["rl.dataset={from: sample, files: null}"])
    check_variants(variants)
    last = variants[-1].stages[-1].recipe
    assert (last.name, last.sample_folder, last.sampled_model) == (
        "tiny-rl.kl-0.1",
        "runs/tiny/sample",
        "tiny/pretrain",
    )
