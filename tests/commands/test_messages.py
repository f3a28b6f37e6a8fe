"""What the UI and the commands say of failures, of unfinished work and of dated runs."""

import logging
import pickle
import re
import shutil
from uuid import uuid4

import numpy as np
import pytest
from prefect import flow, get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Completed, Crashed, Running
from support import build_mixture, cli, project, write_jsonl

from benchmarks.services.orchestration import answered
from tokenloom import DatasetFactory, RecipeError, TokenloomError, load_recipe
from tokenloom.configs.settings import as_data
from tokenloom.errors import ChangedError, DataError, NotRun, repair
from tokenloom.flows import deployments
from tokenloom.flows.runtime.deployed import repeats, wait_for_end
from tokenloom.storage.runs import Metrics
from tokenloom.storage.stages import StageFolder
from tokenloom.storage.store import Store
from tokenloom.tasks.common.metrics import series_of
from tokenloom.tasks.common.tasks import Artifacts, flush_artifacts
from tokenloom.tasks.common.text import counted, escaped
from tokenloom.tasks.data.globs import list_files
from tokenloom.tasks.mixture import tasks
from tokenloom.tasks.reports.summary import headline, summary_lines, summary_page
from tokenloom.tasks.stages.registry import stage_of, stages_of
from tokenloom.tasks.stages.resolve import resolve


def test_failed_skipped_and_finished_shards_are_told_apart(tmp_path, monkeypatch):
    pages = []
    monkeypatch.setattr(tasks.Artifacts, "page", lambda _, name, page: pages.append(page))
    failures = {n: TokenloomError("No room.") for n in (1, 2, 3)} | {n: NotRun("No room.") for n in range(5, 10)}
    error = tasks.report_failed_shards(stage_of(project(tmp_path), "mixture").folder, failures, 10)
    assert str(error).startswith(
        "3 of 10 shards failed: 1, 2, 3. The run gave up before 5 shards: 5, 6, 7, 8, 9. It built 2"
    )
    assert (error.shards, pages[0].count("| Skipped |")) == (sorted(failures), 5)


