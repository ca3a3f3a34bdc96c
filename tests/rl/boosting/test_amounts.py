import numpy as np
import pytest

from timeloom.rl.boosting.amounts import expected_amounts
from timeloom.rl.boosting.bins import binned
from timeloom.rl.boosting.choices import Choices
from timeloom.rl.boosting.steps import Steps

ROWS = 40_000
RANDOM = np.random.default_rng(0)
X, ACTION = RANDOM.integers(2, size=ROWS), RANDOM.integers(3, size=ROWS)
BUYS, LUCK = RANDOM.random(ROWS) < 0.1, RANDOM.lognormal(-0.5, 1, ROWS)


def denoised(reward):
    state, ones, units = binned(X[:, None] * 1.0), np.ones(ROWS), np.arange(ROWS)
    choices, yes = Choices(state, None, np.ones((ROWS, 3), bool), ACTION), ones > 0
    steps = Steps(choices, reward, 0 * ones, yes, ~yes, state[:0], ones, ones / 3, ones, units, units % 4)
    return expected_amounts(steps, 0, 1)


def test_an_amount_becomes_its_mean_for_the_state_and_the_action():
    mean = (1 + X) * np.where(ACTION == 2, 30, 10)
    found = denoised(BUYS * mean * LUCK)
    assert not found[~BUYS].any()
    np.testing.assert_allclose(found[BUYS], mean[BUYS], rtol=0.2)


@pytest.mark.parametrize(
    "reward",
    [
        1.0 * BUYS,
        LUCK,
        BUYS * (LUCK - 1),
        (np.arange(ROWS) < 100) * LUCK,
        BUYS * LUCK * np.where(ACTION == 2, 0.8 + 0.4 * X, 1),
    ],
    ids=["clicks", "never zero", "losses", "too few", "an effect that depends on the state"],
)
def test_other_rewards_stay(reward):
    assert np.array_equal(denoised(reward), reward)
