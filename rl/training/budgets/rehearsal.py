"""A policy's totals by `drl` on the train split, and what `evaluate` will make of them on the eval split.

For the latter, the report's estimate is rehearsed on each fold, which is about as large as the eval split.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from timeloom.pipeline.formats.dataset import Dataset
from timeloom.rl.algorithms.candidates import same_action
from timeloom.rl.algorithms.effects.trees import EffectTables, EffectTrees
from timeloom.rl.cpe.actions.equal_candidates import find_equal_candidates
from timeloom.rl.cpe.data.discounting import Discounting, Floats, Ints
from timeloom.rl.cpe.data.encoding import has_true_probabilities
from timeloom.rl.cpe.data.episodes import Episodes, Scores, arrange
from timeloom.rl.cpe.data.horizon import default_horizon
from timeloom.rl.cpe.inference.bootstrap import Bootstrap, BootstrapEstimate
from timeloom.rl.cpe.inference.overlap import log_ratios, measure_overlap
from timeloom.rl.cpe.inference.reliability import EstimateChecker
from timeloom.rl.cpe.marginal.choices import Choices
from timeloom.rl.cpe.marginal.logger_values import LoggedSteps
from timeloom.rl.cpe.marginal.models import MarginalModels
from timeloom.rl.cpe.marginal.regression import Inputs
from timeloom.rl.cpe.marginal.scores import DescribedRows
from timeloom.rl.cpe.settings import ReportSettings
from timeloom.rl.preprocessing import Preprocessor
from timeloom.rl.training.budgets.limits import Measured, Reading
from timeloom.rl.training.sources.whole_log import WholeLog

_ASSURANCE = 1.645 / 1.96
"""The share of a 95% interval's half-width that chance stays within, on one side, 19 times in 20."""
_MOST_ACTIONS = 64
"""The models tell so many discrete actions apart, the most frequent ones."""


@dataclass(frozen=True)
class Timeline:
    """The rows that a report's returns would count, in the order of their folds and episodes."""

    rows: Ints
    episodes: Episodes
    fold: Ints
    """[episodes]"""

    @classmethod
    def of(cls, dataset: Dataset, algorithm: EffectTrees, whole: WholeLog) -> "Timeline":
        raw, steps, settings = whole.raw, whole.steps, algorithm.settings
        assert raw
        horizon = default_horizon(dataset, "eval", settings.time_unit).length
        discounting = Discounting(settings.gamma, horizon, settings.time_unit)
        fold = steps.fold[np.searchsorted(raw.episode, raw.episode)].astype(np.int64)
        episode, weight = fold * len(steps) + raw.episode, steps.weight.astype(np.float64)
        number, unit = raw.sequence_number.astype(np.int64), steps.unit.astype(np.int64)
        rows, episodes = arrange(episode, number, unit, raw.terminal, raw.truncated, discounting, weight)
        return cls(rows, episodes, fold[rows[episodes.first]])

    def weights(self, count: int) -> Floats:
        """What each of the log's `count` rows counts for in a total per episode."""
        episodes, weight = self.episodes, np.zeros(count)
        weight[self.rows] = episodes.row_mass * episodes.discount / len(episodes.first)
        return weight

    def folds(self) -> list[tuple[slice, Episodes]]:
        whole, found = self.episodes, []
        for own in (self.fold == fold for fold in np.unique(self.fold)):
            rows = slice(whole.first[own][0], whole.last[own][-1] + 1)
            unit = np.unique(whole.unit[own], return_inverse=True)[1]
            parts = whole.first[own] - rows.start, unit, whole.terminal[own], whole.elapsed[rows]
            found.append((rows, Episodes(whole.discounting, *parts, sample_weight=whole.mass[own])))
        return found


