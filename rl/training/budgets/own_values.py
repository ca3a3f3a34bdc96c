"""A policy's own values of a metric that the action all but decides, such as a count of messages.

`drl` corrects the logger's values. Of such a metric, those are far from the values of a policy that spends
much less, and no noise drowns the difference: the estimate is then biased, and wider than it need be.
"""

from dataclasses import replace

import numpy as np

from timeloom.rl.cpe.data.discounting import Floats
from timeloom.rl.cpe.marginal.logger_values import LoggedSteps, td_errors
from timeloom.rl.cpe.marginal.models import Choices, OutputModels
from timeloom.rl.cpe.marginal.regression import Inputs, Regression, fit_trees
from timeloom.rl.cpe.marginal.scores import DescribedRows
from timeloom.rl.cpe.marginal.sequences import step_discounts, sum_of_later

_FITTED_ROWS, _LEAST_PROBABILITY = 40_000, 0.005
_LEAST_EXPLAINED = 0.5
"""The share of a metric's variance that the state and the action must explain."""


class OwnValues:
    """Of one output, in the training rows."""

    def __init__(self, steps: LoggedSteps, output: int, models: OutputModels, seed: int) -> None:
        self._steps, self._seed, episodes = steps, seed, steps.episodes
        self._sample = np.random.default_rng(seed).permutation(episodes.rows)[:_FITTED_ROWS]
        self._inputs = models.logger.inputs(steps.states, episodes.elapsed)
        outcome, with_action = steps.outcomes[:, output], np.hstack([self._inputs, steps.actions])
        self._immediate = self._fit(with_action, outcome)
        self._at_logged = self._immediate(with_action)
        self.suits = bool(np.var(outcome - self._at_logged) < (1 - _LEAST_EXPLAINED) * outcome.var())

    def __call__(self, rows: DescribedRows, choices: Choices) -> DescribedRows:
        """`rows` with the values of the policy in `choices`: its outcomes along the logged episodes."""
        episodes, logger, name = rows.episodes, rows.models.logger, f" {rows.output}"
        row, choice = np.nonzero(choices.policy >= _LEAST_PROBABILITY)
        each = self._immediate(np.hstack([self._inputs[row], choices.vectors[row, choice]]))
        now = np.bincount(row, each * choices.policy[row, choice], episodes.rows).astype(np.float64)
        later, count = (sum_of_later(x, step_discounts(episodes)) - x for x in (now, np.ones(episodes.rows)))
        mean = self._fit(self._inputs, later / count.clip(min=1e-9), count)(self._inputs)
        values, luck = now + (logger.steps_left(episodes.elapsed) - 1) * mean, self._at_logged - now
        errors = td_errors(episodes, rows.rewards, values) - luck
        size = float(np.abs(errors).mean())
        columns = {
            f"values{name}": values - logger.offset(episodes.elapsed),
            f"policy effect{name}": np.zeros(episodes.rows),
            f"logged effect{name}": luck,
            f"noise{name}": np.full(episodes.rows, errors.std()),
            "departures": np.column_stack([now, rows.columns["departures"]]),
        }
        own = {key: np.asarray(column, np.float32) for key, column in columns.items()}
        models = replace(rows.models, errors=errors, td_size=size)
        return replace(rows, columns={**rows.columns, **own}, models=models)

    def _fit(self, inputs: Inputs, target: Floats, weight: Floats | float = 1.0) -> Regression:
        sample = self._steps.sample(inputs, target)
        return fit_trees(replace(sample, weight=sample.weight * weight).take(self._sample), self._seed)
