import itertools
import random
import statistics
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.storage.evaluations import Change, Score
from tokenloom.tasks.model.samples import Passage
from tokenloom.tasks.rewards.rates import pass_at, pooled_rate


@given(st.integers(1, 7).flatmap(lambda n: st.tuples(st.just(n), st.integers(1, n), st.integers(0, n))))
def test_pass_at_k_is_the_share_of_all_draws_of_k_that_hold_a_pass(case):
    samples, k, passed = case
    draws = itertools.combinations([True] * passed + [False] * (samples - passed), k)
    assert pass_at(k, samples, [passed]).value == pytest.approx(statistics.fmean(map(any, draws)))


def test_one_sample_of_each_problem_gets_wilsons_interval():
    assert pass_at(1, 1, [1] * 10 + [0] * 90) == pytest.approx((0.1, 0.0552, 0.1744), abs=1e-4)


@pytest.mark.parametrize("k", [1, 5])
def test_the_interval_holds_the_true_rate_about_95_times_in_100(k):
    draw, chances = random.Random(0), [0.0, 0.0, 0.02, 0.3, 0.9]
    truth = statistics.fmean(1 - (1 - chance) ** k for chance in chances)
    sets = ([sum(draw.random() < p for _ in range(10)) for p in draw.choices(chances, k=80)] for _ in range(400))
    rates = [pass_at(k, 10, passed) for passed in sets]
    assert 0.92 < statistics.fmean(rate.low <= truth <= rate.high for rate in rates) < 0.985
    assert statistics.fmean(rate.value for rate in rates) == pytest.approx(truth, abs=0.01)


def test_lines_of_one_problem_that_agree_do_not_narrow_the_interval():
    agreeing, apart = pooled_rate([10, 0] * 10, [10] * 20), pooled_rate([1, 0] * 100, [1] * 200)
    assert agreeing.value == apart.value == 0.5
    assert agreeing.high - agreeing.low > 2.5 * (apart.high - apart.low)
    assert pooled_rate([1, 0], [1, 9]).value == 0.1


@given(st.integers(1, 20), st.integers(0, 30), st.integers(1, 12))
def test_windows_measure_each_id_once_and_fit_the_context(start, more, context):
    windows = list(Passage(tuple(range(start + more)), start).windows(context))
    assert [id for each in windows for id in each.ids[each.start :]] == list(range(start, start + more))
    assert all(each.start >= 1 and len(each.ids) == min(context + 1, each.ids[-1] + 1) for each in windows)


@pytest.mark.parametrize(("problems", "samples", "gain"), [(164, 1, 0.0), (30, 1, 0.1), (500, 4, 0.02)])
def test_a_paired_interval_holds_the_true_change_and_is_narrower_than_the_scores_own(problems, samples, gain):
    draw, held = random.Random(0), 0

    def passed(chances, more):
        return [sum(draw.random() < each + more for _ in range(samples)) for each in chances]

    for _ in range(300):
        chances = [draw.choice([0, 0, 0, 0.9]) for _ in range(problems)]
        counts = passed(chances, 0), passed(chances, gain)
        change = Change.paired(*([each / samples for each in own] for own in counts))
        held += change.low <= gain <= change.high
    assert held / 300 > 0.92
    assert change.high - change.low < 1.4 * ((own := pass_at(1, samples, counts[1])).high - own.low)


def test_five_problems_lost_prove_nothing_and_other_problems_are_not_paired():
    before, after = (Score("pass@1", n / 164, (0, 1), (1,) * n + (0,) * (164 - n), "same") for n in (16, 11))
    assert str(after.change_from(before)) == "-3.0 (-6.1 to +0.1)"
    assert after.change_from(replace(before, problems="other")) is None
    assert Score("bits", 1.0).change_from(Score("bits", 2.0)) is None
