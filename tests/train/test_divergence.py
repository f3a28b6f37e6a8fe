import pytest

from tokenloom import TokenloomError
from tokenloom.storage.runs import LossTrend, Measurement, train_folder
from tokenloom.tasks.train.divergence import ends_worse, next_trend, stays_high
from tokenloom.tasks.train.engine import Engine
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job

FALLING = [2.5 + 8 * 0.98**step for step in range(1000)]


def fails_at(losses, steps):
    trend = None
    for step, loss in enumerate(losses):
        if stays_high(trend := next_trend(trend, loss, step), steps):
            return step
    return None


@pytest.mark.parametrize(
    ("losses", "steps", "step"),
    [
        (FALLING + [9.0] * 150 + [2.6] * 500 + [9.0] * 150, 50_000, None),  # spikes that pass
        (FALLING + [7.5] * 500, 50_000, 1199),  # it has fallen back to guessing by frequency
        ([0.5 + each for each in FALLING] + [5.5] * 500, 50_000, 1199),
        ([0.3] + [2.9] * 99, 100, None),  # the first step was an easy one
        ([0.2, 2.9, 0.3, 2.9] * 50, 200, None),  # sources take turns
        ([6.0 * 0.8**step for step in range(60)] + [1.5] * 20, 80, None),  # it has learned its data by heart
        ([1.1, 14, 9, 8, 8], 20, 3),  # a loaded model is ruined
    ],
)
def test_only_a_loss_that_stays_far_above_its_lowest_is_divergence(losses, steps, step):
    assert fails_at(losses, steps) == step


def test_a_model_that_ends_worse_on_held_out_data_has_diverged_unless_it_has_overfitted():
    worse, same = ([Measurement(0, {"a": 2.0}), Measurement(9, {"a": after})] for after in (4.0, 2.1))
    risen, fallen = (LossTrend(2.0, average, min(2.0, average), 0) for average in (3.5, 0.1))
    assert [ends_worse(risen, worse), ends_worse(fallen, worse), ends_worse(risen, same)] == [True, False, False]


def test_a_run_whose_learning_rate_is_far_too_high_fails_early_and_exports_nothing(named):
    recipe = named("blown-up", "pretrain.learning_rate=6")
    with pytest.raises(TokenloomError, match=r"diverged at step \d: the loss rose.*Lower pretrain.learning_rate"):
        list(train(pretrain_job(recipe)))
    assert not train_folder(recipe, "pretrain").model()


def test_no_checkpoint_of_a_diverging_run_takes_the_place_of_a_sound_one(named, monkeypatch):
    recipe, step = named("spoilt", "pretrain.checkpoint_every=1"), Engine.step

    def spoiling(engine, *args):
        if engine._steps_taken == 9:
            engine.model.norm.weight.data *= 1000
        return step(engine, *args)

    monkeypatch.setattr(Engine, "step", spoiling)
    with pytest.raises(TokenloomError, match="diverged at step 9"):
        list(train(pretrain_job(recipe)))
    assert train_folder(recipe, "pretrain").checkpoint_steps() == [8, 9]
