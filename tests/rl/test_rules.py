import math
import threading
from dataclasses import replace

import pytest
import torch

from tokenloom import PublishRefused, Trajectory, WeightPublisher, group_admissible
from tokenloom.tasks.data.modes import Problem
from tokenloom.tasks.rl.admission import advantages, refusal
from tokenloom.tasks.rl.loss import policy_loss
from tokenloom.tasks.rl.problems import batch_problems, program_of

GROUP = [Trajectory(7, number, (4, 5), (-0.1, -0.2), (3, 5), "length", 0.0) for number in range(2)]


def test_a_group_of_wrong_answers_at_the_edges_of_the_lag_is_admitted():
    assert group_admissible(GROUP, current_version=5, max_lag=2, expected_size=2)
    assert not group_admissible(GROUP, current_version=6, max_lag=2, expected_size=2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"group_id": 8}, "mixed groups"),
        ({"sample": 0}, "duplicated member"),
        ({"finish": None}, "incomplete"),
        ({"reward": None}, "incomplete"),
        ({"ids": (), "logprobs": (), "versions": ()}, "empty"),
        ({"versions": (5,)}, "misaligned"),
        ({"logprobs": (-0.1, -math.inf)}, "non-finite"),
        ({"reward": math.nan}, "non-finite"),
        ({"versions": (2, 5)}, "stale version"),
        ({"versions": (5, 6)}, "future version"),
    ],
)
def test_one_unfit_member_refuses_the_group(change, reason):
    assert refusal([GROUP[0], replace(GROUP[1], **change)], 5, 2, 2) == reason


@pytest.mark.parametrize("size", [0, 1, 3])
def test_a_group_of_another_size_is_refused(size):
    assert refusal([replace(GROUP[0], sample=number) for number in range(size)], 5, 2, 2) == "wrong size"


def test_equal_rewards_give_exact_zeros():
    assert advantages([0.2] * 8) + advantages([0.1] * 3) == [0.0] * 11
    assert advantages([1.0, 0.0, 0.0, 0.0]) == [0.75, -0.25, -0.25, -0.25]


def test_the_ratio_is_capped_at_two_and_carries_no_gradient():
    current = torch.tensor([0.4, 0.9, 0.1]).log().requires_grad_()
    policy_loss(current, torch.tensor([0.2, 0.2, 0.2]).log(), torch.tensor(0.5)).sum().backward()
    torch.testing.assert_close(current.grad, -0.5 * torch.tensor([2.0, 2.0, 0.5]))


def test_batches_pose_every_problem_once_an_epoch():
    posed = [index for batch in range(5) for index in batch_problems(10, batch, groups=4, seed=0)]
    assert sorted(posed[:10]) == sorted(posed[10:]) == list(range(10))
    assert posed[:10] != posed[10:]


def test_a_sample_stands_for_its_fenced_code_or_continues_the_opening():
    plain, opened = Problem("a", "", "", None), Problem("b", "", 'import re\ndef f():\n    """Doc."""\n', None)
    assert program_of(plain, "Here:\n```python\nx = 1\n```\nDone.\n```\ny\n```", chat=True) == "x = 1\n"
    assert program_of(plain, "```\nx = 1", chat=True) == program_of(plain, "x = 1", chat=True) == "x = 1"
    assert program_of(opened, "    return 1", chat=False) == opened.opening + "    return 1"
    assert program_of(opened, "def f(): return 1", chat=True) == opened.opening + "def f(): return 1"


@pytest.fixture
def model():
    model = torch.nn.Linear(2, 2)
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
    return model


def stage(publisher, model, version, names=("weight", "bias")):
    for name in names:
        tensor = torch.full_like(getattr(model, name), version)
        publisher.stage(version, name, tensor)
        tensor.fill_(-1)  # the trainer goes on


def values(model):
    return {value for weight in model.parameters() for value in weight.flatten().tolist()}


def test_a_refusal_leaves_the_old_version_whole(model):
    arrived = threading.Event()
    publisher = WeightPublisher(model, copy=lambda tensor, _: (tensor.clone(), arrived.is_set))

    def refused(cause):
        with pytest.raises(PublishRefused, match=cause):
            publisher.publish(1)
        assert (publisher.version, model.version, values(model)) == (0, 0, {0})

    stage(publisher, model, 1, ["weight"])
    refused("lacks 1 tensors")
    stage(publisher, model, 1, ["bias"])
    refused("still copying")
    arrived.set()
    with publisher.reading():
        refused("still in use")
    publisher.publish(1)
    assert (publisher.version, model.version, values(model)) == (1, 1, {1})


def test_versions_only_rise_and_tensors_must_fit(model):
    publisher = WeightPublisher(model)
    stage(publisher, model, 1)
    stage(publisher, model, 2)
    publisher.publish(2)
    with pytest.raises(PublishRefused, match="only rise"):
        publisher.publish(1)
    with pytest.raises(PublishRefused, match="no tensor bias of shape"):
        publisher.stage(3, "bias", torch.zeros(1))
    assert values(model) == {2}
