import numpy as np
import pytest

from timeloom.pipeline.collection import rollouts
from timeloom.pipeline.collection.rollouts import rollout


@pytest.mark.parametrize(
    ("settings", "total", "discounted", "horizon"),
    [
        ({}, 6, 1 + 2 * 0.25 + 3 * 0.0625, None),
        ({"horizon": 2}, 3, 1 + 2 * 0.25, 2),
        ({"horizon": 1, "time_unit": 2}, 3, 1 + 2 * 0.5, 1),
    ],
)
def test_returns_by_hand(counter, settings, total, discounted, horizon):
    result = rollout(counter(), None, episodes=9, gamma=0.25, **settings)
    assert (result["mean_return"], result["mean_discounted_return"]) == (total, discounted)
    assert (result["stderr"], result["episodes"], result["horizon"]) == (0, 9, horizon)


def test_long_episodes_count_as_much_as_short_ones(counter):
    result = rollout(counter(lengths=(1, 20)), None, episodes=400, copies=200, gamma=0)
    long = (result["mean_return"] - 1) / 209
    assert long == pytest.approx(0.5, abs=0.08)
    assert result["stderr"] == pytest.approx(209 * np.sqrt(long * (1 - long) / 399))
    assert (result["mean_discounted_return"], result["discounted_stderr"]) == (1, 0)


def test_the_horizon_replaces_a_registered_time_limit():
    def balance(state, allowed):
        return np.eye(2)[(state @ [0.1, 0.5, 10, 2] > 0).astype(int)]

    result = rollout("CartPole-v1", balance, episodes=5)
    assert (result["mean_return"], result["horizon"], result["truncated_episodes"]) == (500, 500, 5)
    assert result["mean_discounted_return"] == pytest.approx((1 - 0.99**500) / 0.01)
    assert rollout("CartPole-v1", balance, episodes=5, horizon=600)["mean_return"] == 600


def test_an_endless_episode_is_stopped_and_the_result_says_where(counter, monkeypatch, caplog):
    monkeypatch.setattr(rollouts, "ENDLESS_LIMIT", 4)
    result = rollout(counter(lengths=(10**9,)), None, episodes=1)
    assert (result["mean_return"], result["horizon"], result["stderr"]) == (10, 4, None)
    assert "stopped after 4 steps" in caplog.text


def test_the_seed_decides_the_result():
    first, again, other = (rollout("Blackjack-v1", None, episodes=200, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
