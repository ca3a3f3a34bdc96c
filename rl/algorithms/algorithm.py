"""What the loop asks of an algorithm."""

import math
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from timeloom.rl.batch import Batch
from timeloom.rl.settings import TrainSettings
from timeloom.rl.task import Task

SettingsT = TypeVar("SettingsT", bound=TrainSettings)
Losses = dict[str, Tensor]

VALUE = "value"
"""The statistic that the loop watches for divergence: the mean learned value, in scaled rewards."""


class Algorithm(nn.Module, Generic[SettingsT]):
    """Networks and losses. The loop does the rest, by two rules.

    A network is trained on the loss that has its attribute's name. An attribute `target_x` follows `x`.
    Batches arrive normalised: transformed features, scaled rewards, continuous actions in [-1, 1].
    """

    settings_class: ClassVar[type[TrainSettings]] = TrainSettings
    defaults: ClassVar[dict[str, Any]] = {}
    """Where its defaults differ from those of `TrainSettings`."""
    online_defaults: ClassVar[dict[str, Any]] = {}
    """On top of `defaults`, when it learns in an environment."""
    scores_are_values: ClassVar[bool] = True
    """`act` gives Q-values, not logits."""

    def __init__(self, task: Task, settings: SettingsT) -> None:
        super().__init__()
        self.task, self.settings = task, settings
        self.reward_scale = settings.reward_scale or task.typical_reward
        self.delay = 1
        """`delayed_losses` and the target networks wait for every so many updates."""
        self.needs_next_action = False

    def act(self, state: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
        """A score for each action or candidate; for continuous actions, the action."""
        raise NotImplementedError

    def explore(self, state: Tensor) -> Tensor | None:
        """A draw from a continuous policy that has its own noise."""
        return None

    def losses(self, batch: Batch) -> Losses:
        """Scalars by name. Those that name no network are only logged."""
        raise NotImplementedError

    def delayed_losses(self, batch: Batch) -> Losses:
        return {}

    def value_range(self) -> tuple[float, float]:
        """The returns that the rewards allow, in scaled rewards."""
        settings, reward = self.settings, self.task.reward
        steps = 1 / (1 - settings.gamma) if settings.gamma < 1 else 1.0
        if settings.gamma == 1 or settings.time_unit:
            limit = self.task.environment.time_limit if self.task.environment else None
            steps = max(steps, self.task.longest_episode, limit or 0)
        boosts = [0.0, *settings.reward_boost.values()]
        low, high = min(0.0, reward.low + min(boosts)), max(0.0, reward.high + max(boosts))
        if math.isclose(low, high):
            low, high = -self.reward_scale, self.reward_scale
        return low * steps / self.reward_scale, high * steps / self.reward_scale
