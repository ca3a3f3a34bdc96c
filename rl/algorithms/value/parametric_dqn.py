"""DQN or SARSA where an action is a vector of features, chosen from a list of candidates."""

from functools import partial
from typing import Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor
from torch.nn import functional

from timeloom.pipeline.errors import UsageError
from timeloom.rl.algorithms.algorithm import VALUE, Algorithm, Losses
from timeloom.rl.algorithms.cpe_heads import Outcomes
from timeloom.rl.algorithms.value.dqn import ONLINE, TD_LOSSES, BootstrapSettings, bounded, next_action
from timeloom.rl.batch import Batch
from timeloom.rl.choices import pick
from timeloom.rl.networks.network import Network, frozen_copy
from timeloom.rl.task import Task


class ParametricDQNSettings(BootstrapSettings):
    loss: Literal["mse", "huber", "bce"] = "mse"
    """The loss on the temporal-difference error. `bce` (cross-entropy) needs rewards from 0 to 1 and a
    gamma of 0, and makes the scores logits."""
    reward_network: bool = False
    """Also train a network that predicts the immediate reward and `metrics_to_score`."""

    @model_validator(mode="after")
    def _cross_entropy_has_no_future(self) -> Self:
        if self.loss == "bce" and self.gamma:
            raise ValueError("the loss bce needs a gamma of 0")
        return self


class ParametricDQN(Algorithm[ParametricDQNSettings]):
    """Parametric-action DQN (Gauci et al. 2018, the Horizon paper): Q takes the action's features as input.

        q: (Q(s, a) - r - discount * Q_target(s', a'))^2, where a' is the next candidate of the highest Q
        reward: the squared error of the reward and each scored metric, if `reward_network` is set

    The defaults use double Q-learning, and add the clip on the next state's value (`bound_values`).
    """

    settings_class = ParametricDQNSettings
    defaults = {"network": {"activation": "silu"}, "average_steps": 500}
    online_defaults = ONLINE

    def __init__(self, task: Task, settings: ParametricDQNSettings) -> None:
        super().__init__(task, settings)
        self.needs_next_action = not settings.maxq
        if settings.loss == "bce":
            self.reward_scale = 1.0
            if task.reward.low < 0 or task.reward.high > 1:
                seen = f"{task.reward.low:g} to {task.reward.high:g}"
                raise UsageError(f"the loss bce needs rewards from 0 to 1, and these are from {seen}")
        self.q = Network(task, settings.network, 1, with_action=True)
        self.target_q = frozen_copy(self.q)
        if settings.reward_network:
            self.outcomes = Outcomes(task, settings)
            self.reward = Network(task, settings.network, len(self.outcomes.names), with_action=True)

    def act(self, state: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
        return self.q.forward(state, candidates)[..., 0]

    def losses(self, batch: Batch) -> Losses:
        logged = self.q(batch.state, batch.action)[:, 0]
        if self.settings.loss == "bce":
            losses = {"q": functional.binary_cross_entropy_with_logits(logged, batch.reward)}
        else:
            losses = self.td_losses(batch, logged)
        return losses | self.reward_losses(batch)

    def td_losses(self, batch: Batch, logged: Tensor) -> Losses:
        """The TD loss and the mean value. `logged` is Q(s, a) at the logged actions."""
        with torch.no_grad():
            target = batch.reward + batch.discount * bounded(self.next_value(batch), self)
        return {"q": TD_LOSSES[self.settings.loss](logged, target), VALUE: logged.detach().mean()}

    def reward_losses(self, batch: Batch) -> Losses:
        if not self.settings.reward_network:
            return {}
        step = batch if batch.one_step is None else batch.one_step
        return {"reward": functional.mse_loss(self.reward(step.state, step.action), self.outcomes(step))}

    def next_value(self, batch: Batch) -> Tensor:
        if not self.settings.maxq:
            return self.target_q.forward(batch.next_state, batch.next_action)[:, 0]
        values = self.target_q(batch.next_state, batch.next_candidates)[..., 0]
        learned = partial(self.act, allowed=batch.next_allowed, candidates=batch.next_candidates)
        return pick(values, next_action(batch, self.settings, learned, values))
