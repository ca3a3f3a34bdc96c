"""The report's `exploration`: what each epsilon would cost, and what the next log could then detect."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from timeloom.rl.cpe.data.encoding import Actor, FeatureEncoder
from timeloom.rl.cpe.data.episodes import Scores
from timeloom.rl.cpe.explanation.estimates import weighted_estimates
from timeloom.rl.cpe.inference.bootstrap import BootstrapEstimate
from timeloom.rl.cpe.inference.experiment import DETECTABLE_STDERRS
from timeloom.rl.cpe.inference.verdict import PolicyComparison
from timeloom.rl.cpe.policies.target import TargetPolicy, defers
from timeloom.rl.cpe.policies.trained import ModelPolicy, with_exploration
from timeloom.rl.cpe.scoring.nuisance_models import NuisanceModels
from timeloom.rl.cpe.scoring.policy_scores import ScoredPolicy
from timeloom.rl.cpe.scoring.references import logged_part
from timeloom.rl.report.schema import ExplorationLevel, Interval, Report

LEVELS = (0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3)
CHANGED_SHARE = 0.1
"""The successor that the next log is to judge takes another action in this share of the decisions."""

_ROWS = 2048
_LEAST_EXPLORATION = 1e-3
"""The median probability of other actions than the likeliest, below which a policy does not explore."""
_DIGITS = 4


class PolicySample:
    """A policy's probabilities in some training rows: those in which it decides, and has a choice."""

    def __init__(self, nuisance: NuisanceModels, policy: TargetPolicy) -> None:
        self._kind, self._policy, raw = nuisance.kind, policy, nuisance.raw
        self._raw = raw[torch.from_numpy(np.random.default_rng(0).permutation(len(raw))[:_ROWS])]
        self._own = self._decided(policy)
        self._allowed = self._own >= 0 if self._raw.allowed is None else self._raw.allowed
        self._is_open = ~defers(self._own) & (self._allowed.sum(1) > 1)

    @property
    def explores(self) -> bool:
        """Also true if it never chooses, as there is then nothing to explore."""
        return not float((1 - self._own.amax(1))[self._is_open].median()) < _LEAST_EXPLORATION

    @property
    def epsilon(self) -> float:
        """A model's setting. Of any other policy, the share that it spreads evenly in every row."""
        if isinstance(self._policy, ModelPolicy):
            return self._policy.model.settings.policy.epsilon
        floors = self._own.where(self._allowed, torch.inf).amin(1) * self._allowed.sum(1)
        return round(float(floors[self._is_open].min()), _DIGITS) if self._is_open.any() else 0.0

    @property
    def can_vary(self) -> bool:
        return bool(self._is_open.any()) and (self.epsilon < 1 or isinstance(self._policy, ModelPolicy))

    def at(self, epsilon: float) -> TargetPolicy:
        if isinstance(self._policy, ModelPolicy):
            return ModelPolicy(with_exploration(self._policy.model, {"epsilon": epsilon}))
        return _Remixed(self._policy, self.epsilon, epsilon)

    def weight_variances(self, levels: list[float]) -> list[float]:
        """At each epsilon, that of the importance ratio of an action other than the policy's likeliest."""
        greedy, uniform = (self._decided(self.at(each))[self._is_open] for each in (0.0, 1.0))
        others = (uniform > 0).scatter(1, greedy.argmax(1, keepdim=True), False)
        chances = (torch.lerp(greedy, uniform, each) for each in levels)
        by_row = ((1 / each - 1).where(others, 0.0).sum(1) / others.sum(1).clamp(min=1) for each in chances)
        return [float(each.mean()) for each in by_row]

    def _decided(self, policy: TargetPolicy) -> Tensor:
        raw = self._raw
        return self._kind.act(self._kind.actor(policy), raw.state, raw.allowed, raw.candidates).double()


@dataclass(frozen=True)
class _Remixed(TargetPolicy):
    """A policy with its `own` share of uniformly random actions replaced by `epsilon`."""

    policy: TargetPolicy
    own: float
    epsilon: float

    def actor(self, encoder: FeatureEncoder) -> Actor:
        actor = self.policy.actor(encoder)

        def act(state: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
            decided = actor(state, allowed, candidates)
            uniform = torch.ones_like(decided) if allowed is None else allowed.to(decided.dtype)
            uniform = uniform / uniform.sum(1, keepdim=True)
            rest = (decided - self.own * uniform).where(decided > (self.own + 10**-_DIGITS) * uniform, 0.0)
            rest = (rest / rest.sum(1, keepdim=True)).where(rest.any(1, keepdim=True), uniform)
            return torch.lerp(rest, uniform, self.epsilon) * ~defers(decided)[:, None]

        return act


class ExplorationCurve:
    """The value is taken to be linear in epsilon, as it is for episodes of one step.

    The line goes through the policy's own estimate, and one of the same policy at a distant epsilon.
    """

    def __init__(self, scored: ScoredPolicy, sample: PolicySample) -> None:
        self._own = sample.epsilon
        self._levels = sorted({*LEVELS, self._own})
        self._other = LEVELS[-1] if self._own < LEVELS[-1] / 2 else 0.0
        self._change = _change(scored, sample.at(self._other))
        self._variances, self._noise = sample.weight_variances(self._levels), _noise(scored.reward)

    def levels(self, report: Report) -> list[ExplorationLevel]:
        found, change = [], self._change if report.difference else None
        for epsilon, variance in zip(self._levels, self._variances, strict=True):
            cost = gain = None
            if change and report.difference and report.difference.value is not None:
                scale = -epsilon / (self._other - self._own)
                lower, upper = sorted(scale * end + 0.0 for end in change.interval())
                cost = Interval(value=scale * change.value + 0.0, lower=lower, upper=upper)
                gain = report.difference.value + change.value * (epsilon - self._own) / (
                    self._other - self._own
                )
            size = DETECTABLE_STDERRS * np.sqrt(CHANGED_SHARE * variance * self._noise / report.episodes)
            detectable = float(size) if np.isfinite(size) else None
            found.append(ExplorationLevel(epsilon=epsilon, cost=cost, gain=gain, detectable_gain=detectable))
        return found


def _change(scored: ScoredPolicy, other: TargetPolicy) -> BootstrapEstimate | None:
    """The `other` policy's value less the scored one's, if both have a reliable estimate by weights."""
    assert scored.marginal
    nuisance, marginal = scored.nuisance, scored.marginal
    found = nuisance.predict(other, scored.held_out, {}, is_checked=True, describe=marginal.describe)
    logged = logged_part(scored.reward)
    theirs = marginal.with_policy(replace(logged, episodes=found.episodes), 0, found.described)
    own = replace(logged, marginal=scored.reward.marginal)
    after, before = (weighted_estimates(each, nuisance.settings) for each in (theirs, own))
    change = PolicyComparison(after, before).difference
    return change if change and np.isfinite(change.interval()).all() else None


def _noise(scores: Scores) -> float:
    """The variance that the TD errors add to one episode's return. NaN if nothing tells it."""
    if not scores.logged_marginal:
        return np.nan
    weighted = scores.episodes.row_mass * scores.logged_marginal.noise[:, 0]
    return float(weighted @ weighted) / len(scores.episodes.first)
