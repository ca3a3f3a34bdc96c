"""Each action's effect as boosted trees. This is the stored model; `rl/boosting/` fits it."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, field_validator, model_validator
from torch import Tensor, nn

from timeloom.pipeline.errors import UsageError, did_you_mean
from timeloom.rl.algorithms.algorithm import Algorithm
from timeloom.rl.algorithms.effects.caution import FOLDS, EffectSettings, cautious_scores
from timeloom.rl.choices import masked
from timeloom.rl.limits import Guardrails
from timeloom.rl.networks.trees import CELLS_AT_ONCE, Additive, Binner, Tables, Trees, table
from timeloom.rl.task import Task

SHARE = "share:"
"""Before an action's name, it makes a constraint one on that action's share of the decisions."""

_FEWEST_ROWS_AT_ONCE = 1024


class TreeSettings(EffectSettings):
    improvements: NonNegativeInt = 3
    """The most steps of policy improvement. 0 gives the logger's favourite action."""
    constant: str | None = None
    """For discrete actions: learn no effects, and take this action wherever it is allowed, and the logger's
    favourite elsewhere."""
    constraints: Guardrails = {}
    """Limits that the policy keeps, by the name of a metric or by `share:ACTION`, with the rules of
    guardrails. `null` drops one."""
    constraint_margin: NonNegativeFloat = 1.0
    """How far within its limits the policy stays. 1 aims to pass each as a guardrail 19 times in 20, and 0
    puts the estimate on the limit."""
    frontier_points: Annotated[int, Field(ge=0, le=100)] = 5
    """How many other policies each cost's frontier shows. 0 leaves it out, which halves the search's time."""

    @field_validator("constraints", mode="before")
    @classmethod
    def _without_dropped(cls, given: object) -> object:
        if isinstance(given, Mapping):
            return {name: each for name, each in given.items() if each is not None}
        return {} if given is None else given

    @model_validator(mode="after")
    def _check_constraints(self) -> Self:
        if self.constraints and (self.constant is not None or not self.improvements):
            raise ValueError(
                "constraints need learned effects, and a model with `constant` or improvements=0 has none. "
                "Train afresh, without those."
            )
        for name, rules in self.constraints.items():
            if name.startswith(SHARE) and max(rules.at_most or 0, rules.at_least or 0) > 1:
                raise ValueError(f"constraints.{name} limits a share, which lies from 0 to 1: 10% is 0.1")
        return self


def cost_key(task: Task, name: str) -> str:
    """Where a model stores the cost that a constraint names: `metric_N`, or `action_N` for a share."""
    if name in task.metrics:
        return f"metric_{task.metrics.index(name)}"
    shares = [SHARE + action for action in task.actions.names]
    if name in shares:
        return f"action_{shares.index(name)}"
    if name.startswith(SHARE) and not shares:
        raise UsageError(
            f'a constraint limits "{name}", but candidates have no names. Log a metric that is 1 for them.'
        )
    known = shares if name.startswith(SHARE) or name in task.actions.names else task.metrics
    hint = (
        did_you_mean(SHARE * (name in task.actions.names) + name, known) if known else "Log it as a metric."
    )
    raise UsageError(f'a constraint limits "{name}", which the dataset lacks. {hint}')


