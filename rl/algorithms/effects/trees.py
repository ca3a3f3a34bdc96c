"""Each action's effect as boosted trees. This is the stored model; `rl/boosting/` fits it."""

import math

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from timeloom.pipeline.errors import UsageError, did_you_mean
from timeloom.rl.algorithms.algorithm import Algorithm
from timeloom.rl.algorithms.effects.caution import FOLDS, EffectSettings, cautious_scores
from timeloom.rl.choices import masked
from timeloom.rl.networks.trees import CELLS_AT_ONCE, Additive, Binner, Tables, Trees, table
from timeloom.rl.task import Task

_FEWEST_ROWS_AT_ONCE = 1024


class TreeSettings(EffectSettings):
    improvements: NonNegativeInt = 3
    """The most steps of policy improvement. 0 gives the logger's favourite action."""
    constant: str | None = None
    """For discrete actions: learn no effects, and take this action wherever it is allowed, and the logger's
    favourite elsewhere."""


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


class EffectTrees(Algorithm[TreeSettings]):
    """Policy improvement on effects that boosted trees learn, with `cautious_scores` as the policy.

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
        self.tables = EffectTables(len(task.actions.names))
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
        effects, logits = self.tables(self.filled(state), allowed, candidates)
        return cautious_scores(effects, logits, allowed, self.tables.rarest, self.settings.caution)
