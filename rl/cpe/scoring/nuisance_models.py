"""The nuisance models of a report, each fitted when it is first needed: by default on the train split."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.formats.feature import Feature
from timeloom.pipeline.progress import progress
from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.cpe.actions.choices import ChoiceActions
from timeloom.rl.cpe.actions.continuous import ContinuousActions
from timeloom.rl.cpe.actions.kind import ActionKind
from timeloom.rl.cpe.data.discounting import Discounting, Floats
from timeloom.rl.cpe.data.encoding import Actor, borrowed_features, has_true_probabilities
from timeloom.rl.cpe.data.row_sets import TRAIN, RowSet
from timeloom.rl.cpe.data.transitions import Transitions
from timeloom.rl.cpe.dynamics.neural import NeuralDynamics
from timeloom.rl.cpe.dynamics.rollout import Dynamics, Rollouts, simulate
from timeloom.rl.cpe.dynamics.tabular import TabularDynamics
from timeloom.rl.cpe.nuisance.ensemble import BATCH_SIZE, FitOptions
from timeloom.rl.cpe.nuisance.fqe import ValueModel, fit_values
from timeloom.rl.cpe.nuisance.q_models import Q_MODELS, QModel
from timeloom.rl.cpe.nuisance.value_bounds import ReturnRange
from timeloom.rl.cpe.policies.target import TargetPolicy, defers
from timeloom.rl.cpe.scoring.held_out import HeldOutSplit, Predictions
from timeloom.rl.cpe.scoring.marginal_scorer import MarginalScorer, PolicyScorer
from timeloom.rl.cpe.scoring.row_groups import Describer, Predictor
from timeloom.rl.cpe.scoring.train_split import read_transitions
from timeloom.rl.cpe.settings import EvaluateSettings
from timeloom.rl.cpe.slates.kind import SlateActions

Result = TypeVar("Result")

ACTION_KINDS: dict[str, type[ActionKind]] = {
    "discrete": ChoiceActions,
    "parametric": ChoiceActions,
    "continuous": ContinuousActions,
    "slate": SlateActions,
}

_MOST_EPOCHS = 30
_FEW_STEPS = 300
"""A fit without bootstrapping takes at most so many steps, or `_MOST_EPOCHS`. More would learn noise."""


class NuisanceModels:
    """Models of the logger, the reward, the dynamics and the values. All but the last serve every policy."""

    def __init__(
        self, kind: ActionKind, rows: RowSet, discounting: Discounting, settings: EvaluateSettings
    ) -> None:
        self.kind, self._rows, self.discounting, self.settings = kind, rows, discounting, settings
        is_sequential = any(size.longest_episode > 1 for size in kind.dataset.manifest.splits.values())
        linked = settings.q_model not in ("fqe", "heads") or (kind.has_choices and is_sequential)
        self.raw, self.train = read_transitions(
            kind, rows, discounting, settings.fit_memory_mb * 2**20, linked
        )
        self.possible = ReturnRange(self.train, discounting)
        self.is_one_step = bool(
            self.train.terminal.all() or discounting.gamma == 0 or self.train.gap.min() >= discounting.end
        )
        self._logger_values: dict[int, ValueModel] = {}
        self.replays: dict[HeldOutSplit, Rollouts] = {}
        """The fitted logger's rollouts, which test the dynamics. They serve every policy."""

    @cached_property
    def logger(self) -> Any:
        fit = partial(self.kind.fit_logger, self._rows, self.raw, self.train)
        return self._fit("the logger", fit, self._steps(1 / 4))

    def predict(
        self,
        policy: TargetPolicy,
        held_out: HeldOutSplit,
        predictors: dict[str, Predictor],
        is_checked: bool = False,
        describe: Describer | None = None,
    ) -> Predictions:
        """One pass over the split. If it `is_checked`, a fitted logger tests the logged probabilities."""
        logger = self.logger if self.kind.needs_logger(is_checked) else None
        weigher = partial(self.kind.weigher, policy, logger, held_out.rows, held_out.rarest_probability)
        predict = partial(held_out.predict, self.kind, weigher, predictors, describe, self.settings.seed)
        if not is_checked:
            return predict(lambda _: None)
        with progress("Scoring the logged steps", held_out.rows) as advance:
            return predict(advance)

    @cached_property
    def marginal(self) -> MarginalScorer | None:
        """What `drl` needs, if the actions are choices."""
        if not self.kind.has_choices:
            return None
        return MarginalScorer(
            self.kind,
            self.raw,
            self.train,
            self._logged_probabilities(),
            self.discounting,
            self.settings.seed,
        )

    def marginal_scorer(self, policy: TargetPolicy) -> PolicyScorer | None:
        """For the reward and every metric."""
        if not self.marginal:
            return None
        with progress("Fitting the logger's values", outputs := self.train.rewards.shape[1]) as advance:
            for output in range(outputs):
                if self.marginal.models.output(output).failed and not output:
                    break
                advance(1)
        return self.marginal.for_policy(policy, outputs)

    def _logged_probabilities(self) -> Floats:
        """Choices: the probability of each training row's action, as logged or else as fitted."""
        if (logged := self.raw.action_probability) is None or not has_true_probabilities(self.kind.dataset):
            fitted = self.kind.act(self.logger, self.raw.state, self.raw.allowed, self.raw.candidates)
            logged = self.train.now.at_logged(fitted[..., None])[:, 0]
        return logged.double().clamp(min=1e-6).numpy()

    @cached_property
    def reward(self) -> ValueModel:
        fit = partial(fit_values, self.train, Discounting(0, 1), of_logger=True)
        return self._fit("the reward", fit, self._steps(1 / 2 if self.is_one_step else 1 / 8))

    @cached_property
    def dynamics(self) -> Dynamics | str:
        """The learned dynamics, or the reason why there are none."""
        kind, most = self.kind, THRESHOLDS.max_dynamics_inputs
        if kind.why_no_dynamics:
            return kind.why_no_dynamics
        if not self.train.has_next.any():
            return "no row of the train split has a next state"
        table = kind.can_recur and TabularDynamics(kind, self.raw, self.train, self.settings.seed)
        if table and table.suits:
            return table
        if kind.encoder.states.width > most:
            return f"dynamics are learned for at most {most:,} inputs, unless the states recur"
        return self._fit("the dynamics", partial(NeuralDynamics, kind, self.raw, self.train), self._steps(1))

    def actor(self, policy: TargetPolicy) -> Actor:
        """The policy for simulated states. Where it defers, the fitted logger chooses."""
        own = self.kind.actor(policy)

        def act(state: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
            decided = own(state, allowed, candidates)
            if not (deferred := defers(decided)).any():
                return decided
            return decided.where(~deferred[:, None], self.logger(state, allowed, candidates))

        return act if self.kind.actions.names else own

    def simulate(self, actor: Actor, held_out: HeldOutSplit) -> Rollouts:
        """Rollouts in the learned dynamics, from the split's start states."""
        assert not isinstance(self.dynamics, str)
        return simulate(
            self.dynamics, actor, held_out.starts(self.kind)[0], self.possible, self.settings.seed
        )

    def logger_values(self, matters: bool) -> ValueModel:
        """The logger's values, which complete cut-off episodes. The fit is short unless that `matters`."""
        steps = self.settings.fit_steps if matters else self._steps(1 / 8)
        if steps not in self._logger_values:
            fit = partial(fit_values, self.train, self.discounting, of_logger=True)
            self._logger_values[steps] = self._fit("the logger's values", fit, steps)
        return self._logger_values[steps]

    def with_policy(self, policy: TargetPolicy) -> Transitions:
        """`train` with this policy. If it defers where no next action is logged, the fitted logger acts."""
        kind, raw, train = self.kind, self.raw, self.train
        following = kind.with_policy(policy, train.next, raw, later=True)
        is_open = train.has_next & ~train.has_next_action
        if following.deferred is not None and (rows := following.deferred & is_open).any():
            following.policy[rows] = kind.act(
                self.logger, raw.next_state[rows], following.allowed[rows], None
            )
        return replace(train, now=kind.with_policy(policy, train.now, raw), next=following)

    def values(self, policy: TargetPolicy) -> QModel:
        """The policy's own values, by the `q_model` of the settings."""
        if self.is_one_step:
            return self.reward
        kind, raw, method = self.kind, self.raw, self.settings.q_model
        data = self.with_policy(policy)
        if (found := data if method == "fqe" else kind.with_ratios(data, raw, lambda: self.logger)) is None:
            raise UsageError(f"q_model {method} does not take {kind.actions.kind} actions. Use fqe.")
        fit = partial(Q_MODELS[method], found, self.discounting)
        return self._fit("the policy's values", fit, self.settings.fit_steps)

    def _steps(self, share: float) -> int:
        enough = max(_FEW_STEPS, _MOST_EPOCHS * len(self.train.unit) // BATCH_SIZE)
        steps = self.settings.fit_steps
        return min(enough, max(math.ceil(share * steps), min(steps, _FEW_STEPS) // 2))

    def _fit(self, what: str, fit: Callable[[FitOptions], Result], steps: int) -> Result:
        with progress(f"Fitting {what}", steps) as advance, torch.enable_grad():
            return fit(FitOptions(steps, self.settings.fit_width, self.settings.seed, advance))


class NuisanceCache:
    """Gives each policy its `NuisanceModels`. Policies that read id lists alike share them."""

    def __init__(
        self, dataset: Dataset, discounting: Discounting, settings: EvaluateSettings, rows: RowSet = TRAIN
    ) -> None:
        self.dataset, self.discounting, self.settings = dataset, discounting, settings
        self._rows = rows
        self._made: list[tuple[tuple[Feature, ...], NuisanceModels]] = []

    def __call__(self, policy: TargetPolicy) -> NuisanceModels:
        borrowed = borrowed_features(self.dataset, policy.features)
        for theirs, nuisance in self._made:
            if theirs == borrowed:
                return nuisance
        kind = ACTION_KINDS[self.dataset.manifest.actions.kind](self.dataset, borrowed)
        self._made.append((borrowed, NuisanceModels(kind, self._rows, self.discounting, self.settings)))
        return self._made[-1][1]
