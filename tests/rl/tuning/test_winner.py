from dataclasses import replace

import numpy as np
import pytest

from timeloom.rl.cpe.inference.bootstrap import BootstrapEstimate
from timeloom.rl.tuning.records import Trial
from timeloom.rl.tuning.scoring import Score
from timeloom.rl.tuning.winner import choose, difference, finalists

DRAWS = np.random.default_rng(0).normal(size=(21, 1000))
DRAWS = (DRAWS - DRAWS.mean(1, keepdims=True)) / DRAWS.std(1, keepdims=True)


def score(value, number, error=1.0, **more):
    """Its resamples share a large error with all others, which pairing must cancel."""
    return Score(
        value, BootstrapEstimate(value, value + error * DRAWS[number] + 50 * DRAWS[20], 2000, **more), 0
    )


def winner(values, by_rollouts=False):
    trials = [Trial(number=at, settings={}, state="complete", score=x) for at, x in enumerate(values)]
    scores = [replace(score(x, at, error=at > 0), by_rollouts=by_rollouts) for at, x in enumerate(values)]
    return choose(trials, finalists(trials), lambda each: scores[each.number])[0]


@pytest.mark.parametrize(("rivals", "quantile"), [(1, 1.960), (2, 1.960), (10, 2.576), (50, 3.090)])
def test_the_bound_widens_with_the_trials(rivals, quantile):
    exact = Score(0, BootstrapEstimate(0, np.zeros(1000), 2000), 0)
    own = Score(5, BootstrapEstimate(5, np.full(1000, 5.0), 2000, margin=1.96), 0)
    assert difference(own, exact, rivals).lower == pytest.approx(5 - quantile, abs=0.01)


def test_the_luckiest_of_equals_seldom_replaces_the_default():
    luck = np.random.default_rng(1).normal(size=(300, 19))
    assert (luck.max(1) > 1.96).mean() > 0.3  # What a plain 95% interval would let through.
    assert 0 < np.mean([winner([0, *each]) != 0 for each in luck]) <= 0.07


def test_a_clear_gain_replaces_it():
    assert winner([0, 1, 3.5, *[0] * 17]) == 2
    assert winner([0, 1, 2.5, *[0] * 17]) == 0
    assert winner([0, 1, 2.5]) == 2


def test_where_rollouts_tell_trials_apart_a_smaller_lead_is_enough():
    """Errors are 1. The scores' spread is 1.48 * 2, so the prior's is 2.8, and a lead needs 1 / 2.8."""
    others = [-1, -2, -3, -4, -5, -6, -7]
    assert [winner([0, lead, *others], by_rollouts=True) for lead in (0.3, 0.42)] == [0, 1]
    assert winner([0, 2, *others]) == 0
    assert winner([0, 2, -0.5, 0.5, -1, 1, 0, 0], by_rollouts=True) == 0, "they differ only by noise"


def test_only_further_guesswork_counts_against_a_trial():
    default = score(0, 0, 0, unknown_below=30, unknown_above=30)
    assert difference(score(5, 1, 0, unknown_below=30), default, 1).lower == pytest.approx(5)
    assert difference(score(5, 1, 0, unknown_below=37), default, 1).lower == pytest.approx(-2)


def test_without_an_estimate_the_default_stays_unless_it_failed():
    trials = [Trial(number=at, settings={}, state="complete", score=at) for at in range(3)]
    assert choose(trials, finalists(trials), lambda each: Score(each.score, None, 0))[0] == 0
    trials[0] = Trial(number=0, settings={}, state="failed")
    trials[2] = trials[2].model_copy(update={"state": "infeasible"})
    assert choose(trials, finalists(trials), None)[0] == 1
