"""Discrete and parametric actions: a policy gives a probability to each of a row's choices."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from timeloom.rl.algorithms.candidates import same_action
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.actions.equal_candidates import find_equal_candidates
from timeloom.rl.cpe.actions.favourite import choose_favourite, favourite_ratios
from timeloom.rl.cpe.actions.kind import ActionKind, Weigher
from timeloom.rl.cpe.actions.propensities import PropensityWeigher
from timeloom.rl.cpe.data.discounting import Bools, Floats
from timeloom.rl.cpe.data.encoding import Actor, has_true_probabilities, raw_step
from timeloom.rl.cpe.data.episodes import Episodes
from timeloom.rl.cpe.data.row_sets import RowSet
from timeloom.rl.cpe.data.transitions import StateBatch, Transitions
from timeloom.rl.cpe.inference.overlap import log_ratios, surely_unsupported
from timeloom.rl.cpe.nuisance.behaviour import fit_behaviour, logger_probabilities
from timeloom.rl.cpe.nuisance.ensemble import Ensemble, FitOptions
from timeloom.rl.cpe.nuisance.never_taken import NeverTaken, find_never_taken
from timeloom.rl.cpe.policies.target import TargetPolicy, defers
from timeloom.rl.loading.decoding import LIST_COLUMNS, matrix
from timeloom.rl.next_states import draw

_ROWS_AT_ONCE = 4096


class ChoiceActions(ActionKind):
    has_choices = True

    @cached_property
    def by_position(self) -> bool:
        """Whether the log gives equal candidates the probability of one position."""
        return find_equal_candidates(self.dataset).by_position

    def read(self, rows: RowSet, columns: Sequence[str]) -> Generator[tuple[Batch, pa.Table, Tensor]]:
        """A batch's `action_probability` counts all equal candidates. The table's is as it was logged."""
        for batch, table, has_action in super().read(rows, columns):
            if self.by_position and batch.action_probability is not None:
                batch.action_probability = batch.action_probability * _copies(batch)
            yield batch, table, has_action

    def encode(self, raw: Batch, later: bool = False) -> StateBatch:
        return self.encode_columns(*raw_step(raw, later))

    def encode_columns(
        self, state: Tensor, action: Tensor | None, allowed: Tensor | None, candidates: Tensor | None
    ) -> StateBatch:
        """Encode raw columns. Without an `action`, the first choice stands in for it."""
        if action is None:
            action = torch.zeros(len(state), dtype=torch.int64)
        elif candidates is not None:
            action = same_action(action, allowed, candidates).int().argmax(1)
        choices = max(1, len(self.actions.names)) if candidates is None else candidates.shape[1]
        policy = one_hot(action, choices).float()
        vectors = None if candidates is None else self.encoder.action_vectors.forward(candidates)
        allowed = policy >= 0 if allowed is None else allowed
        return StateBatch(self.encoder.states.forward(state), vectors, allowed, policy, action)

    def with_policy(
        self, policy: TargetPolicy, encoded: StateBatch, raw: Batch, later: bool = False
    ) -> StateBatch:
        state, action, allowed, candidates = raw_step(raw, later)
        decided = self.act(self.actor(policy), state, allowed, candidates)
        if (deferred := defers(decided)).any():
            logged = one_hot(encoded.logged, decided.shape[1]).float()
            return replace(encoded, policy=logged.where(deferred[:, None], decided), deferred=deferred)
        return replace(encoded, policy=_merged(decided, action, allowed, candidates), deferred=None)

    def fit_logger(self, rows: RowSet, raw: Batch, data: Transitions, options: FitOptions) -> "_Logger":
        return _Logger(self, fit_behaviour(data, options), find_never_taken(self.dataset, rows))

    def weigher(
        self, policy: TargetPolicy, logger: "_Logger | None", rows: int, rarest: float | None
    ) -> Weigher:
        return _Weigher(self, policy, logger, rarest)

    def with_ratios(self, data: Transitions, raw: Batch, logger: "Callable[[], _Logger]") -> Transitions:
        pieces = torch.split(torch.arange(len(data.unit)), _ROWS_AT_ONCE)
        fitted = torch.cat([logger().probabilities(data.now[rows], raw[rows]) for rows in pieces])
        target, logged = (data.now.at_logged(each[..., None])[:, 0] for each in (data.now.policy, fitted))
        if has_true_probabilities(self.dataset) and raw.action_probability is not None:
            logged = raw.action_probability
        ratio = target / logged.clamp(min=1e-6)
        if data.now.deferred is not None:
            ratio = ratio.masked_fill(data.now.deferred, 1)
        return replace(data, ratio=ratio, logger=fitted)

    def actor(self, policy: TargetPolicy) -> Actor:
        return policy.actor(self.encoder)

    def draw_action(self, decided: Tensor, candidates: Tensor | None, generator: torch.Generator) -> Tensor:
        action = draw(decided, generator).flatten()
        return action if candidates is None else candidates[torch.arange(len(action)), action]


@dataclass(frozen=True)
class _Logger:
    """A classifier of the logged choice, and the actions that single ids or sparse features rule out."""

    kind: ChoiceActions
    network: Ensemble
    never_taken: NeverTaken | None

    def __call__(self, state: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
        return logger_probabilities(self.network, self.kind.encode_columns(state, None, allowed, candidates))

    def probabilities(self, encoded: StateBatch, raw: Batch) -> Tensor:
        """[rows, choices], float64."""
        found = logger_probabilities(self.network, encoded)
        return _merged(found, raw.action, raw.allowed, raw.candidates).double()


class _Weigher(PropensityWeigher):
    def __init__(
        self, kind: ChoiceActions, policy: TargetPolicy, logger: _Logger | None, rarest: float | None
    ) -> None:
        super().__init__(kind, rarest)
        self._kind, self._policy, self._logger = kind, policy, logger
        self.columns += LIST_COLUMNS if logger and logger.never_taken else ()

    def __call__(self, batch: Batch, table: pa.Table) -> tuple[StateBatch, dict[str, Floats]]:
        encoded = self._kind.with_policy(self._policy, self._kind.encode(batch), batch)
        self.counts.add(batch, encoded.policy, batch.candidates, encoded.deferred)
        decides = np.ones(len(batch), np.bool_) if encoded.deferred is None else ~encoded.deferred.numpy()
        found = self._weigh(batch, table, encoded, decides)
        return encoded, found | {"log_ratio": np.where(decides, found["log_ratio"], 0)}

    def _weigh(self, batch: Batch, table: pa.Table, encoded: StateBatch, decides: Bools) -> dict[str, Floats]:
        policy = encoded.policy.double().numpy()
        policy /= policy.sum(1, keepdims=True)
        taken = np.arange(len(policy)), encoded.logged.numpy()
        stated = table["action_probability"].to_numpy()
        logged = stated * _copies(batch).numpy() if self._kind.by_position else stated
        if self._logger is None:
            return {"log_ratio": log_ratios(logged, policy[taken])}
        fitted = self._logger.probabilities(encoded, batch).numpy()
        least = self._least(1 / encoded.allowed.sum(1).double().numpy())
        ruled_out = self._logger.never_taken(table) if self._logger.never_taken else False
        never, proven = ((fitted < least[:, None]) | ruled_out) & decides[:, None], np.zeros(len(policy))
        likeliest, chance = fitted.argmax(1), logged if self._rarest is not None else fitted[taken]
        if "action_probabilities" in table.column_names:
            complete = pc.equal(pc.list_value_length(table["action_probabilities"]), policy.shape[1])
            given = matrix(table.filter(complete), "action_probabilities", policy.shape[1])
            is_given = np.zeros(policy.shape, np.bool_)
            is_given[complete.to_numpy()] = ~np.isnan(given)
            proven[complete.to_numpy()] = (policy[complete.to_numpy()] * (given == 0)).sum(1)
            never &= ~is_given
            likeliest[complete.to_numpy()] = np.nan_to_num(given).argmax(1)
        if self._rarest is not None:
            proven = np.maximum(proven, surely_unsupported(stated, policy[taken]))
        suspected = (policy * never).sum(1)
        found = self._compare(batch, logged, fitted[taken], policy[taken], least, suspected, never[taken])
        choices = encoded.allowed.sum(1).numpy()
        return found | {
            "proven": proven,
            "favourite": favourite_ratios(chance, choices, likeliest == taken[1]),
        }

    def finish(self, episodes: Episodes, found: dict[str, Floats]) -> Episodes:
        favourite = choose_favourite(episodes, found["favourite"]) if "favourite" in found else None
        return replace(super().finish(episodes, found), favourite_ratio=favourite)


def _copies(batch: Batch) -> Tensor:
    """[rows] How many of a row's candidates are the logged action."""
    return same_action(batch.action, batch.allowed, batch.candidates).sum(1).clamp(min=1)


def _merged(policy: Tensor, action: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
    """A logged action that is listed twice is one candidate, with both probabilities."""
    if candidates is None:
        return policy
    same = same_action(action, allowed, candidates)
    first = same.int().argmax(1, keepdim=True)
    return (policy * ~same).scatter_add(1, first, (policy * same).sum(1, keepdim=True))
