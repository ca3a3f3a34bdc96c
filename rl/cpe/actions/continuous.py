"""Continuous actions: weights are ratios of densities, kernel-smoothed if the policy has little noise."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.actions.kind import ActionKind, Weigher
from timeloom.rl.cpe.actions.propensities import PropensityWeigher
from timeloom.rl.cpe.data.discounting import Floats
from timeloom.rl.cpe.data.encoding import Actor, FeatureEncoder, raw_step
from timeloom.rl.cpe.data.episodes import Episodes
from timeloom.rl.cpe.data.row_sets import RowSet
from timeloom.rl.cpe.data.transitions import StateBatch, Transitions
from timeloom.rl.cpe.inference.overlap import log_ratios
from timeloom.rl.cpe.nuisance.behaviour import fit_behaviour, logger_probabilities
from timeloom.rl.cpe.nuisance.ensemble import FitOptions
from timeloom.rl.cpe.policies.target import TargetPolicy

_BINS = 16
_MOST_BINNED_VALUES = 2**24


class ContinuousActions(ActionKind):
    """A row's first choice is the logged action. A second one, drawn from the policy, stands for that."""

    can_recur = False

    def encode(self, raw: Batch, later: bool = False) -> StateBatch:
        state, action, _, _ = raw_step(raw, later)
        return self.encoder.only_choice(state, self.encoder.action_vectors.forward(action[:, None]))

    def with_policy(
        self, policy: TargetPolicy, encoded: StateBatch, raw: Batch, later: bool = False
    ) -> StateBatch:
        return self.with_drawn(encoded, self.act(self.actor(policy), raw_step(raw, later)[0], None, None))

    def with_drawn(self, encoded: StateBatch, actions: Tensor) -> StateBatch:
        """`encoded` with these raw actions as its policy."""
        vectors = self.encoder.action_vectors.forward(actions[:, None])
        return encoded.with_choices(vectors, torch.ones(len(actions), 1))

    def fit_logger(self, rows: RowSet, raw: Batch, data: Transitions, options: FitOptions) -> "_Logger":
        return _Logger(self.encoder, raw, data, options)

    def weigher(
        self, policy: TargetPolicy, logger: "_Logger | None", rows: int, rarest: float | None
    ) -> Weigher:
        return _Weigher(self, policy, logger, rows, rarest)

    def actor(self, policy: TargetPolicy) -> Actor:
        centres = policy.actor(self.encoder)

        def act(state: Tensor, *_: object) -> Tensor:
            centre = centres(state, None, None)
            uniform = torch.rand_like(centre, dtype=torch.float64).numpy()
            drawn = policy.kernel(policy.noise).draw(centre.double().numpy(), uniform)
            return torch.from_numpy(drawn).float()

        return act if policy.noise else centres

    def draw_action(self, decided: Tensor, candidates: Tensor | None, generator: torch.Generator) -> Tensor:
        return decided.flatten(0, 1)


class _Logger:
    """A classifier of the bin that each entry of the logged action falls in."""

    def __init__(self, encoder: FeatureEncoder, raw: Batch, data: Transitions, options: FitOptions) -> None:
        self._states = encoder.states
        self._low, high = torch.tensor([(each.low, each.high) for each in encoder.actions.features]).T
        self._span, entries = high - self._low, len(high)
        self.uniform_density = float(1 / self._span[self._span > 0].double().prod())
        rows = slice(max(100, _MOST_BINNED_VALUES // (entries * (encoder.states.width + entries))))
        binned = self._binned(data.now.state[rows], raw.action[rows])
        unit, mass = (each[rows].repeat_interleave(entries) for each in (data.unit, data.mass))
        self._network = fit_behaviour(replace(data, now=binned, unit=unit, sample_weight=mass), options)

    def __call__(self, state: Tensor, *_: object) -> Tensor:
        binned = self._binned(self._states.forward(state), self._low.expand(len(state), -1))
        bins = torch.multinomial(logger_probabilities(self._network, binned), 1).view(len(state), -1)
        return torch.addcmul(self._low, self._span / _BINS, bins + torch.rand(bins.shape))

    def density(self, encoded: StateBatch, action: Tensor) -> Floats:
        """[rows] The fitted density at these raw actions."""
        binned = self._binned(encoded.state, action)
        masses = binned.at_logged(logger_probabilities(self._network, binned)[..., None]).view(action.shape)
        return np.asarray((_BINS * masses.double()[:, self._span > 0]).prod(1).numpy() * self.uniform_density)

    def _binned(self, state: Tensor, action: Tensor) -> StateBatch:
        """A row for each entry of each action."""
        rows, entries = action.shape
        bins = ((action - self._low) / self._span * _BINS).nan_to_num().clamp(0, _BINS - 1).long().flatten()
        inputs = torch.cat([state.repeat_interleave(entries, 0), torch.eye(entries).repeat(rows, 1)], 1)
        policy = one_hot(bins, _BINS).float()
        return StateBatch(inputs, None, policy >= 0, policy, bins)


class _Weigher(PropensityWeigher):
    def __init__(
        self,
        kind: ContinuousActions,
        policy: TargetPolicy,
        logger: _Logger | None,
        rows: int,
        rarest: float | None,
    ) -> None:
        super().__init__(kind, rarest)
        self._kind, self._policy, self._logger, self._noise = kind, policy, logger, policy.noise
        scotts_rule = THRESHOLDS.smoothing * rows ** (-1 / (len(kind.actions.features) + 4))
        self._smoothing = max(self._noise, scotts_rule)

    def __call__(self, batch: Batch, table: pa.Table) -> tuple[StateBatch, dict[str, Floats]]:
        kind, policy, logger = self._kind, self._policy, self._logger
        drawn = kind.actor(policy)(batch.state, None, None)
        encoded = kind.with_drawn(kind.encode(batch), drawn)
        centre = policy.actor(kind.encoder)(batch.state, None, None) if self._noise else drawn
        kernel = policy.kernel(self._smoothing)
        target = kernel.density(batch.action.double().numpy(), centre.double().numpy())
        self.counts.add(batch, torch.ones(len(batch), 1), drawn[:, None])
        logged = table["action_probability"].to_numpy()
        if logger is None:
            return encoded, {"log_ratio": log_ratios(logged, target)}
        least = self._least(np.full(len(target), logger.uniform_density))
        fitted = logger.density(encoded, batch.action)
        suspected = (logger.density(encoded, drawn) < least).astype(np.float64)
        return encoded, self._compare(batch, logged, fitted, target, least, suspected, fitted < least)

    def finish(self, episodes: Episodes, found: dict[str, Floats]) -> Episodes:
        smoothing = self._smoothing if self._smoothing > self._noise else None
        return replace(super().finish(episodes, found), smoothing=smoothing)
