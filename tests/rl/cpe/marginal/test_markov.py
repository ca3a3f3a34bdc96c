import numpy as np
import pytest

from timeloom.rl.cpe.data.discounting import Discounting
from timeloom.rl.cpe.data.episodes import Episodes
from timeloom.rl.cpe.marginal.logger_values import LoggedSteps
from timeloom.rl.cpe.marginal.models import MarginalModels


@pytest.mark.parametrize("cost", [0, 0.06])
def test_a_cost_of_all_messages_that_falls_due_on_the_last_day_is_noticed(cost):
    """The count's spread is 3.9, so the last days alone show it by 0.06 * 3.9 * sqrt(500) = 5.2 errors."""
    users, days, random = 500, 60, np.random.default_rng(0)
    action, rewards = random.integers(2, size=(users, days)), random.normal(size=(users, days))
    rewards[:, -1] -= cost * (action.sum(1) - days / 2)
    first, elapsed = days * np.arange(users), np.tile(np.arange(days, dtype=float), users)
    episodes = Episodes(Discounting(1), first, np.arange(users), np.ones(users, bool), elapsed)
    states = random.normal(size=(episodes.rows, 1)).astype("f4")
    steps = LoggedSteps(episodes, states, np.eye(2, dtype="f4")[action.ravel()], rewards.reshape(-1, 1))
    assert MarginalModels(steps, states, seed=0).output(0).hides_state == (cost > 0)
