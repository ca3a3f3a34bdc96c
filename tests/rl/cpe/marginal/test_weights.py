import numpy as np
import pytest
from scipy.signal import lfilter

from timeloom.rl.cpe.data.discounting import Discounting
from timeloom.rl.cpe.data.episodes import Episodes
from timeloom.rl.cpe.marginal.basis import Basis
from timeloom.rl.cpe.marginal.logger_values import td_errors
from timeloom.rl.cpe.marginal.regression import Sample, fit_best, fit_network, fit_trees
from timeloom.rl.cpe.marginal.weights import balance


def balanced(action, state):
    """Two steps of fair coin flips, and a policy that always takes action 1."""
    count = len(action)
    first, steps = 2 * np.arange(count), np.tile([0.0, 1.0], count)
    episodes = Episodes(Discounting(1), first, np.arange(count), np.ones(count, bool), steps)
    basis = Basis(episodes, np.zeros(2 * count), np.empty((2 * count, 0)), state.reshape(-1, 1).astype("f4"))
    ratios = 2.0 * action.ravel()
    return balance(episodes, basis, ratios, ratios, np.zeros(2 * count), noise_to_error=0.05)


def test_weights_are_the_ratio_of_state_distributions():
    """State 1 follows action 1 in 80% of cases, and action 0 in 20%. The ratios are 0.8 and 0.2 over 0.5."""
    random = np.random.default_rng(0)
    action = random.integers(2, size=(20_000, 2))
    state = np.column_stack([np.zeros(20_000), random.random(20_000) < 0.2 + 0.6 * action[:, 0]])
    found = balanced(action, state)
    second = found.weights[1::2]
    assert second[(action[:, 1] == 1) & (state[:, 1] == 1)] == pytest.approx(2 * 1.6, rel=0.03)
    assert second[(action[:, 1] == 1) & (state[:, 1] == 0)] == pytest.approx(2 * 0.4, rel=0.05)
    assert not second[action[:, 1] == 0].any()
    assert found.imbalance < 1e-3 < 0.3 < found.shift


def test_a_state_in_which_the_policy_was_never_followed_stays_unbalanced():
    first = np.random.default_rng(0).integers(2, size=2000)
    found = balanced(np.column_stack([first, 1 - first]), np.column_stack([np.zeros(2000), first]))
    assert found.imbalance > 0.3


def test_a_slow_harm_is_not_underrated_in_few_long_episodes():
    """The reward is a habit that drifts, and that each message wears down. The logger sends on 1 day in 10.

    The value model is exact, so its TD errors are the drift's worth, and all that they add is error. Weights
    that were fitted on the rows that they score hide over half of the harm, and with a jackknife 43%.
    """
    count, days, wear = 150, 40, 0.1
    first, steps = days * np.arange(count), np.tile(np.arange(days, dtype=float), count)
    episodes = Episodes(Discounting(1), first, np.arange(count), np.ones(count, bool), steps)
    worth, errors, overfits = (1 - 0.9 ** (days - 1 - steps)) / 0.1, [], []
    for seed in range(12):
        random = np.random.default_rng(seed)
        sent, drift = random.random((count, days)) < 0.1, random.normal(0, 0.3, (count, days))
        habit = lfilter([0, 1], [1, -0.9], drift - wear * sent).reshape(-1, 1)
        kinds = np.repeat(random.uniform(-1, 1, (count, 4)), days, axis=0)
        basis = Basis(episodes, kinds[:, 0], kinds[:, 1:], habit.astype("f4"))
        ratios, luck = 10.0 * sent.ravel(), worth * drift.ravel()
        found = balance(episodes, basis, ratios, ratios, luck, noise_to_error=0.1)
        left = td_errors(episodes, luck, found.correction)
        errors.append((found.correction[first].sum() + found.weights @ left) / count)
        overfits.append(found.overfit)
    harm = 0.9 * wear * worth[:days].sum()
    assert abs(np.mean(errors)) < 0.3 * harm < np.mean(overfits)


def test_no_weight_depends_on_the_state_that_follows_it():
    action, state = np.random.default_rng(0).integers(2, size=(2, 100, 2))
    action[0], changed = (1, 0), state.copy()
    changed[0, 1] = 1 - state[0, 1]
    before, after = balanced(action, state).weights, balanced(action, changed).weights
    assert after[0] == pytest.approx(before[0], abs=1e-6)
    assert np.abs(after - before).max() > 0.01, "the other episodes learn from it"


@pytest.mark.parametrize(
    ("function", "learner"),
    [(lambda x: x.sum(1), fit_network), (lambda x: 1.0 * (np.abs(x[:, 0]) < 0.5), fit_trees)],
)
def test_the_model_that_predicts_held_out_rows_better_is_chosen(function, learner):
    inputs = np.random.default_rng(0).normal(size=(4000, 8)).astype("f4")
    target = function(inputs).astype(float)
    regression, chosen = fit_best(Sample(inputs, target, np.ones(4000), np.arange(4000) % 5 == 0), seed=0)
    assert chosen is learner
    assert np.std(regression(inputs) - target) < 0.3 * target.std()
