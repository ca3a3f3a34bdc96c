"""Fits the candidates that suit a log, scores them on the select split, and keeps one."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.progress import log, progress
from timeloom.pipeline.settings import merged
from timeloom.rl.algorithms.registry import resolve_settings
from timeloom.rl.cpe.selection import SelectionMetric
from timeloom.rl.models.model import Model
from timeloom.rl.task import Task
from timeloom.rl.training.boosted import TreeFit, fit_trees, has_many_categories
from timeloom.rl.training.choice.defaults import SHARED, steps_for_size
from timeloom.rl.training.choice.rule import Candidate, choose
from timeloom.rl.training.run_directory.checkpoints import CheckpointRecord
from timeloom.rl.training.sources.whole_log import share_in_memory
from timeloom.rl.training.update.learner import Learner

Choice = dict[str, Any]
"""The `choice` of `train`'s result: what was `chosen`, the `reason`, and the scored `candidates`."""

_TREES = {"algorithm": "effect_trees", "cpe": False}
_MOST_TREE_ACTIONS = 200
"""Each discrete action has trees of its own."""
_SMALLEST_SAMPLE = 0.25
"""If less of the log fits in memory, a network that streams all of it is tried too."""


class Contest:
    """The candidates for one log. At most one is a network, which the training loop fits and checkpoints."""

    def __init__(self, dataset: Dataset, given: Mapping[str, Any]) -> None:
        """`given` are the user's settings."""
        self._dataset, self._kind = dataset, dataset.manifest.actions.kind
        self.shared = {key: value for key, value in given.items() if key in SHARED}
        self._trees = resolve_settings(self.shared | _TREES, self._kind)
        self._task = Task.of_dataset(dataset.manifest).for_network(self._trees.network)
        self._suits_trees = not self._task.image_shape and len(self._task.actions.names) <= _MOST_TREE_ACTIONS

    @classmethod
    def resumed(
        cls, dataset: Dataset, record: CheckpointRecord, given: Mapping[str, Any]
    ) -> "Contest | None":
        """The one that the checkpoint's network was a candidate in, if any."""
        if not record.is_candidate:
            return None
        return cls(dataset, merged(record.config, given))

    def first(self) -> dict[str, Any]:
        """The own settings of the candidate to train first: the network if one suits, and else the trees."""
        task, is_compared = self._task, not self._why_alone
        if task.image_shape or self._noise == "control":
            return self._with_budget("cql")
        if any(feature.is_list for feature in task.features) or not self._suits_trees:
            return self._with_budget("effect_net")
        if self._noise == "quiet" or (is_compared and task.environment and self._has_future):
            return self._with_budget("cql")
        is_large = share_in_memory(self._dataset, task, self._trees) < _SMALLEST_SAMPLE
        if is_large or (is_compared and any(map(has_many_categories, task.dense_features))):
            return self._with_budget("effect_net")
        return _TREES

    def decide(self, first: Learner, fit: TreeFit | None) -> tuple[TreeFit | None, Choice]:
        """The winner, or None for the network; and the reasons. `fit` is `first`'s, if it holds trees."""
        name = first.model.settings.algorithm
        if not (alone := self._why_alone):
            try:
                return self._compare(first, fit)
            except Exception as error:  # The model is worth more than any score of it.
                log.warning("The candidates cannot be compared, so %s is kept: %s", name, error)
                alone = "that failed"
        return fit, sole_choice(name, f"It suits the log. No other is compared, since {alone}.")

    @cached_property
    def metric(self) -> SelectionMetric:
        own, has_select = self._trees, self._dataset.manifest.splits["select"].rows > 0
        return SelectionMetric.for_training(
            self._dataset, own.gamma, own.time_unit, own.seed, "select" if has_select else "train"
        )

    def _compare(self, first: Learner, fit: TreeFit | None) -> tuple[TreeFit | None, Choice]:
        is_control = self._noise == "control"
        with torch.random.fork_rng(devices=[]):
            settings = self._trees.model_copy(update={"improvements": 0} if is_control else {})
            fit = fit or fit_trees(Learner(Model(first.model.task, settings)), self._dataset)
            fits = {"the logger's favourite": fit.baseline(None)}
            constant = self.metric.best_constant()
            if fixed := None if constant is None else f'always "{constant}"':
                fits[fixed] = fit.baseline(constant)
        fits |= {} if is_control else {"effect_trees": fit}
        learners = {name: each.learner for name, each in fits.items()}
        learners[first.model.settings.algorithm] = first
        backed, evidence = _evidence(fit, first.model.settings.algorithm, is_control, fixed)
        candidates = []
        with progress("Scoring the candidates", len(learners)) as advance:
            for name, learner in learners.items():
                with learner.finished():
                    selected = self.metric.select(learner.model)
                candidates.append(Candidate(name, selected, evidence if name == backed else None))
                advance(1)
        winner, why = choose(candidates)
        if (upper := winner.selected.summary()["upper"]) is not None and upper < -winner.selected.resolution:
            why += " Even so, it does clearly worse there than the logger."
            log.warning("No candidate matches the logger, which may act on something that is no feature")
        scored = [{"name": each.name} | each.selected.summary() for each in candidates]
        return fits.get(winner.name), sole_choice(winner.name, why) | {"candidates": scored}

    @property
    def _why_alone(self) -> str | None:
        if not self._dataset.manifest.splits["select"].rows:
            return "the select split is empty"
        if not resolve_settings(self.shared, self._kind).cpe:
            return "cpe is off"
        if self._trees.policy.kind == "softmax":
            return "the baselines have no scores for a softmax"
        if self._trees.reward_boost:
            return "the select split knows no reward_boost"
        return None if self._suits_trees else "trees take neither images nor so many actions"

    @property
    def _has_future(self) -> bool:
        return self._task.longest_episode > 1 and self._trees.gamma > 0

    @cached_property
    def _noise(self) -> str:
        return self.metric.noise() if self._has_future else "noisy"

    def _with_budget(self, algorithm: str) -> dict[str, Any]:
        return {"algorithm": algorithm} | steps_for_size(algorithm, self._dataset.manifest)


def _evidence(fit: TreeFit, first: str, is_control: bool, constant: str | None) -> tuple[str | None, str]:
    """The candidate, if any, that the train split speaks for, and how. Trees come first, as the safest."""
    if fit.is_validated and not (fit.is_blurred and first == "effect_net"):
        return "effect_trees", "has effects that held-out users of the train split bear out"
    if first == "effect_net":
        return first, "leaves the logger only as far as held-out users of the train split bear out"
    if first == "cql" and (is_control or not fit.has_favourite):
        return first, "plans furthest ahead, which suits control tasks and sparse rewards"
    if not fit.has_favourite:
        return constant or "effect_trees", "does best on the train split, whose logger has no favourite"
    return None, ""


def sole_choice(name: str, reason: str) -> Choice:
    return {"chosen": name, "reason": reason, "candidates": []}
