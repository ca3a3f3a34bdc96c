"""The test of two shares, against sums over pairs of rows and against SciPy."""

from itertools import permutations

import numpy as np
import pytest
from scipy.stats import chi2_contingency

from timeloom.rl.monitoring.shares import compare_shares, count_shares

INSIDE = np.array([[False, True]])


def shares(flags, unit):
    return count_shares(np.asarray(flags, int), INSIDE, np.asarray(unit), np.ones(len(flags)))


@pytest.mark.parametrize("seed", range(5))
def test_the_sums_are_those_over_all_pairs_of_a_unit(seed):
    random = np.random.default_rng(seed)
    cell, unit, weight = random.integers(0, 4, 30), random.integers(0, 9, 30), random.uniform(1, 3, 30)
    sets = random.random((5, 4)) < 0.5
    first, second = np.array([(a, b) for a, b in permutations(range(30), 2) if unit[a] == unit[b]]).T
    inside, pair_weight = sets[:, cell], weight[first] * weight[second]

    found = count_shares(cell, sets, unit, weight)

    assert found.share == pytest.approx(np.average(inside, 1, weight), abs=1e-7)
    assert found.first_of_pair == pytest.approx(np.average(inside[:, first], 1, pair_weight), abs=1e-7)
    both = inside[:, first] & inside[:, second]
    assert found.both_of_pair == pytest.approx(np.average(both, 1, pair_weight), abs=1e-7)


@pytest.mark.parametrize("copies", [1, 14])
def test_it_is_the_g_test_on_units_however_often_their_rows_repeat(copies):
    sides = [(np.arange(units) < inside, np.arange(units)) for inside, units in ((30, 100), (40, 80))]
    change = compare_shares(*(shares(flags.repeat(copies), unit.repeat(copies)) for flags, unit in sides))

    expected = chi2_contingency([[30, 70], [40, 40]], correction=False, lambda_="log-likelihood").statistic
    assert change.deviance[0] == pytest.approx(expected, rel=1e-5)


def test_rows_count_where_a_value_is_drawn_afresh():
    random, unit = np.random.default_rng(0), np.arange(4000) // 20
    change = compare_shares(*(shares(random.random(4000) < share, unit) for share in (0.3, 0.4)))
    assert change.deviance[0] > 40  # On 200 units it would be 4.4, and on 4,000 rows 88.


def test_one_huge_unit_with_a_rare_value_is_one_draw():
    before = shares(np.arange(10_000) < 50, np.arange(10_000))
    unit = np.append(np.zeros(400, int), 1 + np.arange(600) // 10)
    assert compare_shares(before, shares(unit == 0, unit)).deviance[0] < 10  # A chance of 1 in 200 gives 8.


def test_a_huge_unit_does_not_hide_a_value_that_many_units_newly_have():
    unit = np.append(np.zeros(700, int), 1 + np.arange(300) // 5)
    change = compare_shares(shares(np.zeros(1000), unit), shares(np.arange(1000) % 3 == 0, unit))
    assert change.deviance[0] > 25


def test_votes_do_not_count_against_a_much_smaller_log_if_heavy_units_could_explain_them():
    before = shares(np.zeros(1000), np.append(np.zeros(700, int), 1 + np.arange(300) // 5))
    now = shares(np.arange(3000) % 3 == 0, np.arange(3000))
    assert compare_shares(before, now).deviance[0] < 5 < 25 < compare_shares(before, now, False).deviance[0]
