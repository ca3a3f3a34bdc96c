"""Conservative Q-learning (Kumar et al. 2020): the TD loss, plus a penalty on what the log does not show."""

import math

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from timeloom.rl.algorithms.algorithm import Losses
from timeloom.rl.algorithms.dqn import DQN, DQNSettings
from timeloom.rl.algorithms.sac import SAC, SACSettings
from timeloom.rl.batch import Batch
from timeloom.rl.choices import masked, pick


class DiscreteCQLSettings(DQNSettings):
    cql_weight: NonNegativeFloat = 0.03
    """Of the penalty, against a TD loss in scaled rewards."""


class ContinuousCQLSettings(SACSettings):
    cql_weight: NonNegativeFloat = 0.1
    """Of the penalty, against a TD loss in scaled rewards."""
    cql_samples: PositiveInt = 4
    """Actions drawn uniformly, and again from the policy, to estimate the logsumexp."""


class DiscreteCQL(DQN):
    settings_class = DiscreteCQLSettings
    settings: DiscreteCQLSettings
    # Where the best policy can recover from any one action, pure maxima leave all actions about equal, and
    # noise picks among them. The logger's share keeps the safer action ahead.
    defaults = DQN.defaults | {"logged_share": 0.2, "steps": 4_000, "batch_size": 128, "target_rate": 0.03}
    online_defaults = DQN.online_defaults | {"logged_share": 0.0}

    def losses(self, batch: Batch) -> Losses:
        values = self.q(batch.state)
        logged = pick(values, batch.action)
        losses = self.td_losses(batch, logged)
        penalty = (masked(values, batch.allowed).logsumexp(-1) - logged).mean()
        return losses | {"q": losses["q"] + self.settings.cql_weight * penalty, "penalty": penalty}


class ContinuousCQL(SAC):
    settings_class = ContinuousCQLSettings
    settings: ContinuousCQLSettings
    defaults = SAC.defaults | {"steps": 3_000, "batch_size": 128, "target_rate": 0.05, "learning_rate": 2e-3}

    def critic_loss(self, batch: Batch, logged: Tensor) -> Tensor:
        with torch.no_grad():
            drawn, log_density = self.actor.sample(batch.state, self.settings.cql_samples)
            actions = torch.cat([drawn, 2 * torch.rand_like(drawn) - 1], dim=1)
            uniform = torch.full_like(log_density, -drawn.shape[-1] * math.log(2))
        soft_maximum = log_integral(
            self.critic(batch.state, actions), torch.cat([log_density, uniform], dim=1)
        )
        return super().critic_loss(batch, logged) + self.settings.cql_weight * (soft_maximum - logged).mean()


def log_integral(values: Tensor, log_density: Tensor) -> Tensor:
    """log of the integral of exp Q over the actions, from samples on the last axis and their densities."""
    return (values - log_density).logsumexp(-1) - math.log(values.shape[-1])
