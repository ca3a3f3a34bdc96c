"""Conservative Q-learning: the TD loss, plus a penalty on the values of actions that the log does not show.

One addition is ours, and `narrow_weight=0` removes it. A log whose policy hardly explores ("narrow") needs
far more caution than a random one. So an imitator of the logging policy measures the narrowness: the share of
a random guess's loss that it avoids. The pull towards the logged actions grows with the narrowness and with
the future value, |mean Q - mean reward|, as the errors of bootstrapping do.
"""

import math
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from timeloom.rl.algorithms.actor_critic.sac import SAC, SACSettings
from timeloom.rl.algorithms.algorithm import VALUE, Losses, StatisticKey
from timeloom.rl.algorithms.bc import imitation
from timeloom.rl.algorithms.candidates import as_choices, same_action
from timeloom.rl.algorithms.value.dqn import DQN, OFFLINE, DQNSettings
from timeloom.rl.algorithms.value.parametric_dqn import ParametricDQN, ParametricDQNSettings
from timeloom.rl.batch import Batch
from timeloom.rl.choices import masked, pick
from timeloom.rl.networks.actors import DeterministicActor
from timeloom.rl.networks.network import Network
from timeloom.rl.task import Task

_UNIFORM_VARIANCE = 1 / 3
_CAUTION_RATE = 0.02


class DiscreteCQLSettings(DQNSettings):
    preset: Literal["default", "paper"] = "default"
    """`paper` changes the defaults to the published CQL(H) loss alone: `cql_weight` 1, the Huber loss, and no
    `narrow_weight`, `logged_share`, `bound_values`, `weight_decay` or dueling head."""
    cql_weight: NonNegativeFloat = 0.03
    """Weight of the conservative penalty (alpha in the paper), relative to the TD loss in scaled rewards."""
    narrow_weight: NonNegativeFloat = 0.04
    """Weight of a further penalty on actions that the logging policy rarely takes. The policy maximises Q -
    narrow_weight * (n * f)^2 * log(max G / G). G is the fitted logging policy, n the share of a random
    guess's loss that G avoids, and f the future value, abs(mean Q - mean reward). It is not in the paper; 0
    turns it off."""


class ParametricCQLSettings(DiscreteCQLSettings, ParametricDQNSettings):
    loss: Literal["mse", "huber"] = "mse"
    """The loss on the temporal-difference (TD) error: squared, or Huber."""


class ContinuousCQLSettings(SACSettings):
    preset: Literal["default", "paper"] = "default"
    """`paper` changes the defaults to the published CQL(H) loss alone: `cql_weight` 5, `cql_samples` 10, and
    no `narrow_weight`."""
    cql_weight: NonNegativeFloat = 0.1
    """Weight of the conservative penalty (alpha in the paper), relative to the TD loss in scaled rewards."""
    cql_samples: PositiveInt = 4
    """The number of actions drawn uniformly, and again from the policy, to estimate the penalty."""
    narrow_weight: NonNegativeFloat = 1.0
    """Weight of a pull towards the logged action a: the actor's loss gains narrow_weight * n^2 * f * (pi(s) -
    a)^2. n is the share of a random guess's squared error that a fitted logging policy avoids, and f the
    future value, abs(mean Q - mean reward). It is not in the paper; 0 turns it off."""


