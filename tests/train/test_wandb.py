"""Which runs share an id in Weights & Biases, which joins the curves of one id."""

import pytest
from support import project

from tokenloom.storage.runs import train_folder
from tokenloom.tasks.common.metrics import MetricsLogger


@pytest.mark.slow
def test_a_resumed_stage_keeps_its_id_and_another_or_a_restarted_one_does_not(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)

    def id_of(folder):
        with MetricsLogger(folder, [], lambda _: None, "nothing", "trial"):
            return wandb.run.id

    one, twin = (train_folder(project(tmp_path, f"name={name}"), "pretrain") for name in ("one", "twin"))
    first, resumed, other = id_of(one), id_of(one), id_of(twin)
    one.set_aside()
    restarted = id_of(one)
    wandb.teardown()
    assert first == resumed and len({first, other, restarted}) == 3
