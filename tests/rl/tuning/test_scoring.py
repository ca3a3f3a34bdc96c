import numpy as np
import pytest
import torch

from timeloom.pipeline.formats.dataset import Dataset
from timeloom.rl.algorithms.registry import resolve_settings
from timeloom.rl.models.model import Model
from timeloom.rl.task import Task
from timeloom.rl.tuning.scoring import Yardstick
from timeloom.rl.tuning.winner import difference


def test_rollouts_rank_controllers_from_few_episodes(make_dataset):
    """x' = 0.8 x + 0.4 a, at a cost of |x|. Under a = -k x, the return is -|x| / (1 - g (0.8 - 0.4 k))."""
    random, gamma, (episodes, steps) = np.random.default_rng(0), 0.7, (8, 32)
    action, place = random.uniform(-1, 1, (episodes, steps)), np.zeros((episodes, steps + 1))
    place[:, 0] = np.linspace(-0.5, 0.5, episodes)
    for step in range(steps):
        place[:, step + 1] = 0.8 * place[:, step] + 0.4 * action[:, step]
    number = np.tile(np.arange(steps), episodes)
    columns = {
        "mdp_id": np.repeat(np.arange(episodes), steps),
        "sequence_number": number,
        "terminal": np.zeros(episodes * steps, bool),
        "truncated": number == steps - 1,
        "state": place[:, :-1].reshape(-1, 1),
        "next_state": place[:, 1:].reshape(-1, 1),
        "action": action.reshape(-1, 1),
        "reward": -np.abs(place[:, :-1]).ravel(),
    }
    dataset = Dataset.open(make_dataset(columns, splits=("train", "select")))
    yardstick, scores = Yardstick(dataset, gamma, None, 0), {}
    for gain in (0.0, 1.0):
        model = Model(Task.of_dataset(dataset.manifest), resolve_settings({"algorithm": "bc"}, "continuous"))
        model.algorithm.act = lambda state, *_, gain=gain: torch.clamp(-gain * state, -1, 1)
        scores[gain] = yardstick(model)
        exact = columns["reward"].mean() / (1 - gamma * (0.8 - 0.4 * gain))
        assert scores[gain].by_rollouts
        assert scores[gain].estimate.value == pytest.approx(exact, rel=0.1)
    assert difference(scores[1.0], scores[0.0], 19).lower > 0