class RunningMean(nn.Module):
    """An exponential moving average. It is a frozen parameter, so that it is saved with the networks."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self) -> Tensor:
        return self.mean

    def add(self, value: Tensor) -> None:
        self.mean.lerp_(value, _CAUTION_RATE)


class DiscreteCQL(DQN):
    """CQL(H) (Kumar et al. 2020) on top of `DQN`.

        q: DQN's loss + cql_weight * (logsumexp over allowed actions of Q(s, .) - Q(s, a))
        imitator: -log G(a | s)

    The policy, and the choice of a', maximise Q - narrow_weight * caution * log(max G / G), where `caution`
    is a running mean of (narrowness * future value)^2.

    The paper has neither the imitator nor `logged_share`, which takes a quarter of the next state's value
    from the logged next action. It builds on QR-DQN, and its penalty weighs over ten times our 0.03.
    `preset=paper` gives its loss on a double DQN.
    """

    settings_class = DiscreteCQLSettings
    settings: DiscreteCQLSettings
    # Where the best policy can recover from any one action, pure maxima leave all actions about equal, and
    # noise picks among them. `logged_share` keeps the safer action ahead.
    defaults = DQN.defaults | OFFLINE | {"logged_share": 0.25}
    online_defaults = DQN.online_defaults | {"logged_share": 0.0, "narrow_weight": 0.0}
    presets = {
        "paper": {
            "cql_weight": 1.0,
            "narrow_weight": 0.0,
            "logged_share": 0.0,
            "bound_values": False,
            "weight_decay": 0.0,
            "loss": "huber",
            "network": {"dueling": False},
        }
    }

    def __init__(self, task: Task, settings: DiscreteCQLSettings) -> None:
        super().__init__(task, settings)
        if settings.narrow_weight:
            self.imitator = Network(task, settings.network, len(task.actions.names))
            self.caution = RunningMean()

    def act(self, state: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
        values = self.q.forward(state)
        if not self.settings.narrow_weight:
            return values
        return values - _rarity_cost(self, self.imitator.forward(state), allowed)

    def next_scores(self, batch: Batch, state: Tensor) -> Tensor:
        return self.act(state, batch.next_allowed, None)

    def losses(self, batch: Batch) -> Losses:
        values = self.q(batch.state)
        logits = self.imitator(batch.state) if self.settings.narrow_weight else None
        return _conservative_losses(self, batch, values, logits)


class ParametricCQL(ParametricDQN):
    """`DiscreteCQL` on top of `ParametricDQN`: the penalty and the imitator range over the row's candidates.

    A logged action that is not among them joins them. `logged_share` applies where the logged next action is
    among the next candidates.
    """

    settings_class = ParametricCQLSettings
    settings: ParametricCQLSettings
    defaults = ParametricDQN.defaults | OFFLINE | {"logged_share": 0.25}
    online_defaults = DiscreteCQL.online_defaults
    presets = DiscreteCQL.presets

    def __init__(self, task: Task, settings: ParametricCQLSettings) -> None:
        super().__init__(task, settings)
        self.weight_decays = {"q": settings.weight_decay}
        if settings.narrow_weight:
            self.imitator = Network(task, settings.network, 1, with_action=True)
            self.caution = RunningMean()

    def act(self, state: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
        values = super().act(state, allowed, candidates)
        if not self.settings.narrow_weight:
            return values
        return values - _rarity_cost(self, self.imitator.forward(state, candidates)[..., 0], allowed)

    def next_value(self, batch: Batch) -> Tensor:
        best = super().next_value(batch)
        if not (share := self.settings.logged_share):
            return best
        known = same_action(batch.next_action, batch.next_allowed, batch.next_candidates).any(-1)
        return best.lerp(self.target_q(batch.next_state, batch.next_action)[:, 0], share).where(known, best)

    def losses(self, batch: Batch) -> Losses:
        choices = as_choices(batch)
        values = self.q(batch.state, choices.candidates)[..., 0]
        logits = (
            self.imitator(batch.state, choices.candidates)[..., 0] if self.settings.narrow_weight else None
        )
        return _conservative_losses(self, choices, values, logits) | self.reward_losses(batch)


class ContinuousCQL(SAC):
    """CQL(H) (Kumar et al. 2020) on top of `SAC`.

        critic: SAC's loss + cql_weight * (log of the integral of exp Q(s, .) - Q(s, a))
        actor: SAC's loss + narrow_weight * narrowness^2 * future value * (pi(s) - a)^2
        imitator: (G(s) - a)^2

    The paper has no imitator and no such term for the actor. It estimates the integral from 10 actions of
    each source, where the default is 4, and its penalty has a far larger weight than our 0.1, or a learned
    one. `preset=paper` gives its loss.
    """

    settings_class = ContinuousCQLSettings
    settings: ContinuousCQLSettings
    defaults = SAC.defaults | {"steps": 3_000, "batch_size": 128, "target_rate": 0.05, "learning_rate": 2e-3}
    online_defaults = {"narrow_weight": 0.0}
    presets = {"paper": {"cql_weight": 5.0, "cql_samples": 10, "narrow_weight": 0.0}}

    def __init__(self, task: Task, settings: ContinuousCQLSettings) -> None:
        super().__init__(task, settings)
        if settings.narrow_weight:
            self.imitator = DeterministicActor(task, settings.network)

    def losses(self, batch: Batch) -> Losses:
        losses = super().losses(batch)
        if self.settings.narrow_weight:
            losses["imitator"] = (self.imitator(batch.state) - batch.action).square().mean()
            losses[StatisticKey("narrowness")] = _narrowness(losses["imitator"], _UNIFORM_VARIANCE)
            distance = (self.actor(batch.state) - batch.action).square().mean()
            caution = losses["narrowness"].square() * _future(losses, batch)
            losses["actor"] = losses["actor"] + self.settings.narrow_weight * caution * distance
        return losses

    def critic_loss(self, batch: Batch, logged: Tensor) -> Tensor:
        with torch.no_grad():
            drawn, log_density = self.actor.sample(batch.state, self.settings.cql_samples)
            actions = torch.cat([drawn, 2 * torch.rand_like(drawn) - 1], dim=1)
            uniform = torch.full_like(log_density, -drawn.shape[-1] * math.log(2))
        log_densities = torch.cat([log_density, uniform], dim=1)
        soft_maximum = log_integral(self.critic(batch.state, actions), log_densities)
        return super().critic_loss(batch, logged) + self.settings.cql_weight * (soft_maximum - logged).mean()


def _conservative_losses(
    cql: DiscreteCQL | ParametricCQL, batch: Batch, values: Tensor, logits: Tensor | None
) -> Losses:
    """Q gave `values` and the imitator `logits`, as [rows, choices]. `batch.action` indexes them."""
    logged = pick(values, batch.action)
    losses = cql.td_losses(batch, logged)
    penalty = (masked(values, batch.allowed).logsumexp(-1) - logged).mean()
    if logits is not None:
        losses["imitator"], _ = imitation(logits, batch)
        guessing, _ = imitation(torch.zeros_like(values), batch)
        losses[StatisticKey("narrowness")] = _narrowness(losses["imitator"], guessing.clamp(min=1e-6))
        cql.caution.add((losses["narrowness"] * _future(losses, batch)).square())
    return losses | {"q": losses["q"] + cql.settings.cql_weight * penalty, StatisticKey("penalty"): penalty}


def _rarity_cost(cql: DiscreteCQL | ParametricCQL, logits: Tensor, allowed: Tensor | None) -> Tensor:
    """narrow_weight * caution * log(max G / G), where G is the softmax of the imitator's `logits`."""
    rarity = (masked(logits, allowed).amax(-1, keepdim=True) - logits).clamp(min=0)
    caution: Tensor = cql.caution()
    return cql.settings.narrow_weight * caution * rarity


def _narrowness(imitating: Tensor, guessing: Tensor | float) -> Tensor:
    """The share of a random guess's loss that the imitator avoids: 0 for a uniform log, at most 1."""
    return (1 - imitating.detach() / guessing).clamp(min=0)


def _future(losses: Losses, batch: Batch) -> Tensor:
    """The future value: the size of the mean Q-value less the mean reward."""
    return (losses[VALUE] - batch.reward.mean()).abs()


def log_integral(values: Tensor, log_density: Tensor) -> Tensor:
    """log of the integral of exp Q over the actions, from samples on the last axis and their densities."""
    return (values - log_density).logsumexp(-1) - math.log(values.shape[-1])
