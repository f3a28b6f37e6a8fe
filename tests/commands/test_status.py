"""What a failure leaves behind, and what `status` makes of it."""

import json

import pytest
from support import build_mixture, cli, project

from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.storage.runs import TrainState, train_folder
from tokenloom.tasks.stages.registry import stage_of


def fail(recipe, error):
    with pytest.raises(type(error), match=str(error)), stage_of(recipe, "pretrain").attempt():
        raise error


def test_a_recipe_refused_before_any_training_may_be_changed(tmp_path):
    recipe = project(tmp_path)
    folder = train_folder(recipe, "pretrain")
    with pytest.raises(RecipeError), stage_of(recipe, "pretrain").attempt():
        folder.store.write(folder.key("examples/examples.json"), b"made under the old settings")
        raise RecipeError("Lower it.")
    assert folder.store.keys(folder.folder) == ["failure.json"]
    with stage_of(project(tmp_path, "pretrain.batch_rows=4"), "pretrain").attempt():
        pass


@pytest.mark.parametrize(
    ("error", "work"),
    [
        (RecipeError("Lower it"), lambda folder: folder.write_checkpoint(TrainState(1), {"weights": b"w"}, keep=2)),
        (RecipeError("Lower it"), lambda folder: folder.store.write(folder.key("batches/batch-00000/a"), b"a")),
        (TokenloomError("It broke"), lambda folder: None),
    ],
    ids=["checkpoint", "batch", "other error"],
)
def test_a_stage_with_work_or_another_failure_stays_bound(tmp_path, error, work):
    recipe, changed = project(tmp_path), project(tmp_path, "pretrain.batch_rows=4")
    work(train_folder(recipe, "pretrain"))
    fail(recipe, error)
    assert (stage_of(recipe, "pretrain").status().state, stage_of(recipe, "pretrain").status().problem) == (
        "failed",
        str(error),
    )
    fail(changed, RecipeError("was made with other settings"))
    assert stage_of(changed, "pretrain").status().state == "changed"


def test_a_missing_data_file_is_reported_and_is_no_reason_to_restart(tmp_path):
    build_mixture(project(tmp_path))
    moved = "mixture.sources.web.dataset.files=gone.jsonl"
    status = json.loads(cli("status", "recipe.yaml", "--set", moved, "--json", cwd=tmp_path))
    assert status["stages"]["mixture"]["state"] == "done"
    assert "gone.jsonl" in status["stages"]["mixture"]["problem"]
    assert "--restart" not in json.dumps(status)
