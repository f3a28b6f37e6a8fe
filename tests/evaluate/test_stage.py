"""The evaluation as a stage: what it stores, skips, resumes and refuses, and the cards and pages that it writes."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from evaluating import HUMANEVAL, MBPP, Inline, evaluate, results, scores
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from support import cli, project, snapshot, write_jsonl

from tokenloom import RecipeError, load_recipe
from tokenloom.errors import ChangedError
from tokenloom.storage.evaluations import GradedSample, Result, evaluation_folder
from tokenloom.storage.runs import TrainState, train_folder
from tokenloom.storage.stages import Input
from tokenloom.tasks.common.workers import WorkerFailed
from tokenloom.tasks.reports.cards import model_card
from tokenloom.tasks.reports.evaluation import report_page, samples_page
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.registry import dependants, stage_of
from tokenloom.tasks.stages.verify import verify
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job

ALL = ["pretrain-held-out", "pretrain-solve-functions", "pretrain-infill-functions", "pretrain-solve-tasks"]
RL = "rl={dataset: {files: tasks.jsonl}, batches: 1, max_new_tokens: 4}"
MARKUP = "```\n# big <img src=x onerror=alert(1)> [a](http://b) ![c](d) **e** | f |\n````"


def card_of(recipe, stage="pretrain"):
    return Path(train_folder(recipe, stage).location, "model/README.md").read_text()


def export_rl(recipe, step):
    """A model of RL, as it would be after so many batches."""
    before = train_folder(recipe, "pretrain")
    files = before.read_model(*before.model_files())
    files["model.safetensors"] = files["model.safetensors"][:-4] + bytes([step, 0, 0, 63])
    stage_of(recipe, "rl").bind()
    train_folder(recipe, "rl").write_model(TrainState(step, {"samples": 77}), files, model_card)


def test_the_command_scores_as_named_tasks_and_then_has_nothing_to_do(unscored, scored, api):
    output = cli("evaluate", unscored / "recipe.yaml")
    assert re.search(r"functions pass@3 +[\d.]+% \([\d.]+% to [\d.]+%\)", output) and "evaluate/report.md" in output
    assert set(api.task_runs("tiny-evaluate")) == {*ALL, "report"}
    assert scores(project(unscored)) == pytest.approx(scores(project(scored)))

    before = snapshot(unscored / "store")
    output = cli("run", unscored / "recipe.yaml", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Nothing to do" in output and not re.search(r"\| +(torch|prefect)$", output, re.MULTILINE)
    assert snapshot(unscored / "store") == before


def test_a_crash_loses_no_stored_sample_and_changes_none(unscored, scored, monkeypatch):
    monkeypatch.setattr("tokenloom.tasks.evaluate.measure._REFILLS", 1)  # so that a part is stored after 4 samples
    drawn = []

    class Dying(Inline):
        def call(self, method, *arguments):
            if method == "sample":
                drawn.append(sum(len(each.seeds) for each in arguments[0]))
                if len(drawn) == 2:
                    raise WorkerFailed("The evaluation process died.")
            return super().call(method, *arguments)

    with pytest.raises(WorkerFailed):
        evaluate(recipe := project(unscored), Dying)
    assert stage_of(recipe, "evaluate").status().state == "failed"
    assert evaluate(recipe, Dying) == ALL[1:]
    assert drawn[:3] == [4, 2, 2]
    assert results(recipe, "solve-functions").samples() == results(project(scored), "solve-functions").samples()
    assert stage_of(recipe, "evaluate").status().state == "done" and not list(unscored.rglob("parts"))


def test_only_a_new_or_changed_model_or_set_is_scored(home, monkeypatch):
    monkeypatch.chdir(home)
    assert evaluate(project(home, "evaluate.threads=2")) == []
    write_jsonl(home / "tasks.jsonl", MBPP[:1])
    assert evaluate(project(home)) == ["pretrain-solve-tasks"]
    recipe = project(home, "evaluate.k=2")
    assert evaluate(recipe) == [] and "tasks pass@2" in scores(recipe)

    of_rl = [name.replace("pretrain", "rl") for name in ALL]
    export_rl(recipe := project(home, RL), 1)
    assert evaluate(recipe) == of_rl
    raised = project(home, RL, "rl.batches=2")
    assert not stage_of(raised, "evaluate").is_done()
    export_rl(raised, 2)
    assert "None yet" in card_of(raised, "rl")
    assert evaluate(raised) == of_rl
    assert r"tasks pass\@3" in card_of(raised, "rl") and "| tiny/pretrain | mixture" in card_of(raised, "rl")


def test_a_finished_evaluation_needs_its_files_no_longer_but_a_wrong_path_is_refused(home):
    (home / "store/runs/tiny/evaluate/scores.json").unlink()  # it names the files of the project that was copied
    assert evaluate(project(home)) == []
    (home / "tasks.jsonl").unlink()
    assert stage_of(project(home), "evaluate").is_done()
    with pytest.raises(RecipeError, match=r"evaluate\.sets\.tasks: .*absent\.jsonl"):
        evaluate(project(home, f"evaluate.sets.tasks.files={home}/absent.jsonl"))


def test_other_settings_are_refused_until_a_restart(home):
    with pytest.raises(ChangedError, match=r"(?s)evaluate.samples: stored 3, now 4.*--restart evaluate"):
        evaluate(recipe := project(home, "evaluate.samples=4"))
    assert preflight(recipe, recipe.stages, restart="evaluate") == ["evaluate"]
    assert dependants(recipe, "mixture") == ["mixture", "pretrain", "evaluate"]
    assert dependants(project(home, "evaluate.models=other/sft"), "pretrain") == ["pretrain"]


def test_another_runs_model_is_compared_and_its_card_left_alone(home):
    shutil.copytree(home / "store/runs/tiny/pretrain", home / "store/runs/other/pretrain")
    before = snapshot(home / "store/runs/other")
    evaluate(project(home, "evaluate.models=[tiny/pretrain, other/pretrain]"))
    report = (home / "store/runs/tiny/evaluate/report.md").read_text()
    assert "|  | pretrain | other/pretrain |" in report
    assert "| pretrain to other/pretrain |" in report and r"| tasks pass\@3 | +0.0 (" in report
    assert snapshot(home / "store/runs/other") == before


def test_verify_names_damaged_samples_and_its_remedy_mends_them(home):
    recipe = project(home)
    assert verify(recipe)[1] == []
    damaged = results(recipe, "solve-tasks")
    Path(damaged.store.location(damaged.samples_key)).write_bytes(b"no")
    (line,) = verify(recipe)[1]
    folder, marker = re.search(r"Delete (\S+) and (\S+),", line).groups()
    shutil.rmtree(folder)
    Path(marker).unlink()
    assert evaluate(recipe) == ["pretrain-solve-tasks"] and verify(recipe)[1] == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("evaluate.k=4", "pass@4 from 3 samples"),
        ("evaluate.temperature=0", "all are the same"),
        ("evaluate.models=mixture", "a stage with a model"),
        ("evaluate.models=loaded", "no `model.load`"),
        ("evaluate.models=other/sft", "other/sft has no finished model"),
        ("pretrain=null", "no model to score"),
        ("evaluate.sets.tasks.task_ids=[7, 9]", "no usable problem whose"),
        ("evaluate.sets.tasks.files=twice.jsonl", "line 2: an earlier problem is '1' too"),
        ("evaluate.sets.tasks.files=untested.jsonl", "line 1: .*asserts nothing"),
        ("evaluate.sets.tasks.hub=some/problems", "--set evaluate=null"),
    ],
)
def test_a_mistake_is_refused_before_any_work(unscored, monkeypatch, override, message):
    monkeypatch.chdir(unscored)
    write_jsonl("twice.jsonl", MBPP[:1] * 2)
    write_jsonl("untested.jsonl", [HUMANEVAL[0] | {"test": "def check(candidate):\n    pass"}])
    with pytest.raises(RecipeError, match=message):
        preflight(project(unscored, override), ["evaluate"])
    assert not evaluation_folder(project(unscored)).binding()


def test_the_bundled_sets_are_the_defaults_and_evaluation_goes_with_the_last_model():
    assert load_recipe("nanocoder").evaluate == load_recipe("nanocoder", ["evaluate=null", "evaluate={}"]).evaluate
    assert load_recipe("nanocoder", ["pretrain=null"]).stages == ("mixture",)


def test_an_exported_model_has_a_card_that_gains_its_scores_and_keeps_them(pretrained, home):
    before, after = card_of(project(pretrained)), card_of(recipe := project(home))
    for words in ("None yet", r"| code | code\.parquet | 75.00% | 6,001 |", "| code | not given | 100.00% |"):
        assert words in before
    assert r"| pretrain\.learning_rate | 0\.003 |" in before and str(pretrained) not in before
    assert ModelCard(after).data.library_name == "transformers"
    assert f"| held-out web bits per byte | {scores(recipe)['held-out web bits per byte']:.3f} |" in after
    shutil.rmtree(home / "store/runs/tiny/pretrain/model")
    list(train(pretrain_job(recipe)))
    assert card_of(recipe) == after


def test_the_samples_shown_are_of_several_problems(home):
    folder = evaluation_folder(project(home))
    shown = re.findall(r"-functions: a sample.*\n\n`+text\nProblem (.*)", samples_page(folder, folder.evaluation()))
    assert shown[0] != shown[1]


def tags_in(page):
    return set(re.findall(r"<(\w+)", MarkdownIt("commonmark", {"html": True}).enable("table").render(page)))


def test_markup_in_samples_and_settings_stays_text_and_a_urls_secret_stays_out(home):
    recipe = project(home)
    folder, evaluation = evaluation_folder(recipe), evaluation_folder(recipe).evaluation()
    results(recipe, "solve-tasks").finish(
        Result(), [GradedSample(MARKUP, 0, MARKUP, MARKUP, [1], "stop", True, MARKUP)]
    )
    page = samples_page(folder, evaluation)
    assert page.count("onerror") == 4 and tags_in(page) == {"h3", "pre", "code"}

    evaluation = replace(evaluation, models=(replace(evaluation.models[0], notes=(MARKUP,)),))
    run, binding = train_folder(recipe, "pretrain"), stage_of(recipe, "pretrain").binding()
    binding.settings["pretrain.prefill"] = MARKUP
    binding.inputs["pretrain.dataset"] = Input("https://me:hunter2@host/chats.jsonl?token=hunter2", "")
    run.store.delete(run.key("settings.json"))
    run.bind(binding)
    card = model_card(run, run.model(), evaluation)
    assert "hunter2" not in card and r"chats\.jsonl" in card
    for page in (ModelCard(card).text, report_page("tiny", evaluation)):
        assert "onerror" in page and not tags_in(page) & {"img", "a", "strong", "pre"}


def test_without_samples_the_solutions_get_the_same_bits_and_nothing_is_generated_or_run(unscored, scored, monkeypatch):
    monkeypatch.delattr("tokenloom.tasks.evaluate.worker.Worker.sample")
    monkeypatch.setattr("tokenloom.tasks.stages.evaluate.check_sandbox", None)
    evaluate(recipe := project(unscored, "evaluate.samples=0"))
    assert scores(recipe) == {name: bits for name, bits in scores(project(scored)).items() if "bits per byte" in name}
    assert "tasks solutions bits per byte" in scores(recipe) and not evaluate(recipe)
    write_jsonl(unscored / "tasks.jsonl", [{"text": "a", "test_list": ["assert f()"]}])
    with pytest.raises(RecipeError, match=r"evaluate\.sets\.tasks has none"):
        evaluate(recipe)