class Rehearsal:
    """Estimates any policy's totals of some outcomes."""

    def __init__(
        self,
        dataset: Dataset,
        algorithm: EffectTrees,
        whole: WholeLog,
        timeline: Timeline,
        outcomes: Floats,
        logger: Inputs,
    ) -> None:
        """`outcomes` are [rows, outputs], the reward first. `logger` is the fitted probabilities."""
        raw, task, choices, rows = whole.raw, algorithm.task, whole.steps.choices, timeline.rows
        assert raw
        self._timeline, self._seed = timeline, algorithm.settings.seed
        self._eval_episodes = dataset.manifest.splits["eval"].episodes
        tables = [each for each in algorithm.tables.modules() if isinstance(each, EffectTables)]
        used = sorted({column for each in tables for column in each.state_bins.columns.tolist()}) or [0]
        features = [each for column, each in enumerate(task.dense_features) if column in used]
        taken, dense = choices.taken[rows].astype(np.int64), raw.state[:, used[: len(features)]][rows]
        self._is_logged = choices.is_taken[rows]
        if raw.candidates is None:
            counts = np.bincount(taken, minlength=len(task.actions.names))
            one_hot = np.eye(len(counts), dtype=np.float32)[:, np.argsort(-counts)[:_MOST_ACTIONS]]
            vectors = np.broadcast_to(one_hot, (len(rows), *one_hot.shape))
        else:  # Equal candidates are one action.
            offered = raw.candidates[rows]
            action, allowed = offered[torch.arange(len(rows)), taken], torch.from_numpy(choices.allowed[rows])
            self._is_logged = same_action(action, allowed, offered).numpy()
            vectors = Preprocessor(task.actions.features)(offered).numpy()
        chance = (logger[rows] * self._is_logged).sum(1)
        if has_true_probabilities(dataset):
            by_position = raw.candidates is not None and find_equal_candidates(dataset).by_position
            chance = whole.steps.probability[rows] * (self._is_logged.sum(1) if by_position else 1)
        self._chance = chance.clip(min=1e-6)
        states, episodes = Preprocessor(features)(dense).numpy(), timeline.episodes
        self._choices = Choices(states, dense.numpy(), episodes.elapsed, vectors, taken, logger[rows])
        steps = LoggedSteps(episodes, states, self._choices.taken, outcomes[rows])
        self._models = MarginalModels(steps, dense.numpy(), self._seed)
        self._logged: dict[tuple[int, int], BootstrapEstimate] = {}

    def __call__(
        self, policy: Inputs, outputs: Sequence[int], guarded: Collection[int]
    ) -> dict[int, Reading]:
        """`policy` is [rows, choices]. A guardrail may judge the `guarded` outputs."""
        models, policy = self._models, policy[self._timeline.rows]
        choices, episodes = replace(self._choices, policy=policy), self._timeline.episodes
        log_ratio = log_ratios(self._chance, (policy * self._is_logged).sum(1, dtype=np.float64))
        own = models.for_policy(choices, np.exp(log_ratio), outputs)
        columns, found = models.describe(choices, own), {}
        for output in outputs:
            rows = DescribedRows.of(models, own, episodes, models.steps.outcomes[:, output], columns, output)
            estimates, doubt = self._estimate(0, rows, log_ratio)
            total, difference, logged = (Measured(x.value, math.hypot(*_errors(x))) for x in estimates)
            found[output] = Reading(total, difference, logged, None, doubt)
            if output in guarded and self._eval_episodes:
                found[output] = replace(found[output], reported=self._reported(rows, log_ratio))
        return found

    def _reported(self, rows: DescribedRows, log_ratio: Floats) -> Reading:
        by_fold, doubts = zip(
            *(self._estimate(x, rows, log_ratio) for x in range(1, len(self._parts))), strict=True
        )
        shares = np.array(
            [self._timeline.episodes.row_mass[part][x.first].sum() for part, x, _ in self._parts[1:]]
        )
        shares, wider = shares / shares.sum(), math.sqrt(len(self._timeline.fold) / self._eval_episodes)
        chance = _ASSURANCE * math.hypot(1, wider)  # Of the report's estimate, around this one.

        def joined(estimates: Sequence[BootstrapEstimate], luck: float) -> Measured:
            values, widths, fits = np.array([(each.value, *_errors(each)) for each in estimates]).T
            sampling = float(np.linalg.norm(shares * widths))
            return Measured(
                float(shares @ values), math.hypot(wider * sampling, shares @ fits) + luck * sampling
            )

        own, difference, logged = map(joined, zip(*by_fold, strict=True), (chance, chance, 0))
        failed = list(filter(None, doubts))
        return Reading(own, difference, logged, None, failed[0] if 2 * len(failed) >= len(doubts) else None)

    def _estimate(
        self, part: int, rows: DescribedRows, log_ratio: Floats
    ) -> tuple[list[BootstrapEstimate], str | None]:
        """The policy's total, its difference and the logger's in one of `_parts`; and any failed check."""
        place, episodes, bootstrap = self._parts[part]
        episodes = replace(episodes, log_ratio=log_ratio[place], unsupported=np.zeros(episodes.rows))
        check = EstimateChecker(measure_overlap(episodes, bootstrap), bootstrap, ReportSettings())
        scores = Scores(episodes, rows.rewards[place])
        columns = {name: column[place] for name, column in rows.columns.items()}
        rows = replace(rows, episodes=episodes, rewards=scores.reward, columns=columns)
        if (key := (part, rows.output)) not in self._logged:
            self._logged[key] = check.logged(replace(scores, logged_marginal=rows.of_logger())).estimate
        own = check.by_marginal_weights(replace(scores, marginal=rows.of_policy(np.exp(log_ratio[place]))))
        assert own
        doubt = next((each.message for each in own.failed if each.code != "out_of_range"), None)
        return [own.estimate, own.estimate - self._logged[key], self._logged[key]], doubt

    @cached_property
    def _parts(self) -> list[tuple[slice, Episodes, Bootstrap]]:
        """All rows, and then each fold."""
        parts = [(slice(None), self._timeline.episodes), *self._timeline.folds()]
        return [(rows, each, Bootstrap(each, self._seed)) for rows, each in parts]


def _errors(estimate: BootstrapEstimate) -> tuple[float, float]:
    """The 95% margins for sampling and for the models. Too few units to give one give 0."""
    lower, upper = replace(estimate, margin=0).interval()
    return float(np.nan_to_num((upper - lower) / 2)), float(np.nan_to_num(estimate.margin))
