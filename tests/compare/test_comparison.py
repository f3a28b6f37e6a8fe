"""What a comparison makes of stored runs. Their records are written here, and nothing is trained."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from support import build_mixture, project
from typer.testing import CliRunner

from tokenloom.cli import app
from tokenloom.storage.batches import BatchFolder, Update
from tokenloom.storage.evaluations import Evaluation, EvaluationFolder, ModelScores, Score
from tokenloom.storage.records import write_record
from tokenloom.storage.runs import Measurement, Metrics, TrainFolder, TrainState, train_folder, write_metrics
from tokenloom.storage.stages import Binding, Input
from tokenloom.storage.store import Store
from tokenloom.tasks.reports.comparison import Comparison
from tokenloom.tasks.reports.comparison_report import comparison_lines, comparison_page
from tokenloom.tasks.reports.runs import RunName
from tokenloom.tasks.stages.registry import stage_of

BITS = "humaneval solutions bits per byte"


def finish(folder, loss=2.0, held_out=None, tokenizer=b"same"):
    write_metrics(folder, [Metrics(step, {"loss": loss + 1 / step, "tokens": 100 * step}) for step in range(1, 9)])
    state = TrainState(8, {"code": 800}, (Measurement(8, held_out or {"code": loss}),))
    folder.write_model(state, {"model.safetensors": folder.folder.encode(), "tokenizer.json": tokenizer})
    return folder


def stored(store, run, stage="pretrain", settings=(), inputs=(), **results):
    folder = TrainFolder.at(store, run, stage)
    folder.bind(Binding({"seed": 0, **dict(settings)}, dict(inputs)))
    return finish(folder, **results)


def score(folder, bits, caveat="It may have seen them.", problems="same", solved=()):
    rate = Score("humaneval pass@1", 0.25, (0.1, 0.4), solved, problems)
    scores = (rate, Score(BITS, bits), Score("mbpp solutions bits per byte", 3))
    model = ModelScores(folder.stage, folder.model().digest, scores, (), (), {}, (caveat,))
    evaluation = EvaluationFolder.at(folder.store, folder.run)
    evaluation.bind(Binding({"seed": folder.binding().settings["seed"]}, {}))
    inputs = {"sets.humaneval": Input("openai/openai_humaneval", problems)}
    write_record(folder.store, evaluation.marker, Evaluation(inputs, (1,), "Greedy.", (model,)))


def compare(store, *names):
    return Comparison.of(RunName(store.path(""), name) for name in names)


def shown(comparison, width=120):
    return "\n".join(comparison_lines(comparison, width))


@pytest.fixture
def local(tmp_path):
    return Store(str(tmp_path / "store"))


@pytest.mark.parametrize("width", [80, 120])
def test_twelve_runs_fit_the_terminal_and_are_summed_up_over_their_seeds(local, width):
    names = []
    for least in range(4):
        for seed in range(3):
            names.append(f"filter{least}-seed-{seed}")
            settings = {"seed": seed, "pretrain.warmup": least / 10, "pretrain.batch_rows": 8}
            score(stored(local, names[-1], settings=settings, loss=2 + least), 1 + least + seed / 10)
    comparison = compare(local, *names)
    assert comparison.settings == {"pretrain.warmup": [n // 3 / 10 for n in range(12)], "seed": [0, 1, 2] * 4}
    text = shown(comparison, width)
    assert max(map(len, text.splitlines())) <= width
    assert re.search(r"D filter3-seed-2 .*25.0% \(10.0% to 40.0%\)", text)
    assert re.search(r"D filter3-seed-2 .* 4.2000", text)
    assert re.search(r"B filter1-seed-\* .* 2.1000 ± 0.1000", text)
    assert text.count("It may have seen them.") == 1 and not comparison.warnings()
    (chart,) = comparison.charts(["loss"])
    by_last_loss = sorted(chart.lines, key=lambda run: chart.lines[run][-1])
    assert [comparison.group_of(run).mark for run in by_last_loss] == [*"AAABBBCCCDDD"]


def test_each_of_very_many_groups_has_its_own_mark(local):
    for number in range(70):
        TrainFolder.at(local, f"run-{number}", "pretrain").bind(Binding({"pretrain.batch_rows": number}, {}))
    assert len({group.mark for group in compare(local, *(f"run-{number}" for number in range(70))).groups}) == 70


def test_the_best_run_is_named_by_held_out_data_and_a_lead_within_the_seeds_spread_is_said_to_be(local):
    for rate, losses in ((1, (3.0, 3.2)), (2, (2.0, 2.4)), (3, (2.2, 2.4))):
        for seed, loss in enumerate(losses):
            settings = {"seed": seed, "pretrain.learning_rate": rate}
            score(stored(local, f"rate{rate}-{seed}", settings=settings, held_out={"code": loss, "web": 4}), rate)
    names = [f"rate{rate}-{seed}" for rate in (1, 2, 3) for seed in (0, 1)]
    best = compare(local, *names).best()
    assert (best.name, best.second, best.measure) == ("rate2-*", "rate3-*", "mean held-out loss")
    assert (best.value, best.second_value) == pytest.approx((3.1, 3.15))
    assert "within the spread" in str(best) and "within the spread" not in str(compare(local, *names[:4]).best())
    assert "rate2-*, by the mean held-out loss of pretrain" in shown(compare(local, *names))
    assert compare(local, *names[:2]).best() is None


def test_the_best_run_has_the_highest_pass_rate_and_is_never_chosen_by_losses_that_are_not_comparable(local):
    for name, rate in (("low", 0.2), ("high", 0.6)):
        stored(local, name, "rl", {"rl.kl": rate}, held_out={"pass rate": rate})
    assert compare(local, "low", "high").best().name == "high"
    a = stored(local, "a", "sft", {"sft.epochs": 1}, loss=1)
    b = stored(local, "b", "sft", {"sft.epochs": 2}, loss=2, tokenizer=b"other")
    assert compare(local, "a", "b").best() is None
    score(a, 2), score(b, 1)
    best = compare(local, "a", "b").best()
    assert (best.name, best.measure) == ("b", "mean solutions bits per byte")


def test_a_stage_of_another_run_is_compared_by_its_settings_and_counts_once(local):
    base = stored(local, "base", settings={"model.layers": 1})
    for seed in (1, 2):
        start = {"sft.from": Input(base.folder, base.model().digest)}
        stored(local, f"tuned-{seed}", "sft", {"seed": seed}, start, loss=seed)
    stored(local, "deep", settings={"model.layers": 2})
    comparison = compare(local, "tuned-1", "tuned-2", "deep")
    assert comparison.settings["model.layers"] == [1, 1, 2] and "sft.from" not in comparison.settings
    tuned, _ = comparison.groups
    assert tuned.spread("pretrain", "held-out loss, code").count == 1
    assert (tuned.spread("sft", "held-out loss, code").mean, tuned.name) == (1.5, "tuned-*")
    assert comparison.notes() == ["A: pretrain is that of base."]


def test_inputs_differ_by_their_content_and_functions_also_by_their_names(local):
    for run, path, digest, function in (("a", "/x/c", "1", "f"), ("b", "/y/c", "1", "g"), ("c", "/x/c", "2", "f")):
        inputs = {"rl.dataset": Input(path, digest), "rl.reward.function": Input(f"/x/r.py:{function}", "9")}
        rates = {"pass rate": 0.5, "low": 0.25, "high": 0.75}
        BatchFolder.training(stored(local, run, "rl", inputs=inputs, held_out=rates), 0).write_update(
            {}, Update(0.5, 1, 1, 0.1)
        )
    moved, changed = compare(local, "a", "b"), compare(local, "a", "c")
    assert moved.settings == {"rl.reward.function": ["r.py:f", "r.py:g"]} and not moved.warnings()
    assert changed.settings == {"rl.dataset": ["c (1)", "c (2)"]}
    assert changed.warnings() == [
        "The held-out scores of rl are not comparable, since its held-out data differ (A | B)."
    ]
    assert "50.0% (25.0% to 75.0%)" in shown(changed) and [each.stage for each in changed.charts(["reward"])] == ["rl"]


def test_other_tokenizers_and_other_problems_are_warned_of(local):
    score(stored(local, "a", "sft", {"sft.epochs": 1}), 1)
    score(stored(local, "b", "sft", {"sft.epochs": 2}, tokenizer=b"other"), 1, problems="other")
    tokenizers, problems = compare(local, "a", "b").warnings()
    assert "losses of sft are per token, and not comparable between different tokenizers (A | B)" in tokenizers
    assert "humaneval are of different problems" in problems


def test_a_filter_that_changes_one_sources_held_out_rows_is_shown_and_warned_of(tmp_path):
    tokenizer = build_mixture(project(tmp_path))
    load = f"mixture.tokenizer.load={tokenizer.store.path(tokenizer.tokenizer_key)}"
    for name, more in (("all", []), ("long", ["mixture.sources.web.filters.min_chars=120"])):
        build_mixture(recipe := project(tmp_path, f"name={name}", load, *more))
        stage_of(recipe, "pretrain").bind()
        finish(train_folder(recipe, "pretrain"))
    comparison = compare(tokenizer.store, "all", "long")
    assert comparison.settings == {"mixture.sources.web.filters.min_chars": [None, 120]}
    (warning,) = comparison.warnings()
    assert warning.startswith("The held-out rows of web differ (A | B)")


def test_runs_that_differ_only_in_the_mixtures_seed_are_summed_up(tmp_path):
    for seed in (0, 1):
        mixture = build_mixture(recipe := project(tmp_path, f"name=draw-{seed}", f"mixture.seed={seed}"))
        stage_of(recipe, "pretrain").bind()
        finish(train_folder(recipe, "pretrain"), loss=1 + seed)
    comparison = compare(mixture.store, "draw-0", "draw-1")
    (group,) = comparison.groups
    assert list(comparison.settings) == ["mixture.seed"] and comparison.has_seeds
    assert group.spread("pretrain", "held-out loss, code").mean == 1.5


def test_unfinished_failed_missing_and_outdated_runs_each_get_a_line_and_no_scores(local):
    for name in ("running", "failed"):
        (folder := TrainFolder.at(local, name, "pretrain")).bind(Binding({"seed": 0}, {}))
    folder.record_failure("No memory.\nMore.")
    score(retrained := stored(local, "retrained"), 1)
    finish(retrained, tokenizer=b"new")
    names = [RunName(local.path(""), name) for name in ("running", "failed", "retrained", "absent")]
    comparison = Comparison.of([replace(names[0], stages=("pretrain", "sft")), *names[1:]])
    assert [line.replace(local.path(""), "STORE") for line in comparison.problems()] == [
        "running: pretrain is unfinished, with 0 steps stored.",
        "running: Not started: sft.",
        "failed: pretrain failed, with 0 steps stored: No memory.",
        "retrained: Its evaluation is of an earlier pretrain model, and is left out. Evaluate it again.",
        "absent: STORE holds nothing of it.",
    ]
    assert comparison.scores == {"pretrain": ["held-out loss, code"]}
    assert "absent" in shown(comparison) and "absent" in shown(compare(local, "absent"))


def test_users_text_stays_text_in_the_page_and_the_terminal(local):
    markup = "<img src=x> [link](http://x) | ![i](y) \x1b[2J"
    score(stored(local, "a", settings={"rl.prefill": markup}, held_out={markup: 1.0}), 1, caveat=markup)
    stored(local, "b")
    comparison = compare(local, "a", "b")
    html = MarkdownIt("commonmark").enable("table").render(comparison_page(comparison))
    assert html.count("&lt;img src=x&gt; [link](http://x) | ![i](y)") == 3 and "<img" not in html and "<a " not in html
    assert "\x1b" not in shown(comparison)


def test_the_command_takes_recipes_or_the_names_of_runs_and_explains_mistakes(tmp_path, local, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    stage_of(recipe := project(tmp_path), "pretrain").bind()
    (tmp_path / "other.yaml").write_text("extends: recipe.yaml\nname: other")
    for seed in (0, 1):
        score(stored(local, f"day-{seed}", settings={"seed": seed}), 1 + seed)

    def run(*arguments, status=0):
        done = CliRunner().invoke(app, ["compare", "recipe.yaml", *arguments, "--no-artifact"], env={"COLUMNS": "200"})
        assert getattr(done.exception, "exit_status", done.exit_code) == status, done.exception
        return str(done.exception or done.stdout)

    found = json.loads(run("--run", "day-*", "--json"))
    assert [(each["name"], each["settings"]) for each in found["runs"]] == [
        ("day-0", {"seed": 0}),
        ("day-1", {"seed": 1}),
    ]
    assert found["groups"][0]["scores"]["pretrain"][BITS] == {
        "mean": 1.5,
        "deviation": pytest.approx(0.5**0.5),
        "count": 2,
    }
    assert found["curves"][0]["runs"]["day-1"][0] == [100, 3]
    pictures = [re.search("Curves: (.*)", run("--run", "day-*", *more))[1] for more in ([], ["--curve", "tokens"])]
    losses, tokens = (Path(each).read_bytes() for each in pictures)
    assert losses.startswith(b"\x89PNG") and tokens != losses
    output = run("other.yaml", "--set", "seed=5")
    assert (
        f"other: {recipe.store} holds nothing" in " ".join(output.split()) and "other settings for pretrain" in output
    )
    assert "one of day-0, day-1, tiny" in run("--run", "night", status=2)
    assert "nothing of new to compare" in run("--set", "name=new", status=2)
    assert "are one run" in run("other.yaml", "--set", "name=tiny", status=2)
    assert "--curve one of loss, tokens" in run("--run", "day-0", "--curve", "los", status=2)


def test_held_out_figures_of_different_editions_are_not_comparable(local):
    for run, edition in (("old", 1), ("new", 2)):
        (folder := TrainFolder.at(local, run, "sft")).bind(Binding({"seed": 0}, {}, edition))
        finish(folder)
    comparison = compare(local, "old", "new")
    assert comparison.settings == {"sft.edition": [1, 2]} and len(comparison.groups) == 2
    assert comparison.warnings() == [
        "The held-out scores of sft are not comparable, since its held-out data differ (A | B)."
    ]


def test_each_run_is_paired_with_the_first_on_the_same_problems_whatever_its_stage(local):
    score(stored(local, "base"), 1, solved=(1,) * 10 + (0,) * 90)
    score(stored(local, "tuned", "sft"), 1, solved=(1,) * 20 + (0,) * 80)
    score(stored(local, "other"), 1, problems="other", solved=(1,) * 100)
    text = shown(compare(local, "base", "tuned", "other"))
    assert re.search(
        r"Change in points from base/pretrain, paired\n.*\n +B tuned +\+10.0 \(\+3.4 to \+16.2\) *\n\n", text
    )
    assert text.count("Change in points") == 1
