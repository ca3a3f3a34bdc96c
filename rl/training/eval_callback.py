"""Evaluates a model on the select split while it trains, and keeps the best checkpoint."""

import math
import time
from collections.abc import Callable
from functools import partial

from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.progress import log
from timeloom.rl.cpe.selection import SCORE, SelectionMetric
from timeloom.rl.models.model import Model
from timeloom.rl.training.choice.contest import Contest
from timeloom.rl.training.update.learner import Learner
from timeloom.rl.training.validation_losses import HELD_OUT_SCORE, select_statistics

_SHORTEST_INTERVAL = 1_000
"""The fewest updates between evaluations by default. A small dataset's epoch is faster than an evaluation."""


class EvalCallback:
    """Evaluates checkpoints on the select split, if there is one. Only rank 0 runs it."""

    def __init__(self, learner: Learner, dataset: Dataset | None, contest: Contest | None = None) -> None:
        """A `contest` lends the models that it has fitted for scoring."""
        self._learner, settings = learner, learner.model.settings
        self.seconds = 0.0
        self._evaluator: Callable[[Model], dict[str, float]] | None = None
        self._score = SCORE if learner.model.algorithm.is_policy else HELD_OUT_SCORE
        self._interval = self._first = settings.cpe_every or _SHORTEST_INTERVAL
        self._is_on = bool(dataset and settings.cpe and dataset.manifest.splits["select"].rows)
        if dataset and self._is_on:
            if learner.context.is_main and contest:
                self._evaluator = contest.metric
            elif learner.context.is_main:
                self._evaluator = (
                    SelectionMetric.for_training(dataset, settings.gamma, settings.time_unit, settings.seed)
                    if learner.model.algorithm.is_policy
                    else partial(select_statistics, dataset)
                )
            rows_at_once = settings.batch_size * settings.accumulate * learner.context.size
            epoch = math.ceil(dataset.manifest.splits["train"].rows / rows_at_once)
            self._interval = settings.cpe_every or max(epoch, _SHORTEST_INTERVAL)
        else:  # A checkpoint's best would stand for ever against steps that nobody scores.
            learner.best = {}

    @property
    def is_due(self) -> bool:
        return self._is_on and self._learner.step % self._interval == 0

    def evaluate(self) -> dict[str, float]:
        """Score the weights that would be saved now. A failure stops further evaluation, but not training."""
        if self._evaluator is None:
            return {}
        learner, started = self._learner, time.perf_counter()
        try:
            with learner.averaged():
                statistics = self._evaluator(learner.model)
                if learner.model.settings.keep == "best":
                    learner.keep_if_best(statistics[self._score])
        except Exception as error:  # The weights are worth more than any score of them.
            log.warning("Training goes on without CPE, and keeps its last weights: %s", error)
            self._evaluator, learner.best, statistics = None, {}, {}
        self.seconds += time.perf_counter() - started
        return statistics

    def evaluate_at_end(self) -> dict[str, float]:
        """Score the final weights, unless training was very short or they have just been scored."""
        return {} if self.is_due or self._learner.step < self._first else self.evaluate()
