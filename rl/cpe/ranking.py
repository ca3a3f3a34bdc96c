"""Scores on the select split, by which checkpoints and models are ranked."""

from timeloom.pipeline.dataset import Dataset
from timeloom.rl.cpe.clock import Clock
from timeloom.rl.cpe.episodes import Scores
from timeloom.rl.cpe.estimators import logged, point_estimate
from timeloom.rl.cpe.page import read_episodes, score_split
from timeloom.rl.model import Model

SCORE = "cpe/score"


class Ranker:
    def __init__(self, dataset: Dataset, gamma: float, time_unit: float | None, seed: int) -> None:
        self._dataset = dataset
        self._order, self._episodes = read_episodes(dataset, "select", Clock(gamma, None, time_unit))

    def __call__(self, model: Model) -> dict[str, float]:
        page = score_split(self._dataset, "select", model, self._order, self._episodes, {}, None)
        value = point_estimate(logged(Scores(page.episodes, page.outcomes[:, 0])), page.episodes)
        return {"cpe/logged": value, SCORE: value}