class EffectTables(Tables):
    """The fitted logger, and each fold's effects: trees plus a sum of state terms times action terms."""

    def __init__(self, actions: int) -> None:
        """`actions` is the number of discrete actions, or 0 for candidates."""
        super().__init__()
        self.state_bins, self.candidate_bins = Binner(), Binner()
        self.logger, self.trees = Trees(actions or 1), Trees((actions or 1) * FOLDS)
        self.slopes, self.candidate_terms = Additive((actions or 1) * FOLDS), Additive(1)
        self.size = Trees(1)
        """The logarithm of a factor on all of a state's effects."""
        self.lean = table(FOLDS)
        """The coefficient of the logger's probability."""
        self.rarest = table()

    def forward(
        self, state: Tensor, allowed: Tensor | None, candidates: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The effects, [rows, choices, folds], and the logger's logits, [rows, choices]."""
        bins, like = self.state_bins(state), state.sum(-1)
        slopes = self.slopes(bins, like).unflatten(-1, (-1, FOLDS))
        size = self.size(bins, like).exp()[..., None]
        if candidates is None:
            logits = self.logger(bins, like)
            effects = slopes + self.trees(bins, like).unflatten(-1, (-1, FOLDS))
        else:
            own, like = self.candidate_bins(candidates), candidates.sum(-1)
            bins = [column[:, None] for column in bins] + own
            logits = self.logger(bins, like)[..., 0]
            effects = self.candidate_terms(own, like) @ slopes + self.trees(bins, like)
        return size * (effects + masked(logits, allowed).softmax(-1)[..., None] * self.lean), logits


class MetricCost(EffectTables):
    """The effects on a metric, in its own unit."""

    def __init__(self, actions: int) -> None:
        super().__init__(actions)
        self.price = table()


class ShareCost(nn.Module):
    """1 for one discrete action, in the form of effects."""

    def __init__(self, actions: int, action: int) -> None:
        super().__init__()
        self.price = table()
        self.counts = nn.Buffer(torch.eye(actions)[action, :, None].repeat(1, FOLDS), persistent=False)

    def forward(self, state: Tensor, *_: Tensor | None) -> tuple[Tensor, None]:
        return self.counts.expand(state.shape[0], -1, -1), None


class PricedTables(EffectTables):
    """The effects on the reward, and each cost that was ever constrained, priced in scaled rewards."""

    def __init__(self, actions: int) -> None:
        super().__init__(actions)
        self._actions, self.costs = actions, nn.ModuleDict()
        self.register_load_state_dict_pre_hook(PricedTables._take_costs)  # type: ignore[no-untyped-call]

    def cost(self, key: str) -> MetricCost | ShareCost:
        """That of a `cost_key`, which is added if it is new."""
        if key not in self.costs:
            kind, _, place = key.partition("_")
            actions = self._actions
            self.costs[key] = ShareCost(actions, int(place)) if kind == "action" else MetricCost(actions)
        found = self.costs[key]
        assert isinstance(found, MetricCost | ShareCost)
        return found

    def _take_costs(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for name in state:
            if name.startswith(own := f"{prefix}costs."):
                self.cost(name.removeprefix(own).partition(".")[0])


class EffectTrees(Algorithm[TreeSettings]):
    """Policy improvement on effects that boosted trees learn, with `cautious_scores` as the policy.

    Under `constraints`, the effects are those on the reward less each cost's, times its price.
    It takes no gradient step, and does not read id lists.
    """

    settings_class = TreeSettings
    defaults = {"cpe": False, "caution": 0.75}
    is_boosted = True
    can_be_captured = False

    def __init__(self, task: Task, settings: TreeSettings) -> None:
        super().__init__(task, settings)
        if settings.constant is not None and settings.constant not in task.actions.names:
            hint = did_you_mean(settings.constant, task.actions.names) if task.actions.names else ""
            raise UsageError(
                f'constant is "{settings.constant}", which is no discrete action of the data. {hint}'
            )
        if settings.cpe_heads:
            raise UsageError(f"cpe_heads are networks, and {settings.algorithm} trains none. Leave that out.")
        self.tables = PricedTables(len(task.actions.names))
        self.cost_keys = {name: cost_key(task, name) for name in settings.constraints}
        fill = [0.0 - each.offset if each.missing_as_zero else math.nan for each in task.dense_features]
        self.fill = nn.Buffer(torch.tensor(fill), persistent=False)

    def filled(self, state: Tensor) -> Tensor:
        """The dense features, with 0 for the missing values of those that ask for it."""
        state = state[..., : len(self.fill)]
        return state.where(state.isfinite(), self.fill)

    def act(self, state: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
        if torch.compiler.is_exporting() or not len(state):
            return self._scores(state, allowed, candidates)
        trees = max(len(self.tables.trees.leaves), len(self.tables.logger.leaves))
        size = max(_FEWEST_ROWS_AT_ONCE, 4 * CELLS_AT_ONCE // trees)
        size = max(1, size // (1 if candidates is None else candidates.shape[1]))
        parts = [slice(start, start + size) for start in range(0, len(state), size)]
        return torch.cat(
            [
                self._scores(state[rows], *(None if x is None else x[rows] for x in (allowed, candidates)))
                for rows in parts
            ]
        )

    def _scores(self, state: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
        candidates = None if candidates is None else candidates.nan_to_num(0.0, 0.0, 0.0)  # As in training.
        effects, logits = self.tables(state := self.filled(state), allowed, candidates)
        for cost in map(self.tables.cost, self.cost_keys.values()):
            effects = effects - cost.price * cost(state, allowed, candidates)[0]
        return cautious_scores(effects, logits, allowed, self.tables.rarest, self.settings.caution)
