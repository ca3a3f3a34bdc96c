"""A policy's `MarginalScores` on held-out episodes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri
from threadpoolctl import threadpool_limits

from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.cpe.checks import FailedCheck
from timeloom.rl.cpe.data.discounting import Floats
from timeloom.rl.cpe.data.episodes import Episodes, MarginalScores, ModelError
from timeloom.rl.cpe.marginal.basis import Basis, TimeBasis
from timeloom.rl.cpe.marginal.description import PolicyModels
from timeloom.rl.cpe.marginal.logger_values import td_errors
from timeloom.rl.cpe.marginal.models import MarginalModels, OutputModels
from timeloom.rl.cpe.marginal.own_values import OwnValues
from timeloom.rl.cpe.marginal.products import longer_products
from timeloom.rl.cpe.marginal.regression import Inputs
from timeloom.rl.cpe.marginal.sequences import (
    completeness_weights,
    is_complete,
    unreached_share,
)
from timeloom.rl.cpe.marginal.weights import Balanced, balance

_UNREACHED = FailedCheck("unreached", "the horizon reaches beyond the longest episode")
_UNBALANCED = FailedCheck(
    "imbalance", "the policy leads to states or steps that the log seldom or never shows"
)


@dataclass(frozen=True)
class DescribedRows:
    """Held-out rows, with the `columns` that `MarginalModels.describe` gave for one policy."""

    episodes: Episodes
    rewards: Floats
    columns: Mapping[str, Inputs]
    output: int
    models: OutputModels
    hides_state: bool
    """Whether the Markov test fails for that policy."""
    own_values: OwnValues | None = None

    @classmethod
    def of(
        cls,
        models: MarginalModels,
        policy: PolicyModels,
        episodes: Episodes,
        rewards: Floats,
        columns: Mapping[str, Inputs],
        output: int,
    ) -> "DescribedRows":
        own = policy.hides_state[output], policy.own_values.get(output)
        return cls(episodes, rewards, columns, output, models.output(output), *own)

    def of_logger(self) -> MarginalScores:
        """The logged returns. If some are cut off, the complete rows are weighted to stand for all."""
        ones = np.ones(self.episodes.rows)
        if is_complete(self.episodes).all():
            return MarginalScores(self._logged(), ones, self._noise(), ModelError(0, None))
        return self.near_logger(ones)

    def near_logger(self, ratios: Floats) -> MarginalScores:
        """Of a policy with these action ratios, which departs from the logger only by exploring less."""
        is_hidden, nothing = self.models.hides_state, np.zeros(len(ratios))
        basis = TimeBasis(self.episodes) if is_hidden else self._basis([])
        return self._scores(ratios, basis, is_hidden, nothing, nothing)

    def of_policy(self, ratios: Floats) -> MarginalScores:
        """Of the policy that the columns describe."""
        if self.own_values:
            return self._from_own_values(self.own_values, ratios)
        effect, departures = self._own("policy effect").astype(np.float64), self.columns["departures"]
        basis = TimeBasis(self.episodes) if self.hides_state else self._basis([departures, effect])
        return self._scores(ratios, basis, self.hides_state, effect, self._own("logged effect") - effect)

    def _from_own_values(self, values: OwnValues, ratios: Floats) -> MarginalScores:
        """With the policy's values in the logger's place. They leave it no further effect."""
        episodes = self.episodes
        own = {
            "values": self._own("own values"),
            "noise": self._own("own noise"),
            "logged effect": self._own("own luck"),
            "policy effect": np.zeros(episodes.rows, np.float32),
        }
        columns = {f"{name} {self.output}": column for name, column in own.items()}
        columns["departures"] = np.column_stack([self._own("own step mean"), self.columns["departures"]])
        models = replace(self.models, td_size=values.td_size, td_spread=values.td_spread)
        rows = replace(self, columns={**self.columns, **columns}, models=models, own_values=None)
        found = rows.of_policy(ratios)
        unshifted = self._own("own unshifted values") + self.models.logger.offset(episodes.elapsed)
        shift = np.average(found.returns - unshifted[episodes.first], weights=episodes.mass)
        changed = np.average((1 - ratios).clip(min=0), weights=episodes.row_mass)
        margin = math.hypot(found.fit.margin, THRESHOLDS.shift_error * changed * shift)
        return replace(found, fit=replace(found.fit, margin=margin))

    def _scores(
        self, ratios: Floats, basis: TimeBasis, is_hidden: bool, effect: Floats, luck: Floats
    ) -> MarginalScores:
        """`effect` is the policy's on the state's value, and `luck` the logged action's beyond that."""
        episodes, own, presence = self.episodes, self.models, completeness_weights(self.episodes)
        initial, dropped = (
            longer_products(episodes, ratios) if is_hidden else (ratios, np.zeros((len(ratios), 0)))
        )
        values = self._values() + effect
        errors = episodes.discount * (td_errors(episodes, self.rewards, values) - luck)
        noise_to_error = own.td_spread / own.value_error if own.value_error else 1
        with threadpool_limits(1, "blas"):  # On a busy machine, threads wait for each other.
            found = balance(episodes, basis, ratios * presence, initial * presence, errors, noise_to_error)
        values, weights = values + found.correction, found.weights * episodes.discount
        returns = values[episodes.first] + episodes.total(weights * td_errors(episodes, self.rewards, values))
        # The luck is taken out as far as the logged return does not share it, so that the difference gains.
        total, gains = episodes.total(weights * luck), returns - self._logged()
        if total.any():
            returns -= np.clip((gains - gains.mean()) @ total / (total @ total), 0, 1) * total
        interactions = (episodes.row_mass * presence * errors) @ dropped / len(returns)
        fit = _fit_error(found, episodes, own, float(np.linalg.norm(interactions)))
        return MarginalScores(returns, found.weights, self._noise(), fit, is_hidden)

    def _basis(self, scores: list[NDArray[Any]]) -> Basis:
        """The most important responding feature also enters as its distance from the usual.

        The log may be thin there, although users of other kinds are often in that state.
        """
        level = self._values() / self.models.logger.steps_left(self.episodes.elapsed)
        seen, usual = self.columns["ranks"][:, self.models.order], self._own("usual states")
        responding = np.hstack([seen[:, :1] - usual[:, :1], seen])
        return Basis(
            self.episodes, level, np.column_stack([*scores, usual, self.columns["usual actions"]]), responding
        )

    def _own(self, name: str) -> Inputs:
        return self.columns[f"{name} {self.output}"]

    def _logged(self) -> Floats:
        return self.episodes.total(self.episodes.discount * self.rewards)

    def _noise(self) -> Floats:
        errors = td_errors(self.episodes, self.rewards, self._values()) - self._own("logged effect")
        return np.asarray(np.column_stack([self._own("noise"), errors]) * self.episodes.discount[:, None])

    def _values(self) -> Floats:
        return np.asarray(self._own("values") + self.models.logger.offset(self.episodes.elapsed))


def _fit_error(found: Balanced, episodes: Episodes, models: OutputModels, dropped: float) -> ModelError:
    """What the value model's error can do within the basis and outside it, and what the weights leave out."""
    within = models.value_error * found.imbalance
    outside = THRESHOLDS.step_error * models.td_size * found.shift
    margin = math.hypot(ndtri(THRESHOLDS.interval_tail) * math.hypot(within, outside), found.overfit, dropped)
    if unreached_share(episodes) > THRESHOLDS.max_unreached_share:
        return ModelError(margin, _UNREACHED)
    is_balanced = found.imbalance <= THRESHOLDS.max_imbalance
    return ModelError(margin, None if is_balanced else _UNBALANCED)