def test_a_folder_in_an_objects_place_is_named(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    with pytest.raises(TokenloomError, match=f"{tmp_path}/a/b is a folder.*\nMove it away"):
        Store(str(tmp_path)).write("a/b", b"x")


def test_status_gives_a_shortfall_as_the_failure_that_it_is(tmp_path):
    with pytest.raises(DataError) as short:
        build_mixture(project(tmp_path, "mixture.total_tokens=1M"))
    output = cli("status", tmp_path / "recipe.yaml", "--set=mixture.total_tokens=1M")
    assert str(short.value) in output and "Correct that, and only then continue" in output
    build_mixture(project(tmp_path))
    assert stage_of(project(tmp_path), "mixture").status().state == "done"


def test_status_of_a_dated_name_describes_the_latest_run(tmp_path):
    build_mixture(project(tmp_path, "name=n-2020-01-10"))
    for name in ("n-2020-01-09", "n-2021-13-01", "n-other"):
        (tmp_path / "store/runs" / name).mkdir(parents=True)
    output = cli("status", tmp_path / "recipe.yaml", "--set=name=n-{date}")
    assert output.startswith("n-2020-01-10, in") and output.endswith("--set name=n-2020-01-10\n")


def test_start_follows_a_run_that_has_resumed_and_crashed_again_since_it_last_looked(api, tmp_path, monkeypatch):
    ends = [Completed(), Crashed()]

    def end(client, run, meanwhile):
        client.set_flow_run_state(run, ends.pop(), force=True)
        seen = wait_for_end(client, run, meanwhile)
        for state in (Running(), Crashed()) if ends else ():
            client.set_flow_run_state(run, state, force=True)
        return seen

    for name, value in {"wait_for_end": end, "RESUME_SECONDS": 0, "_LOG_SECONDS": 0}.items():
        monkeypatch.setattr(deployments, name, value)
    with temporary_settings({PREFECT_API_URL: api.url}):
        with get_client(sync_client=True) as client:
            client.create_deployment(client.create_flow_from_name("run"), name="twice")
        deployments.start(project(tmp_path), "twice", None)
        assert not ends
        ends.append(Crashed())
        with pytest.raises(TokenloomError, match="ended as Crashed"):
            deployments.start(project(tmp_path), "twice", None)


def test_a_remedy_in_the_terminal_has_the_recipe_as_it_was_typed(tmp_path):
    build_mixture(project(tmp_path))
    output = cli("materialize", "recipe.yaml", "--set", "mixture.seed=9", cwd=tmp_path, status=2)
    assert "run `tokenloom run recipe.yaml --set mixture.seed=9 --restart mixture`" in output


def test_a_remedy_that_is_read_in_the_ui_names_its_field(tmp_path):
    build_mixture(project(tmp_path))
    with pytest.raises(ChangedError) as changed:
        stage_of(project(tmp_path, "mixture.seed=9"), "mixture").check_binding()
    sent = pickle.loads(pickle.dumps(changed.value))  # as from a worker
    assert str(sent).endswith("run `tokenloom run RECIPE --restart mixture`.")
    assert sent.in_form_terms().endswith("`restart` set to mixture.") and " --" not in sent.in_form_terms()
    assert TokenloomError("Damaged.", repair(3)).in_form_terms("n").endswith("`shards` set to [3] and `name` to n.")


@pytest.mark.parametrize(
    ("name", "working", "waiting", "is_cancelled"),
    [
        ("n", "retry", "scheduled", True),
        ("n-{date}", "scheduled", "scheduled", True),
        ("n-{date}", "retry", "scheduled", False),
        ("n-{date}", "scheduled", "retry", False),
        ("n-{date}", "custom", "scheduled", False),
    ],
)
def test_only_a_run_with_nothing_to_add_is_cancelled(tmp_path, name, working, waiting, is_cancelled):
    recipe = project(tmp_path).model_dump(mode="json", exclude_none=True) | {"name": name}

    def run(kind, day, state):
        return FlowRun(
            flow_id=uuid4(),
            parameters={"recipe": recipe},
            state=State(type=state),
            auto_scheduled=kind != "custom",
            run_count=(kind == "retry") + (state == "RUNNING"),
            expected_start_time=f"2020-01-0{day}T02:00:00Z",
        )

    assert repeats(run(waiting, 2, "SCHEDULED"), run(working, 1, "RUNNING")) == is_cancelled


def test_waiting_runs_with_the_same_invalid_recipe_are_left_to_say_so_themselves():
    one, other = (FlowRun(flow_id=uuid4(), parameters={"recipe": {"nme": "typo"}}) for _ in range(2))
    assert not repeats(one, other)


@pytest.mark.parametrize(("error", "has_traceback"), [(TokenloomError("Known."), False), (KeyError("bug"), True)])
def test_prefect_logs_a_known_failure_without_its_traceback(error, has_traceback):
    record = logging.makeLogRecord({"msg": "Task run failed", "exc_info": (type(error), error, None)})
    logging.getLogger("prefect.task_runs").filter(record)
    assert (bool(record.exc_info), record.getMessage()) == (
        has_traceback,
        "Task run failed" if has_traceback else "Known.",
    )


def test_a_summary_says_what_is_to_come_and_keeps_a_failure_as_text(tmp_path):
    build_mixture(recipe := project(tmp_path))
    page = summary_page(recipe, stages_of(recipe)[:1], "<img src=x> failed")
    assert "Still to come: Pretraining." in page and "```text\n<img src=x> failed\n```" in page
    assert "| source | tokens | quota |" in page


def test_a_run_without_an_evaluation_is_headed_by_its_last_stages_result(trained):
    stage = stage_of(project(trained), "pretrain")
    loss = stage.folder.model().standing.held_out[-1].values["code"]
    assert headline(stage)[:2] == ["Scores of pretrain", f"{loss:.3f} held-out loss, code"]


def test_a_summary_opens_with_the_models_place_and_names_the_curves(trained, tmp_path):
    recipe = project(shutil.copytree(trained, tmp_path / "home"))
    stages = stages_of(recipe)[:3]
    stages[1].folder.store.write(stages[1].folder.key("curves.png"), b"")
    text = "\n".join(summary_lines(stages, "tokenloom", "recipe.yaml")).strip()
    assert text.split()[:2] == ["Model:", f"{stages[2].folder.location}/model"]
    assert f"Curves: {stages[1].folder.location}/curves.png" in text


@pytest.mark.parametrize("steps", [1, 200, 350, 1001])
def test_a_curve_is_as_smooth_at_its_end_as_in_its_middle(steps):
    (at, _) = series_of(Metrics(step, {"loss": 0.0}) for step in range(steps))["loss"]
    assert 0 < len(at) <= 200 and len(set(np.diff(at[1:]))) <= 1


def test_a_terminal_escape_in_a_name_is_spelt_out_in_an_error_and_on_a_page(tmp_path):
    project(tmp_path)
    (tmp_path / "a\x1b[2Jb.jsonl").write_text("{broken")
    output = cli("audit", tmp_path / "recipe.yaml", f"--set=mixture.sources.web.dataset.files={tmp_path}/a*", status=2)
    assert "a\\x1b[2Jb.jsonl" in output and "\x1b" not in output + escaped("MIT\x1b[2J")


def test_a_readme_among_files_of_another_format_is_not_data(tmp_path):
    for name in ("logs/a.log", "logs/README.md", "logs/LICENSE", "notes/a.md", "notes/README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    found = list_files([f"{tmp_path}/logs", f"{tmp_path}/notes"], any_extension=True)
    assert [each.url.removeprefix(f"{tmp_path}/") for each in found] == ["logs/a.log", "notes/README.md", "notes/a.md"]


def test_a_started_mixture_keeps_its_order_of_sources(tmp_path):
    build_mixture(recipe := project(tmp_path))
    data = as_data(recipe)
    data["mixture"]["sources"] = dict(reversed(data["mixture"]["sources"].items()))
    (stage := stage_of(resolve(type(recipe).model_validate(data)), "mixture")).check_binding()
    assert list(stage.block.sources) == ["code", "web"]


def test_a_stages_own_command_renews_the_summary_and_ends_the_tasks_of_a_crashed_run(api, tmp_path):
    def post(path, body):
        return answered("POST", f"{api.url}/{path}", body).json()

    fields = {"flow_id": post("flows/", {"name": "sft"})["id"], "name": "lost", "tags": ["tokenloom"]}
    lost = post("flow_runs/", fields | {"state": {"type": "RUNNING"}})["id"]
    task = {"flow_run_id": lost, "name": "train", "task_key": "train", "dynamic_key": "0"}
    post("task_runs/", task | {"state": {"type": "RUNNING"}})
    post(f"flow_runs/{lost}/set_state", {"state": {"type": "CRASHED"}})
    build_mixture(project(tmp_path, "name=renewed"))
    cli("pretrain", tmp_path / "recipe.yaml", "--set=name=renewed")
    assert api.task_runs("lost")["train"]["state_name"] == "Crashed"
    (page,) = (each["data"] for each in api._all("artifacts") if each["key"] == "renewed-summary")
    ours = api._all("artifacts", artifacts={"key": {"like_": "renewed-"}})
    assert ours and not any("\\" in each["description"] for each in ours)
    assert page.startswith("# renewed is finished\n\n```text\nModel:")
    assert cli("status", re.search(r"generate (\S+)", page)[1]).startswith("renewed, in") and "held-out loss" in page


def test_one_is_singular():
    assert [counted(*each) for each in [(1, "shards"), (1, "batches"), (2000, "rows")]] == [
        "1 shard",
        "1 batch",
        "2,000 rows",
    ]


def test_a_file_is_found_by_a_name_that_looks_like_a_glob(tmp_path):
    (folder := tmp_path / "a[2]").mkdir()
    write_jsonl(folder / "b[1].jsonl", [{"prompt": "a", "completion": "b"}])
    (folder / "r.yaml").write_text("name: r\nmodel: {load: a/b}\nsft: {dataset: {files: 'b[1].jsonl'}}")
    assert len(list(DatasetFactory.reader(load_recipe(folder / "r.yaml").sft).open())) == 1


def test_of_very_many_mistakes_a_few_are_described(tmp_path):
    (tmp_path / "r.yaml").write_text("extends: quickstart\n" + "".join(f"key{n}: 1\n" for n in range(500)))
    with pytest.raises(RecipeError, match="500 problems") as refused:
        load_recipe(tmp_path / "r.yaml")
    assert str(refused.value).count("\n") == 20


def test_after_many_updates_and_a_resumed_run_only_the_final_artifact_is_left(api, tmp_path):
    here, elsewhere = (StageFolder(Store(str(tmp_path / store)), "runs/updated/pretrain") for store in "ab")

    @flow
    def attempt(folder, steps):
        for step in steps:
            Artifacts(folder, f"step {step}", is_partial=step < 60).page("report", f"at {step}")
            flush_artifacts()

    def left():
        return sorted(each["data"] for each in api._all("artifacts") if each["key"] == "updated-pretrain-report")

    with temporary_settings({PREFECT_API_URL: api.url}):
        attempt(here, range(30))
        assert left() == ["**Partial:** updated/pretrain at step 29, and not finished.\n\nat 29"]
        attempt(elsewhere, [99])
        attempt(here, range(30, 61))
    assert left() == ["at 60", "at 99"]
