"""A small tree on first states, whose leaves differ in what the policy does or in what it gains.

It grows best first. A split scores the share of the variance of the policy's actions that it explains, plus
the evidence that the gain differs between its sides, as a share of the best such evidence at the root.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from timeloom.pipeline.formats.feature import Feature
from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.cpe.data.discounting import Floats, Ints
from timeloom.rl.cpe.explanation.columns import Column
from timeloom.rl.cpe.explanation.rules import Rule, holds, opposite
from timeloom.rl.cpe.policies.frames import state_frame
from timeloom.rl.report.schema import Condition

MOST_SEGMENTS = 6

_MOST_CONDITIONS = 3
_LEAST_SHARE = 0.02
_LEAST_EPISODES = 40
_LEAST_JUDGED = 2 * THRESHOLDS.min_effective_units
"""The effective number of held-out episodes that a leaf should get, so that its estimate can be reliable."""
_LEAST_SCORE = 0.03
_TRIES_PER_FEATURE, _FALSE_SPLITS = 20, 0.02
"""A feature's cuts count as so many independent tests, of which noise passes any in this share of roots."""
_LATER_NODES = 4
"""Below the root, the test allows for so many nodes as well."""

_MASS, _GAIN, _SQUARES, _COUNT, _WEIGHT, _WEIGHT_SQUARES, _ACTIONS = range(7)


@dataclass(frozen=True)
class TrainingEpisodes:
    """What the tree is grown on. Arrays are [episodes, ...]."""

    first_states: NDArray[np.float32]
    mass: Floats
    gains: Floats
    """A noisy estimate of what the policy gains in each."""
    actions: Floats
    """[episodes, entries] The mean of the policy's actions, one-hot or as vectors."""
    weights: Floats
    """The mean importance ratio."""


@dataclass(frozen=True)
class _Leaf:
    rule: Rule
    episodes: Ints
    score: float = 0.0
    split: tuple[int, Condition] | None = None
    """Its best one, with the column of that feature."""


def grow_rules(features: Sequence[Feature], sample: TrainingEpisodes, judged: int) -> list[Rule]:
    """Rules that partition all states. So many episodes are to be `judged` by them."""
    tree = _Tree(features, sample, judged)
    leaves = [tree.leaf((), np.arange(len(sample.mass)))]
    while len(leaves) < MOST_SEGMENTS:
        place = max(range(len(leaves)), key=lambda at: leaves[at].score)
        if not (best := leaves[place]).split:
            break
        column, condition = best.split
        frame = state_frame([features[column]], sample.first_states[best.episodes, column, None])
        meets = holds([condition], frame)
        leaves[place : place + 1] = (
            tree.leaf((*best.rule, condition), best.episodes[meets]),
            tree.leaf((*best.rule, opposite(condition)), best.episodes[~meets]),
        )
    return [each.rule for each in leaves]


class _Tree:
    def __init__(self, features: Sequence[Feature], sample: TrainingEpisodes, judged: int) -> None:
        self._columns = [Column(each, sample.first_states[:, at]) for at, each in enumerate(features)]
        self._sample, mass, count = sample, sample.mass, len(sample.mass)
        deviations = sample.actions - np.average(sample.actions, 0, mass)
        spread = np.sqrt(mass @ np.square(deviations).sum(1))
        self._actions = deviations / spread if spread > 1e-4 * np.sqrt(mass.sum()) else deviations[:, :0]
        self._least_size, self._weights = _LEAST_JUDGED * count / judged, mass * sample.weights
        if self._weights.sum() ** 2 <= 3 * self._least_size * np.square(self._weights).sum():
            self._weights = (
                mass  # Hardly any leaf can get an estimate, and the rules still tell what it does.
            )
        self._best_evidence: float | None = None

    def leaf(self, rule: Rule, episodes: Ints) -> _Leaf:
        """With its best split, if any is worth making. The first call is for the root."""
        if len(rule) == _MOST_CONDITIONS or len(episodes) < 2 * _LEAST_EPISODES or not self._columns:
            return _Leaf(rule, episodes)
        mass, gains, weights = (
            each[episodes] for each in (self._sample.mass, self._sample.gains, self._weights)
        )
        squares = np.square(mass * (gains - np.average(gains, weights=mass)))
        own = mass, mass * gains, squares, np.ones(len(mass)), weights, weights**2
        terms = np.column_stack([*own, mass[:, None] * self._actions[episodes]])
        total, splits = (
            terms.sum(0),
            [each.splits(episodes, terms, slice(_ACTIONS, None)) for each in self._columns],
        )
        tries = _TRIES_PER_FEATURE * len(splits) * (_LATER_NODES if rule else 1)
        chance = float(ndtri(_FALSE_SPLITS / 2 / tries)) ** 2
        measures = [self._measure(each.sums, total, chance + each.luck) for each in splits]
        if self._best_evidence is None:
            self._best_evidence = max(float(each[1].max()) for each in measures) + chance
        scores = [
            (explained + evidence / self._best_evidence) * each.preference
            for each, (explained, evidence) in zip(splits, measures, strict=True)
        ]
        column = int(np.argmax([each.max() for each in scores]))
        if (score := float(scores[column].max())) < _LEAST_SCORE:
            return _Leaf(rule, episodes)
        return _Leaf(rule, episodes, score, (column, splits[column].condition(int(scores[column].argmax()))))

    def _measure(self, left: Floats, total: Floats, chance: Floats) -> tuple[Floats, Floats]:
        """[splits] The share of the actions' variance explained; the gain's chi-square beyond `chance`."""
        right, share = total - left, left[:, _MASS] / total[_MASS]
        is_valid = self._is_large(left) & self._is_large(right)
        excess, balance = left - share[:, None] * total, share * (1 - share)
        explained = np.square(excess[:, _ACTIONS:]).sum(1) / (balance * total[_MASS])
        # Rare rewards make a side's own variance too small, and unequal variances the pooled one.
        unpooled = left[:, _SQUARES] * (1 - share) ** 2 + right[:, _SQUARES] * share**2
        rounding = 1e-12 * total[_GAIN] ** 2 + 1e-300
        variance = np.maximum(unpooled, balance * total[_SQUARES]) + rounding
        evidence = (excess[:, _GAIN] ** 2 / variance - chance).clip(min=0)
        # A gain against a loss counts in full, and a gain against a slightly larger one hardly at all.
        one, other = (each[:, _GAIN] / each[:, _MASS] for each in (left, right))
        evidence *= np.nan_to_num(np.square((one - other) / (np.abs(one) + np.abs(other))))
        is_valid &= (explained * total[_COUNT] > chance) | (evidence > 0)
        return np.where(is_valid, explained, 0), np.where(is_valid, evidence, 0)

    def _is_large(self, side: Floats) -> NDArray[np.bool_]:
        return np.asarray(
            (side[:, _MASS] >= _LEAST_SHARE * self._sample.mass.sum())
            & (side[:, _COUNT] >= _LEAST_EPISODES)
            & (side[:, _WEIGHT] ** 2 > self._least_size * side[:, _WEIGHT_SQUARES])
        )
