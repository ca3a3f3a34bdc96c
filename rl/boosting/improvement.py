"""Policy improvement from a log, by each choice's effect on the reward and on the next state's value.

Every fold of units gets its own models, fitted on the other folds and stopped on itself. Their mean is the
estimate, and their spread its uncertainty.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from timeloom.rl.algorithms.effects.caution import FOLDS, cautious_scores
from timeloom.rl.algorithms.effects.trees import TreeSettings
from timeloom.rl.boosting.amounts import expected_amounts
from timeloom.rl.boosting.baselines import precisions, reward_size, usual_rewards
from timeloom.rl.boosting.bins import Floats, Ints
from timeloom.rl.boosting.effects import EffectRegression, Effects
from timeloom.rl.boosting.experiment import Experiment
from timeloom.rl.boosting.forest import Forest
from timeloom.rl.boosting.linear import Basis
from timeloom.rl.boosting.logger import Logger
from timeloom.rl.boosting.relevance import relevant_features
from timeloom.rl.boosting.steps import Steps
from timeloom.rl.boosting.values import Values

_NEAR, _FAR = 0.8, 0.98
"""The decay of sums of later residuals: to detect an effect in them, and to measure its whole size."""
_REWARD_ROUNDS, _FUTURE_ROUNDS, _FEWEST_FUTURE_ROWS = 60, 80, 50_000
_PRIOR = 4.0
"""The log-odds that effects multiply the reward rather than add to it, before the evidence."""
_VALIDATED = 2.5
"""The z-score at which held-out units bear the effects out."""
_REFUTED = 2.0
"""A step is dropped if held-out units show a loss of so many standard errors."""
_SETTLED = 0.03
"""The share of decisions that a step must change for another to follow."""


@dataclass(frozen=True)
class Improved:
    """A policy, in the parts that `algorithms.effects.trees` stores."""

    columns: Ints
    """The state's features that everything below takes."""
    logger: Logger
    size: Forest
    """The logarithm of what the effects are in proportion to."""
    basis: Basis
    effects: Effects
    departures: float = 0.0
    """The share of the logged states in which it leaves the logger's favourite."""
    gain: float = 0.0
    """What a decision gains over the policy before, on held-out units."""
    is_validated: bool = False
    """Whether it departs at all, on effects that held-out units bear out."""


def improvements(steps: Steps, settings: TreeSettings) -> Iterator[Improved]:
    """The logger's favourite, and then each step of policy improvement, until held-out units refute one."""
    seed, threads = settings.seed % 2**30, settings.threads or 1
    steps = replace(steps, reward=expected_amounts(steps, seed, threads))
    columns = relevant_features(steps, seed, threads)
    steps = steps.with_columns(columns)
    logger = Logger.fit(steps, seed, threads)
    basis, size = Basis.of(steps.choices, logger.fitted), Forest.constant(len(columns), np.zeros(1))
    yield Improved(columns, logger, size, basis, Effects.none(steps.choices, basis))
    if not settings.improvements or settings.constant is not None:
        return

    usual = usual_rewards(steps, seed, threads)
    residual = steps.reward - steps.out_of_fold(np.stack(usual, axis=-1)[: len(steps)])
    regression, size = _regression(steps, logger, basis, residual, seed, threads)
    favourite = before = before_held_out = logger.fitted.argmax(axis=1)
    policy_of = _Policy(steps, logger, settings.caution)
    for step, (effects, outcome) in enumerate(_effects(steps, regression, usual, residual, policy_of)):
        policy, held_out = policy_of(effects.scores), policy_of.held_out(effects.scores)
        scores = steps.out_of_fold(effects.scores)
        gain, error = _gain(steps, logger, scores, outcome, held_out, before_held_out)
        if step and gain < -_REFUTED * error:
            return
        departures = float(np.mean(policy != favourite))
        is_validated = (
            departures > 0 and regression.evidence(effects, outcome * steps.has_target) > _VALIDATED
        )
        yield Improved(columns, logger, size, regression.basis, effects, departures, gain, is_validated)
        if step + 1 == settings.improvements or np.mean(policy != before) < _SETTLED:
            return
        before, before_held_out = policy, held_out


@dataclass(frozen=True)
class _Policy:
    """From the folds' scores, [rows, choices, folds], to each row's choice."""

    steps: Steps
    logger: Logger
    caution: float

    def __call__(self, scores: Floats) -> Ints:
        allowed = self.steps.choices.allowed
        effects, logits, mask, rarest = map(
            torch.as_tensor, (scores, self.logger.below, allowed, self.logger.rarest)
        )
        cautious = cautious_scores(effects, logits, mask, rarest, self.caution).numpy()
        return np.asarray(np.where(allowed, cautious, -np.inf).argmax(axis=1))

    def held_out(self, scores: Floats) -> Ints:
        """By the effects that were learned without the row."""
        return self(scores + (self.steps.out_of_fold(scores) - scores.mean(axis=-1))[..., None])


