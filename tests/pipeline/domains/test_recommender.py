from math import log

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium.utils.env_checker import check_env

from timeloom.pipeline import UsageError, collect, sample
from timeloom.pipeline.domains.recommender import Recommender, RecommenderSettings

ID = "timeloom/Recommender-v0"


@pytest.mark.filterwarnings("error")
def test_it_is_a_gymnasium_environment():
    check_env(gymnasium.make(f"timeloom.pipeline.domains:{ID}").unwrapped)


def test_what_a_click_does():
    count, recommender = 20_000, Recommender(RecommenderSettings(topics=2))
    users = np.tile([0.5, 0.0, 4.0], (count, 1))
    items = np.tile([[1, 0, 0.9, -1, 2], [0, 1, 0, 0.5, 1]], (count, 1, 1))
    response = recommender.respond(
        users, items, np.tile([log(5), log(4)], (count, 1)), np.random.default_rng(0)
    )
    outcomes = np.column_stack([response.users, response.position_rewards, response.terminal]).round(6)
    found, counts = np.unique(outcomes, axis=0, return_counts=True)
    assert found.tolist() == [[0.2, 0, 0, 2, 0, 1], [0.5, 0, 3, 0, 0, 0], [0.5, 0.1, 2.45, 0, 1, 0]]
    assert counts / count == pytest.approx([0.5, 0.1, 0.4], abs=0.01)


def test_a_repeated_item_counts_once_and_observations_stay_in_their_space():
    env = gymnasium.make(ID, budget=300)
    env.reset(seed=0)
    steps = [env.step([4, 4, 4]) for _ in range(100)]
    assert np.any([info["clicks"] for *_, info in steps], axis=0).tolist() == [True, False, False]
    assert all(env.observation_space.contains(seen) for seen, *_ in steps)
    with pytest.raises(ValueError, match="a slate is 3 whole numbers from 0 to 9"):
        env.step([0, 1, 10])


def test_a_slate_longer_than_the_candidates_is_refused():
    with pytest.raises(UsageError, match="slate_size of 3 needs as many candidates"):
        collect(ID, 5, env_args={"candidates": 2})


def test_the_sample_is_whole_sessions_of_random_play(tmp_path):
    sample("recommender", 500, tmp_path / "log.parquet", candidates=4, slate_size=2, budget=20)
    rows = pq.read_table(tmp_path / "log.parquet").to_pylist(maps_as_pydicts="strict")
    assert len({tuple(row["slate"]) for row in rows}) == 12
    left = 20
    for row in rows:
        assert (row["state_features"][5], row["action_probability"]) == pytest.approx(
            (left, 1 / 12), abs=1e-4
        )
        clicked = [
            row["candidates"][i] for i, click in zip(row["slate"], row["clicks"], strict=True) if click
        ]
        assert row["reward"] == sum(item[7] for item in clicked) == sum(row["position_rewards"])
        left -= 1 + sum(item[7] * (1 - 0.9 * item[6]) for item in clicked)
        assert row["terminal"] == (left <= 0)
        left = 20 if row["terminal"] else left
