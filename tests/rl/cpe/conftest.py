import numpy as np
import pandas as pd
import pytest

from timeloom.rl import train


@pytest.fixture
def episode():
    """Builds the score rows of one episode. Unless told otherwise, the target is the logger."""

    def build(rewards, mdp_id="a", **columns):
        steps = {"mdp_id": mdp_id, "sequence_number": range(len(rewards)), "reward": rewards}
        return pd.DataFrame(steps | {"action_probability": 0.5, "target_probability": 0.5} | columns)

    return build


@pytest.fixture
def coin_scores():
    """Builds a log of fair coin flips, where heads pays 1 on average; the target shows `heads` so often."""

    def build(heads, episodes=2000, steps=1, seed=0):
        random, rows = np.random.default_rng(seed), episodes * steps
        shown = random.random(rows) < 0.5
        return pd.DataFrame(
            {
                "mdp_id": np.arange(rows) // steps,
                "sequence_number": np.arange(rows) % steps,
                "reward": shown + random.normal(0, 0.5, rows),
                "action_probability": 0.5,
                "target_probability": np.where(shown, heads, 1 - heads),
            }
        )

    return build


@pytest.fixture(scope="session")
def fit(tmp_path_factory):
    def build(data, **settings):
        folder = tmp_path_factory.mktemp("model")
        defaults = {"algorithm": "dqn", "steps": 150, "gamma": 0.9, "learning_rate": 0.01, "threads": 1}
        train(data, folder, **defaults | settings)
        return folder

    return build
