"""The logger's value of each state, and each action's effect on it. They serve every policy.

`drl` is unbiased with any such models, to the extent that its weights balance the states. Good ones take the
differences between users out of its variance.
"""

from dataclasses import dataclass, replace

import numpy as np

from timeloom.rl.cpe.data.discounting import Floats, Ints
from timeloom.rl.cpe.data.episodes import Episodes
from timeloom.rl.cpe.marginal.regression import Inputs, Regression, Sample, fit_best, fit_trees, importances
from timeloom.rl.cpe.marginal.sequences import following, is_complete, step_discounts, sum_of_later

_HELD_OUT_UNITS = 5
"""One unit in so many stops the fits."""
_TRACE_DECAYS = (0.9, 0.6)
"""Lambda in each round of TD(lambda): far-sighted first, then less noisy."""
_MOST_INPUTS = 24
_LEAST_GAIN = 0.01
_FEW_ROWS = 25_000


@dataclass(frozen=True)
class LoggedSteps:
    """Whole training episodes, encoded. Arrays are [rows, ...]."""

    episodes: Episodes
    states: Inputs
    actions: Inputs
    """The logged action as a vector: one-hot, or a candidate's features."""
    outcomes: Floats
    """The reward, then each metric."""

    def head(self, rows: int) -> "LoggedSteps":
        """The first episodes, with about so many rows."""
        count = (episodes := self.episodes.head(rows)).rows
        return LoggedSteps(episodes, self.states[:count], self.actions[:count], self.outcomes[:count])

    def sample(self, inputs: Inputs, target: Floats) -> Sample:
        episodes = self.episodes
        held_out = np.repeat(episodes.unit % _HELD_OUT_UNITS == 0, episodes.lengths)
        return Sample(inputs, target, episodes.row_mass, held_out)

    def fit_each(self, inputs: Inputs, targets: Inputs, seed: int) -> tuple[Regression, ...]:
        """Trees for each column of `targets`. No reward's noise enters those, so a few rows are enough."""
        rows = np.random.default_rng(0).permutation(self.episodes.rows)[:_FEW_ROWS]
        samples = (self.sample(inputs, each.astype(np.float64)).take(rows) for each in targets.T)
        return tuple(fit_trees(each, seed) for each in samples)


@dataclass(frozen=True)
class StepsLeft:
    """About how many discounted decisions an episode has left. Values are learned per such decision."""

    end: float
    gap: float
    decay: float

    @classmethod
    def of(cls, episodes: Episodes) -> "StepsLeft":
        gaps = np.diff(episodes.elapsed)[episodes.step[1:] > 0]
        gap = float(gaps.mean()) if len(gaps) else episodes.discounting.unit
        end = float(episodes.elapsed.max()) + gap
        early_ends = np.count_nonzero(episodes.terminal & (episodes.elapsed[episodes.last] + 1.5 * gap < end))
        return cls(end, gap, float(episodes.discounting.discount(gap)) * (1 - early_ends / episodes.rows))

    def __call__(self, elapsed: Floats) -> Floats:
        steps = ((self.end - elapsed) / self.gap).clip(min=1)
        return steps if self.decay == 1 else (1 - self.decay**steps) / (1 - self.decay)


@dataclass(frozen=True)
class LoggerValues:
    """The models of one reward or metric."""

    columns: Ints
    """The entries of the state that they read."""
    steps_left: StepsLeft
    mean_reward: float
    levels: tuple[Regression, ...]
    """Their sum is the value per decision left."""
    effect: Regression | None = None
    """Of the logged action on the TD error."""

    def inputs(self, states: Inputs, elapsed: Floats) -> Inputs:
        time = self.steps_left(elapsed) / self.steps_left(np.zeros(1))
        return np.column_stack([states[:, self.columns], time]).astype(np.float32)

    def values(self, states: Inputs, elapsed: Floats) -> Floats:
        inputs = self.inputs(states, elapsed)
        return self.steps_left(elapsed) * sum(level(inputs) for level in self.levels)

    def offset(self, elapsed: Floats) -> Floats:
        """The part of `values` that all states share. The rest can be kept in float32."""
        return self.steps_left(elapsed) * self.mean_reward

    def effects(self, states: Inputs, elapsed: Floats, actions: Inputs) -> Floats:
        assert self.effect
        return self.effect(np.hstack([self.inputs(states, elapsed), actions]))


def td_errors(episodes: Episodes, rewards: Floats, values: Floats) -> Floats:
    """r + discount * V(s') - V(s), and 0 where the log does not show s'."""
    later: Floats = step_discounts(episodes) * following(episodes, values)
    return is_complete(episodes) * (rewards + later - values)


def _strongest(gains: Floats) -> Ints:
    """The inputs that matter, by their shares of what trees explain."""
    order = np.argsort(-gains, kind="stable")[:_MOST_INPUTS]
    return order[gains[order] >= _LEAST_GAIN]


def fit_logger_values(
    steps: LoggedSteps, output: int, known: Ints, seed: int
) -> tuple[LoggerValues, Floats, Floats]:
    """The models, their values of `steps`, and the TD errors before the actions' effects.

    They read the `known` entries of the state, and those that help trees to predict the reward or the return.
    """
    episodes, rewards, width = steps.episodes, steps.outcomes[:, output], steps.states.shape[1]
    discounts, steps_left = step_discounts(episodes), StepsLeft.of(episodes)
    left, all_inputs = steps_left(episodes.elapsed), np.hstack([steps.states, steps.actions])
    ahead = _TRACE_DECAYS[0] * discounts
    upcoming = sum_of_later(rewards, ahead) / sum_of_later(np.ones(episodes.rows), ahead)
    columns = np.arange(width)
    if width > _MOST_INPUTS:
        targets = [rewards] + [upcoming] * bool(discounts.any())
        gains = (importances(steps.sample(all_inputs, each), seed)[:width] for each in targets)
        columns = np.unique(np.concatenate([known, *map(_strongest, gains)]))
    models = LoggerValues(columns, steps_left, float(rewards.mean()), ())
    inputs = models.inputs(steps.states, episodes.elapsed)
    level, learner = fit_best(steps.sample(inputs, upcoming), seed)
    levels, values = [level], left * level(inputs)
    for decay in _TRACE_DECAYS if discounts.any() else ():
        sample = steps.sample(
            inputs, sum_of_later(td_errors(episodes, rewards, values), decay * discounts) / left
        )
        levels.append(learner(replace(sample, weight=sample.weight * left), seed))
        values += left * levels[-1](inputs)
    errors = td_errors(episodes, rewards, values)
    sample = steps.sample(np.hstack([inputs, steps.actions]), errors)
    effect, _ = fit_best(replace(sample, weight=sample.weight * is_complete(episodes)), seed)
    return replace(models, levels=tuple(levels), effect=effect), values, errors
