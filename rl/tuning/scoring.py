"""Scores the trials' models on the select split, all by one yardstick."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.data.discounting import Floats, Ints
from timeloom.rl.cpe.dynamics.rollout import simulate
from timeloom.rl.cpe.inference.bootstrap import BootstrapEstimate
from timeloom.rl.cpe.policies.trained import ModelPolicy
from timeloom.rl.cpe.scoring.nuisance_models import NuisanceModels
from timeloom.rl.cpe.selection import CAUTIOUS, SelectionMetric
from timeloom.rl.models.model import Model
from timeloom.rl.torch_state import isolated_torch

_STARTS = 256
_STRETCH = 10
"""Starts within so many steps of one episode are alike, and are resampled together."""
_LONG_EPISODE = 10
"""Importance weights of continuous actions cannot span more steps than this."""


@dataclass(frozen=True)
class Score:
    cautious: float | None
    """The estimate, less half of how far its interval reaches down."""
    estimate: BootstrapEstimate | None
    resolution: float
    """The smallest difference that counts."""
    by_rollouts: bool = False


class Yardstick:
    """The select split's estimate; for control tasks, returns in learned dynamics from its states."""

    def __init__(self, dataset: Dataset, gamma: float, time_unit: float | None, seed: int) -> None:
        self._dataset, self._seed = dataset, seed
        self._metric = replace(
            SelectionMetric.for_training(dataset, gamma, time_unit, seed), fits_values=True
        )
        self._starts: dict[NuisanceModels, tuple[Batch, Ints]] = {}

    def __call__(self, model: Model) -> Score:
        if self._is_control and (score := self._by_rollouts(model)):
            return score
        selected = self._metric.select(model)
        return Score(selected.statistics.get(CAUTIOUS), selected.estimate, selected.resolution)

    @cached_property
    def _is_control(self) -> bool:
        manifest = self._dataset.manifest
        if manifest.actions.slates or not self._metric.cache.discounting.gamma:
            return False
        if manifest.splits["select"].longest_episode <= _LONG_EPISODE:
            return False
        return manifest.actions.kind == "continuous" or self._metric.noise() == "control"

    def _by_rollouts(self, model: Model) -> Score | None:
        policy = ModelPolicy(model)
        with model.evaluating(), isolated_torch(self._seed, 1, torch.device("cpu")):
            nuisance = self._metric.cache(policy)
            if nuisance.is_one_step or isinstance(nuisance.dynamics, str):
                return None
            if nuisance not in self._starts:
                self._starts[nuisance] = self._earliest_rows(nuisance)
            starts, blocks = self._starts[nuisance]
            found = simulate(nuisance.dynamics, nuisance.actor(policy), starts, nuisance.possible, self._seed)
        returns, fit = found.returns[:, 0], found.fits[0]
        estimate = _resampled(
            returns, starts.mass.numpy()[: len(returns)], blocks[: len(returns)], self._seed
        )
        estimate = replace(estimate, margin=fit.margin, unknown_below=fit.below, unknown_above=fit.above)
        cautious = estimate.value - (fit.margin + fit.below) / 2
        if not math.isfinite(cautious):
            return Score(None, None, 0.0, by_rollouts=True)
        return Score(cautious, estimate, THRESHOLDS.selection_resolution * returns.std(), by_rollouts=True)

    def _earliest_rows(self, nuisance: NuisanceModels) -> tuple[Batch, Ints]:
        """The episodes' first rows, or their first several if they are few; and each row's block.

        A select split of two episodes has two first states, which cannot tell policies apart.
        """
        held_out, column = self._metric.held_out, "sequence_number_ordinal"
        if len(held_out.episodes.first) >= _STARTS:
            starts, episodes = held_out.starts(nuisance.kind)
            return starts, held_out.episodes.group[episodes]
        batches, episodes, steps = list[Batch](), np.zeros(0, np.int64), np.zeros(0, np.int64)
        for batch, table, episode in held_out.by_episode(nuisance.kind, [column]):
            episodes, steps = np.append(episodes, episode), np.append(steps, table[column].to_numpy() - 1)
            kept = np.sort(np.argsort(steps, kind="stable")[:_STARTS])
            batches = [Batch.concatenate([*batches, batch])[torch.from_numpy(kept)]]
            episodes, steps = episodes[kept], steps[kept]
        return batches[0], episodes + steps // _STRETCH * (episodes.max() + 1)


def _resampled(returns: Floats, mass: Floats, blocks: Ints, seed: int) -> BootstrapEstimate:
    """The mean return. Every model gets the same resamples of the blocks, so differences are paired."""
    block = np.unique(blocks, return_inverse=True)[1]
    totals, masses = np.bincount(block, mass * returns), np.bincount(block, mass)
    drawn = np.random.default_rng(seed).integers(len(totals), size=(THRESHOLDS.resamples, len(totals)))
    resamples = totals[drawn].sum(1) / masses[drawn].sum(1)
    return BootstrapEstimate(float(totals.sum() / masses.sum()), resamples, len(totals))
