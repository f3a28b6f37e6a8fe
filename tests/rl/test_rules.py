import math
import random
from dataclasses import replace

import pytest
import torch

from tokenloom import Trajectory, group_admissible
from tokenloom.tasks.rewards.rates import pass_rate
from tokenloom.tasks.rl.admission import advantages, refusal
from tokenloom.tasks.rl.curriculum import Curriculum
from tokenloom.tasks.rl.loss import kl_loss, policy_loss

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
        ({"nucleus": (0.0,)}, "misaligned"),
        ({"nucleus": (0.0, math.nan)}, "non-finite"),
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


def test_batches_take_every_problem_once_an_epoch():
    chosen = [index for batch in range(5) for index in Curriculum(range(10), 4, 0).batch(batch).indexes]
    assert sorted(chosen[:10]) == sorted(chosen[10:]) == list(range(10))
    assert chosen[:10] != chosen[10:]


def test_over_sampled_tokens_the_kl_term_has_the_gradient_of_the_true_kl():
    logits = torch.tensor([0.3, -0.5, 0.1], requires_grad=True)
    current, reference, older = (
        logits.log_softmax(0),
        torch.tensor([0.1, 0.6, 0.3]).log(),
        torch.tensor([0.4, 0.3, 0.3]),
    )
    (ours,) = torch.autograd.grad((older * kl_loss(current, older.log(), reference)).sum(), logits, retain_graph=True)
    (true,) = torch.autograd.grad((current.exp() * (current - reference)).sum(), logits)
    torch.testing.assert_close(ours, true)


def test_the_interval_is_wilsons_and_agreeing_samples_count_as_one():
    assert pass_rate([[False]] * 10) == pytest.approx((0, 0, 0.2775), abs=1e-4)
    assert pass_rate([[True] * 8] * 5 + [[False] * 8] * 5) == pytest.approx((0.5, 0.2366, 0.7634), abs=1e-4)


@pytest.mark.parametrize("spread", [0.2, 20])
def test_the_interval_covers_the_true_rate_whether_or_not_problems_differ(spread):
    draw = random.Random(0)

    def problem():
        chance = draw.betavariate(spread, 2 * spread)
        return [draw.random() < chance for _ in range(8)]

    rates = [pass_rate([problem() for _ in range(40)]) for _ in range(400)]
    assert 0.92 < sum(each.low <= 1 / 3 <= each.high for each in rates) / 400 < 0.985