def _gain(
    steps: Steps, logger: Logger, scores: Floats, outcome: Floats, new: Ints, old: Ints
) -> tuple[float, float]:
    """What a decision gains by the `new` choices over the `old`, doubly robust, and its standard error."""
    rows, taken = np.arange(len(steps)), steps.choices.taken
    surprise = (outcome - logger.advantage(scores[..., None], taken)[:, 0]) * steps.has_target
    corrections = ((taken == new) * 1.0 - (taken == old)) * surprise / logger.logged
    gains, share = scores[rows, new] - scores[rows, old] + corrections, steps.weight / steps.weight.sum()
    gain = float(share @ gains)
    return gain, float(np.linalg.norm(np.bincount(steps.unit, share * (gains - gain))))


def _regression(
    steps: Steps, logger: Logger, basis: Basis, residual: Floats, seed: int, threads: int
) -> tuple[EffectRegression, Forest]:
    """Effects add to the reward or multiply it, as the evidence favours. Also gives `Improved.size`."""
    forest = reward_size(steps, seed, threads)
    size = np.exp(forest(steps.choices.state))
    weight = steps.weight * precisions(residual, size, steps.weight)
    experiment = Experiment.of(steps.choices, logger, weight, np.random.default_rng(seed))
    adds = EffectRegression(steps.choices, basis, np.ones_like(size), experiment, steps.fold, seed, threads)
    solved = [replace(adds, scale=size**power).equations(residual).solve() for power in (0, 1)]
    power = int(solved[1][1] > solved[0][1] - _PRIOR)
    return replace(adds, scale=size**power, basis=basis.sharing(solved[power][0])), forest.times(power)


def _effects(
    steps: Steps, on_reward: EffectRegression, usual: list[Floats], residual: Floats, policy_of: _Policy
) -> Iterator[tuple[Effects, Floats]]:
    """Effects under the logger's values, and then under those of the policy that the last effects give.

    Each comes with the outcome that it explains, which is a TD residual from models that never saw the row.
    """
    immediate = on_reward.fit(residual[:, None].repeat(FOLDS, axis=1), _REWARD_ROUNDS)
    if not steps.discount.any():
        yield on_reward.calibrated(immediate, residual), residual
        return
    experiment = on_reward.experiment[np.flatnonzero(steps.has_target[on_reward.experiment.rows])]
    on_future = replace(on_reward, experiment=experiment, tree_rows=max(_FEWEST_FUTURE_ROWS, len(steps) // 8))
    logger, means = policy_of.logger, np.stack(usual, axis=-1)[: len(steps)]
    unseen = _unseen_effects(
        steps, on_future, means + logger.advantage(immediate.scores, steps.choices.taken)
    )
    expected = means + logger.advantage(immediate.scores + unseen.scores, steps.choices.taken)
    residual = residual + steps.out_of_fold(logger.advantage(unseen.scores, steps.choices.taken))
    values = [Values(steps, own, fold, on_reward.seed, on_reward.threads) for fold, own in enumerate(usual)]
    gain: Floats = np.zeros_like(expected)
    reward, sweeps = expected, 2
    while True:
        for own, column in [*zip(values, reward.T, strict=True)] * sweeps:
            own.sweep(column)
        change = np.column_stack([own.change() for own in values]) + means + gain
        errors = np.column_stack([own.errors(column) for own, column in zip(values, reward.T, strict=True)])
        missed = on_future.fit_if_significant(steps.sum_ahead(errors, _NEAR))
        future = on_future.fit(change, _FUTURE_ROUNDS) + missed + unseen
        outcome = residual + steps.out_of_fold(change + logger.advantage(missed.scores, steps.choices.taken))
        effects = on_future.calibrated(immediate + future, outcome)
        yield effects, outcome
        # The logged steps stand in for the new policy's, with its gain added to their rewards.
        gain = logger.advantage(effects.scores, policy_of(effects.scores))
        reward, sweeps = expected + gain - logger.advantage(effects.scores, steps.choices.taken), 1


def _unseen_effects(steps: Steps, regression: EffectRegression, expected: Floats) -> Effects:
    """Effects on later rewards that do not pass through the features, as with fatigue that is not logged."""
    surprises = steps.reward[:, None] - expected
    near = regression.fit_if_significant(steps.sum_ahead(surprises, _NEAR))
    far = steps.out_of_fold(steps.sum_ahead(surprises, _FAR))
    return near.times(max(regression.slope(near.scores.mean(axis=-1), far), 1.0))
