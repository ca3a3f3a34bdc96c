"""Discrete actions that the logger never takes in rows with some id or sparse feature, such as an opt-out.

The logger's classifier cannot find these, since it does not read single entries. What is found here is only
suspected: held-out rows that take such an action refute it.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.cpe.data.discounting import Bools, Ints
from timeloom.rl.cpe.data.encoding import has_true_probabilities
from timeloom.rl.cpe.data.row_sets import RowSet
from timeloom.rl.loading.decoding import LIST_COLUMNS, matrix, vector

Values = NDArray[np.float32]

_MOST_ENTRIES = 10_000_000
_RARE_SHARE = 0.001
"""This quantile of the logged probabilities is the least chance of an action that the logger does take."""


@dataclass(frozen=True)
class _Ranges:
    """For the `ids` of one list feature, in order: the values at which each action may be taken."""

    ids: Ints
    low: Values
    high: Values
    """[ids, actions]"""


@dataclass(frozen=True)
class NeverTaken:
    by_list: tuple[_Ranges, ...]

    def __call__(self, table: pa.Table) -> Bools:
        """[rows, actions] Whether an entry of the row rules the action out. The table has `LIST_COLUMNS`."""
        found = np.zeros((len(table), self.by_list[0].low.shape[1]), np.bool_)
        for own, (rows, ids, values) in zip(self.by_list, _entries(table, len(self.by_list)), strict=True):
            is_known = np.isin(ids, own.ids)
            at, value = np.searchsorted(own.ids, ids[is_known]), values[is_known, None]
            np.logical_or.at(found, rows[is_known], (value < own.low[at]) | (value > own.high[at]))
        return found


def find_never_taken(dataset: Dataset, rows: RowSet) -> NeverTaken | None:
    """What these `rows` show, if anything. Without true probabilities, nothing says how many are enough."""
    manifest, tables, entries = dataset.manifest, [], 0
    lists, actions = sum(each.is_list for each in manifest.features), len(manifest.actions.names)
    if not (lists and actions and has_true_probabilities(dataset)):
        return None
    columns = [*LIST_COLUMNS, "action", "action_probability"]
    with closing(rows.read(dataset, columns, lambda table: table.select(columns))) as groups:
        for table in groups:
            tables.append(table)
            if (entries := entries + len(table) + len(pc.list_flatten(table["ids"]))) >= _MOST_ENTRIES:
                break
    table = pa.concat_tables(tables)
    chance = min(float(np.quantile(vector(table, "action_probability"), _RARE_SHARE)), 1 / actions)
    action = vector(table, "action")
    found = [
        _ranges(ids, values, action[row], actions, chance) for row, ids, values in _entries(table, lists)
    ]
    return NeverTaken(tuple(found)) if any(len(each.ids) for each in found) else None


def _ranges(ids: Ints, values: Values, action: Ints, actions: int, chance: float) -> _Ranges:
    """An action is ruled out beyond the values at which it was taken, if so many rows lie there that one at
    this `chance` would have taken it. If it never was, all values are beyond.
    """
    distinct, place, counts = np.unique(ids, return_inverse=True, return_counts=True)
    takes = max(THRESHOLDS.min_expected_takes, math.log(1 + 2 * len(distinct) * actions))  # By Bonferroni.
    enough = math.ceil(min(takes / chance, len(ids) + 1))
    is_common = counts >= enough
    kept, counts = is_common[place], counts[is_common]
    place, values, action = (np.cumsum(is_common) - 1)[place[kept]], values[kept], action[kept]

    low, high = (np.full((len(counts), actions), end, np.float32) for end in (np.inf, -np.inf))
    np.minimum.at(low, (place, action), values)
    np.maximum.at(high, (place, action), values)
    ordered, ends = values[np.lexsort((values, place))], np.cumsum(counts)
    low[ordered[ends - counts + enough - 1, None] >= low] = -np.inf
    high[ordered[ends - enough, None] <= high] = np.inf
    matters = ((low > -np.inf) | (high < np.inf)).any(1)
    return _Ranges(distinct[is_common][matters], low[matters], high[matters])


def _entries(table: pa.Table, lists: int) -> Iterator[tuple[Ints, Ints, Values]]:
    """For each list feature, the row, the id and the value of each of its entries."""
    counts = matrix(table, "id_counts", lists).ravel()
    rows, owner = np.divmod(np.repeat(np.arange(len(counts)), counts), lists)
    ids, values = (pc.list_flatten(table[name]).to_numpy() for name in ("ids", "id_scores"))
    for is_own in (owner == each for each in range(lists)):
        yield rows[is_own], ids[is_own], values[is_own]
