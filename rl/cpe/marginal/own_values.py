"""A policy's own values of a metric, as a start for `drl` in place of the logger's.

A policy can change a metric such as a count of messages many times over. The logger's values are then far
from its own, and no noise drowns the difference: an estimate that starts from them is biased, and wide.

Each round regresses the TD errors on the state and the action, takes that at the policy's actions, and adds
its sum along the logged episodes to the values. That is Q(lambda) with off-policy corrections (Harutyunyan et
al. 2016). The first round starts from values of 0, so it sums the policy's costs in the logged states.
"""

from dataclasses import dataclass, replace

import numpy as np

from timeloom.rl.cpe.data.discounting import Bools, Floats
from timeloom.rl.cpe.marginal.choices import Choices
from timeloom.rl.cpe.marginal.logger_values import LoggedSteps, LoggerValues, StepsLeft, td_errors
from timeloom.rl.cpe.marginal.noise import NoiseModel
from timeloom.rl.cpe.marginal.regression import Inputs, Regression, fit_trees
from timeloom.rl.cpe.marginal.sequences import is_complete, step_discounts, sum_of_later

_MOST_ROUNDS, _FITTED_ROWS, _LEAST_PROBABILITY = 7, 40_000, 0.005
_SETTLED = 0.05
"""A round whose effects vary by less than this share of the TD errors is not needed."""


@dataclass(frozen=True)
class _Effects:
    """Of an action on the TD error."""

    by_action: Regression
    under_logger: Regression | None
    """For what the policy leaves to the logger, or spreads thinly."""

    def __call__(self, inputs: Inputs, rows: Choices) -> tuple[Floats, Floats]:
        """That of the policy's choice, and the logged action's luck beyond it."""
        chances, logged = _likely(rows), (np.arange(len(inputs)), rows.logged)
        is_needed, effects = chances > 0, np.zeros(chances.shape)
        is_needed[logged] = True
        row, choice = np.nonzero(is_needed)
        effects[row, choice] = self.by_action(np.hstack([inputs[row], rows.vectors[row, choice]]))
        own = (effects * chances).sum(1)
        if self.under_logger:
            own += (1 - chances.sum(1)) * self.under_logger(inputs)
        return own, effects[logged] - own


@dataclass(frozen=True)
class OwnValues:
    logger: LoggerValues
    rounds: tuple[tuple[_Effects, Regression], ...]
    """Each one's effects, and their mean in the later steps."""
    td_size: float
    td_spread: float
    """The mean absolute TD error under the policy's actions, and the root of the mean square."""
    noise: NoiseModel

    @classmethod
    def fit(
        cls,
        logger: LoggerValues,
        steps: LoggedSteps,
        output: int,
        rows: Choices,
        kinds: Floats,
        ratios: Floats,
        seed: int,
    ) -> "OwnValues":
        """`rows` are those of `steps`. `kinds` say how the policy usually treats such a user."""
        steps = steps.head(_FITTED_ROWS)
        episodes, rows, outcome = steps.episodes, rows.head(steps.episodes.rows), steps.outcomes[:, output]
        inputs, known = _inputs(logger, steps.states, rows, kinds[: episodes.rows]), is_complete(episodes)

        def fit(inputs: Inputs, target: Floats, weight: Floats | Bools) -> Regression:
            sample = steps.sample(inputs, target)
            return fit_trees(replace(sample, weight=sample.weight * weight), seed)

        def later_sum(terms: Floats) -> Floats:
            return sum_of_later(terms, step_discounts(episodes)) - terms

        leaves_some = bool((_likely(rows).sum(1) < 1 - _LEAST_PROBABILITY).any())
        rounds, (values, luck) = list[tuple[_Effects, Regression]](), np.zeros((2, episodes.rows))
        errors, count = outcome * known, later_sum(np.ones(episodes.rows))
        for _ in range(_MOST_ROUNDS):
            by_action = fit(np.hstack([inputs, steps.actions]), errors, known)
            effects = _Effects(by_action, fit(inputs, errors, known) if leaves_some else None)
            own, lucky = effects(inputs, rows)
            if rounds and own.std() <= _SETTLED * errors.std():
                break
            inputs = _with(inputs, own)
            rounds.append((effects, later := fit(inputs, later_sum(own) / count.clip(min=1e-9), count)))
            values, luck = values + _added(logger.steps_left, later, inputs, rows), luck + lucky
            errors = (td_errors(episodes, outcome, values) - luck) * known
        weights = ratios[: episodes.rows] * known
        numbers = [each[known] for each in _noise_numbers(logger.steps_left, values, rows)]
        noise = NoiseModel.fit(errors[known], steps.actions.argmax(1)[known], steps.actions.shape[1], numbers)
        size, square = np.array([np.abs(errors), errors**2]) @ weights / (weights.sum() or 1)
        return cls(logger, tuple(rounds), size, np.sqrt(square), noise)

    def describe(self, states: Inputs, rows: Choices, kinds: Floats) -> dict[str, Floats]:
        """The columns that `DescribedRows` takes in place of the logger's."""
        inputs, left = _inputs(self.logger, states, rows, kinds), self.logger.steps_left
        width, added, luck = inputs.shape[1], [], np.zeros(len(states))
        for effects, later in self.rounds:
            own, lucky = effects(inputs, rows)
            inputs, luck = _with(inputs, own), luck + lucky
            added.append(_added(left, later, inputs, rows))
        values, offset = np.sum(added, 0), self.logger.offset(rows.elapsed)
        return {
            "values": values - offset,
            "unshifted values": added[0] - offset,
            "step mean": inputs[:, width].astype(np.float64),
            "luck": luck,
            "noise": self.noise(rows.taken.argmax(1), _noise_numbers(left, values, rows)),
        }


def _likely(rows: Choices) -> Inputs:
    return rows.policy * (rows.policy >= _LEAST_PROBABILITY)


def _inputs(logger: LoggerValues, states: Inputs, rows: Choices, kinds: Floats) -> Inputs:
    return _with(logger.inputs(states, rows.elapsed), kinds)


def _with(inputs: Inputs, more: Floats) -> Inputs:
    return np.column_stack([inputs, more.astype(np.float32)])


def _added(left: StepsLeft, later: Regression, inputs: Inputs, rows: Choices) -> Floats:
    """What a round adds to the values. Its effect is the last of the `inputs`."""
    return np.asarray(inputs[:, -1] + (left(rows.elapsed) - 1) * later(inputs))


def _noise_numbers(left: StepsLeft, values: Floats, rows: Choices) -> list[Floats]:
    return [values / left(rows.elapsed), rows.elapsed]
