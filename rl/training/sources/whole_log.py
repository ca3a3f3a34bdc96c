"""A dataset's train split in memory and in binned form, for the boosted learner."""

import dataclasses
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from timeloom.pipeline.errors import DataError
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.formats.feature import Feature
from timeloom.pipeline.progress import log
from timeloom.rl.algorithms.candidates import same_action
from timeloom.rl.algorithms.effects.caution import FOLDS
from timeloom.rl.algorithms.effects.trees import EffectTrees
from timeloom.rl.batch import Batch
from timeloom.rl.boosting.bins import Bins, Bools, Floats, Ints
from timeloom.rl.boosting.choices import Choices
from timeloom.rl.boosting.steps import Steps
from timeloom.rl.loading.bridge import read_row_groups
from timeloom.rl.loading.decoding import Decoder, vector
from timeloom.rl.loading.parquet_files import ParquetFiles
from timeloom.rl.settings import TrainSettings
from timeloom.rl.task import Task
from timeloom.rl.training.sources.offline import hashed

_IDS = ("mdp_id", "unit")
_PLACE = ("sequence_number_ordinal", "sequence_number", "terminal", "truncated")
_BYTES_PER_VALUE, _BYTES_PER_CHOICE, _BYTES_PER_ROW = 12, 160, 1200
"""Roughly what a stored number, and the fits for one choice and for one row, hold in memory."""
_ORDERED_CODES = 10
"""An enum of numbers with at most this many values is as likely a count as a code, so it keeps its order."""
_FEWEST_UNITS, _BLOCKS = 20, 40


class RawRows(NamedTuple):
    """The rows of `Steps` as they were logged."""

    state: Tensor
    candidates: Tensor | None
    outcomes: Floats
    """[rows, outcomes] The reward, then each metric."""
    episode: Ints
    sequence_number: Ints
    terminal: Bools
    truncated: Bools


class WholeLog(NamedTuple):
    steps: Steps
    """Its rewards are in units of `reward_unit`."""
    reward_unit: float
    state_bins: Bins
    candidate_bins: Bins | None
    raw: RawRows | None
    """Only kept for `constraints`."""


def read_whole_log(dataset: Dataset, algorithm: EffectTrees) -> WholeLog:
    task, settings = algorithm.task, algorithm.settings
    batch, place = _read(dataset, algorithm)
    order = np.lexsort((place[2], place[0]))
    batch = batch[torch.from_numpy(order)]
    episode, unit, ordinal, number, terminal, truncated, has_target = place[:, order]
    discount = batch.discount.double().numpy()
    continues = np.append((episode[1:] == episode[:-1]) & (np.diff(ordinal) == 1), False) & (discount > 0)
    if batch.candidates is None:
        everything = torch.ones(len(batch), len(task.actions.names), dtype=torch.bool)
        taken, allowed, offered = batch.action, everything if batch.allowed is None else batch.allowed, None
    else:
        taken, allowed, offered = _among_candidates(batch)
    allowed = allowed.scatter(1, taken[:, None], True)
    state = algorithm.filled(batch.state)
    last = algorithm.filled(batch.next_state[torch.from_numpy((discount > 0) & ~continues)])
    state_bins, candidate_bins, candidates = _bins(state, task.dense_features), None, None
    if offered is not None:
        candidate_bins = _bins(offered[allowed], task.actions.features)
        candidates = candidate_bins(offered.numpy())
    reward, weight = batch.reward.double().numpy(), batch.mass.double().numpy()
    if settings.reward_boost:
        reward += np.array([settings.reward_boost.get(name, 0.0) for name in task.actions.names])[taken]
    reward_unit = float(reward.std()) or 1.0
    unit = _independent_units(unit, episode)
    assert batch.action_probability is not None
    steps = Steps(
        choices=Choices(state_bins(state.numpy()), candidates, allowed.numpy(), taken.numpy()),
        reward=reward / reward_unit,
        discount=discount,
        has_target=has_target.astype(bool),
        continues=continues,
        last_states=state_bins(last.numpy()),
        ordinal=ordinal,
        probability=batch.action_probability.double().numpy(),
        weight=weight / weight.mean(),
        unit=unit,
        fold=np.random.default_rng(settings.seed).permutation(unit.max() + 1)[unit] % FOLDS,
    )
    raw = None
    if settings.constraints:
        outcomes = torch.column_stack([batch.reward] + ([] if batch.metrics is None else [batch.metrics]))
        places = np.unique(episode, return_inverse=True)[1], number, terminal > 0, truncated > 0
        raw = RawRows(batch.state, offered, outcomes.double().numpy(), *places)
    return WholeLog(steps, reward_unit, state_bins, candidate_bins, raw)


