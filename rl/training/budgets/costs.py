"""The effects on the reward and on each cost in a log's rows, and the policy that any prices give there."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from timeloom.pipeline.progress import progress
from timeloom.rl.algorithms.effects.caution import cautious_scores
from timeloom.rl.algorithms.effects.trees import EffectTrees, MetricCost
from timeloom.rl.boosting.bins import Floats, Ints
from timeloom.rl.boosting.improvement import improvements
from timeloom.rl.choices import action_probabilities, masked
from timeloom.rl.cpe.marginal.regression import Inputs
from timeloom.rl.training.boosted import fill_tables
from timeloom.rl.training.sources.whole_log import WholeLog

_CHOICES_AT_ONCE = 8_192


def learn_costs(algorithm: EffectTrees, whole: WholeLog) -> None:
    """Fit the effects on each constrained metric that the model lacks.

    They count what follows under the logger, since the policy is not known before its prices are.
    """
    assert whole.raw
    metrics, settings = algorithm.task.metrics, algorithm.settings.model_copy(update={"improvements": 1})
    for name, key in algorithm.cost_keys.items():
        if name in metrics and key not in algorithm.tables.costs:
            outcome = whole.raw.outcomes[:, 1 + metrics.index(name)]
            unit = float(outcome.std()) or 1.0
            with progress(f"Learning the effects on {name}", 1) as advance:
                *_, found = improvements(replace(whole.steps, reward=outcome / unit), settings)
                tables = algorithm.tables.cost(key)
                assert isinstance(tables, MetricCost)
                fill_tables(tables, algorithm, whole, found, unit)
                advance(1)


@dataclass(frozen=True)
class PricedRows:
    """Logged rows. Outputs are the reward and then each cost, and prices are in rewards for a unit of one."""

    algorithm: EffectTrees
    effects: Tensor
    """[outputs, rows, choices, folds]"""
    logits: Tensor
    allowed: Tensor
    fold: Tensor
    weight: Tensor
    """[rows] What a row counts for in a total per episode."""

    @classmethod
    @torch.no_grad()
    def of(cls, algorithm: EffectTrees, whole: WholeLog, weight: Floats) -> "PricedRows":
        assert whole.raw
        state, offered = algorithm.filled(whole.raw.state), whole.raw.candidates
        allowed = torch.from_numpy(whole.steps.choices.allowed)
        tables = [algorithm.tables, *map(algorithm.tables.cost, algorithm.cost_keys.values())]
        size = max(1, _CHOICES_AT_ONCE // (1 if offered is None else offered.shape[1]))
        effects, logits = [], []
        for rows in (slice(start, start + size) for start in range(0, len(state), size)):
            candidates = None if offered is None else offered[rows].nan_to_num(0.0, 0.0, 0.0)
            found = [each(state[rows], allowed[rows], candidates) for each in tables]
            effects.append(torch.stack([own for own, _ in found]))
            logits.append(found[0][1])
        joined = torch.cat(effects, 1)
        joined[0] *= algorithm.reward_scale
        fold = torch.from_numpy(whole.steps.fold)
        return cls(algorithm, joined, torch.cat(logits), allowed, fold, torch.from_numpy(weight))

    def sample(self, rows: Ints) -> "PricedRows":
        """Some rows that stand for all."""
        weight = self.weight[rows] * self.weight.sum() / self.weight[rows].sum().clamp(min=1e-300)
        own = self.logits[rows], self.allowed[rows], self.fold[rows]
        return PricedRows(self.algorithm, self.effects[:, rows], *own, weight)

    @property
    def logger(self) -> Inputs:
        """[rows, choices] The fitted logger's probabilities."""
        return masked(self.logits, self.allowed).softmax(-1).numpy()

    def policy(self, prices: Floats, held_out: bool = False) -> Inputs:
        """[rows, choices] With the model's exploration. `held_out` takes the effects that never saw a row."""
        effects = torch.tensordot(torch.tensor([1.0, *-prices], dtype=torch.float32), self.effects, 1)
        if held_out:
            own = effects[torch.arange(len(self.fold)), :, self.fold]
            effects = effects + (own - effects.mean(-1))[..., None]
        settings, rarest = self.algorithm.settings, self.algorithm.tables.rarest
        scale = self.algorithm.reward_scale
        scores = scale * cautious_scores(effects / scale, self.logits, self.allowed, rarest, settings.caution)
        return action_probabilities(scores, self.allowed, settings.policy).numpy()

    def totals(self, policy: Floats) -> Floats:
        """[outputs] The policy's effects in the logged states, per episode.

        A difference of these is that of the true totals to first order: it misses that the states change.
        """
        return np.asarray(np.tensordot(self._weighted, policy, 2), np.float64)

    def spreads(self) -> Floats:
        """[outputs] By how much a row's allowed choices typically differ."""
        means = self.effects.mean(-1)
        ranges = masked(means, self.allowed).amax(-1) + masked(-means, self.allowed).amax(-1)
        return np.asarray(ranges.double().mean(-1).numpy())

    @cached_property
    def _weighted(self) -> Floats:
        return (self.effects.mean(-1) * self.weight.float()[:, None]).numpy()