def share_in_memory(dataset: Dataset, task: Task, settings: TrainSettings) -> float:
    """How many times the train split fits `memory_mb`, with all that the trees make of it."""
    files = ParquetFiles(dataset, "train")
    choices = files.rows * len(task.actions.names) + files.values(["candidates"])
    values = files.values(_decoder(dataset, task, settings).columns)
    size = _BYTES_PER_VALUE * values + _BYTES_PER_CHOICE * choices + _BYTES_PER_ROW * files.rows
    return settings.memory_mb * 2**20 / max(size, 1)


def _decoder(dataset: Dataset, task: Task, settings: TrainSettings) -> Decoder:
    return Decoder(
        dataset.manifest,
        tuple(task.dense_features),
        settings.gamma,
        settings.time_unit,
        action_features=task.actions.features,
    )


def _read(dataset: Dataset, algorithm: EffectTrees) -> tuple[Batch, Ints]:
    """The rows that fit in memory; and their `_IDS`, `_PLACE` and `has_target`, as [7, rows]."""
    task, settings, files = algorithm.task, algorithm.settings, ParquetFiles(dataset, "train")
    decoder, share = _decoder(dataset, task, settings), share_in_memory(dataset, task, settings)

    def decode(table: pa.Table, _: int) -> tuple[Batch, Ints] | None:
        episode, unit = (hashed(table, name, settings.seed) for name in _IDS)
        kept = episode / 2.0**64 < share
        if not kept.any():
            return None
        table = table if kept.all() else table.filter(kept)
        ids = [each[kept].view(np.int64) for each in (episode, unit)]
        place = np.stack([*ids, *(vector(table, name) for name in _PLACE), decoder.has_target(table).numpy()])
        return dataclasses.replace(decoder.decode(table), next_candidates=None, next_allowed=None), place

    columns = list(dict.fromkeys([*decoder.columns, *_IDS, *_PLACE]))
    with closing(read_row_groups(files, columns, decode, threads=settings.reader_threads)) as groups:
        parts = [group for group in groups if group is not None]
    if not parts:
        fix = (
            f"not one episode fits in memory_mb={settings.memory_mb}. Raise it"
            if files.rows
            else "it is empty"
        )
        raise DataError(f"there is no row to learn from in {dataset.folder / 'train'}: {fix}.")
    batch = Batch.concatenate([part[0] for part in parts])
    if len(batch) < files.rows:
        log.warning(
            "The trees learn from a sample of whole episodes, with %s of the %s training rows. "
            "To use all, set memory_mb to %s.",
            *(f"{count:,}" for count in (len(batch), files.rows, int(settings.memory_mb / share) + 1)),
        )
    return batch, np.concatenate([part[1] for part in parts], axis=1)


def _among_candidates(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The logged action's place, the mask and the candidates. An action that is not among them joins them."""
    assert batch.candidates is not None
    assert batch.allowed is not None
    matches = same_action(batch.action, batch.allowed, batch.candidates)
    candidates, allowed = batch.candidates, batch.allowed
    if (is_absent := ~matches.any(1, keepdim=True)).any():
        candidates = torch.cat([candidates, batch.action[:, None]], 1)
        matches, allowed = torch.cat([matches, is_absent], 1), torch.cat([allowed, is_absent], 1)
    return matches.byte().argmax(1), allowed, candidates


def _bins(values: Tensor, features: Sequence[Feature]) -> Bins:
    is_category = [bool(each.categories) or len(each.codes) > _ORDERED_CODES for each in features]
    return Bins.fit(values.numpy(), is_category)


def _independent_units(unit: Ints, episode: Ints) -> Ints:
    """The units, numbered from 0. If they are too few to hold some out: episodes, or runs of rows."""
    for ids in (unit, episode):
        distinct, numbers = np.unique(ids, return_inverse=True)
        if len(distinct) >= _FEWEST_UNITS:
            return numbers
    return np.arange(len(unit)) * min(_BLOCKS, len(unit)) // len(unit)
