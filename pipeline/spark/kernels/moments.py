"""The partial sums of each chunk from which `dataset.statistics` are made."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from timeloom.pipeline.spark.columns import ACTION_SETS, ACTIONS, ERRORS, STATE_COLUMNS
from timeloom.pipeline.spark.kernels.arrays import (
    Bools,
    Ints,
    concatenate,
    conformed,
    entries_of,
    is_true,
    is_valid,
    lengths,
    owners,
)
from timeloom.pipeline.spark.kernels.chunks import Chunk
from timeloom.pipeline.spark.kernels.dataset_rows import TRAIN, splits
from timeloom.pipeline.spark.kernels.step_inputs import Lookup, choices, clicks

Floats = NDArray[np.float64]

_NUMBERS = ("count", "low", "high", "total", "squares")
_FEWEST_BY_ROW = 32
"""NumPy is slow to add up shorter rows."""


@dataclass(frozen=True)
class Moments:
    """Lists every key of the kept rows, however rare, with the sums of its values in the training part.

    Rewards are summed from their `low`, so that a large offset does not swallow their spread.
    """

    schema: ClassVar[pa.Schema] = pa.schema(
        {"column": pa.string(), "key": pa.string()} | dict.fromkeys(_NUMBERS, pa.float64())
    )
    kind: str
    eval_from_ds: str | None
    has_windows: bool
    slate_columns: tuple[str, ...]
    """Those whose presence in a row is counted."""

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[pa.RecordBatch]:
        for chunk in chunks:
            yield concatenate(
                [
                    conformed([pa.repeat(column, len(keys)), keys, *map(pa.array, numbers)], self.schema)
                    for column, keys, numbers in self._of(chunk)
                ]
            )

    def _of(self, chunk: Chunk) -> Iterator[tuple[str, pa.Array, list[Any]]]:
        kept = chunk.kept()
        column = cache(partial(chunk.at, rows=kept))
        in_train = splits(chunk, kept, self.eval_from_ds) == TRAIN
        for keys, numbers in of_states(chunk, kept, in_train):
            yield "state_features", keys, numbers
        for name in filter(chunk.rows.has, (*STATE_COLUMNS[1:], "metrics")):
            yield name, *_by_key(column(name), in_train)
        per_row = self._per_row(chunk, column, in_train)
        if self.kind == "discrete":
            names = self._action_names(chunk)
            yield "action", names, _by_column(np.ones((1, len(names))))
        else:
            vectors = choices(self.kind, column)["candidates"]
            per_row["vectors"] = np.where(in_train, lengths(vectors), np.nan)
            yield "action_features", *_by_key(entries_of(vectors), in_train[owners(vectors)])
        is_reward = np.array([name == "reward" for name in per_row])
        yield "rows", pa.array(list(per_row)), _by_column(np.stack([*per_row.values()]).T, is_reward)

    def _per_row(self, chunk: Chunk, column: Lookup, in_train: Bools) -> dict[str, Floats]:
        """Numbers of each row, with NaN for none. Those that decide the layout are of all parts."""
        reward = np.where(in_train, _floats(column("reward")), np.nan)
        values: dict[str, Floats] = {"reward": reward}
        if chunk.rows.has("sample_weight"):
            weight = np.where(in_train, _floats(column("sample_weight")), np.nan)
            values |= {"sample_weight": weight, "weighted_reward": weight * reward}
            values["weighted_square"] = weight * reward * reward
        if self.kind == "discrete":
            values["distributions"] = np.where(lengths(column("action_probabilities")) > 0, 1, np.nan)
            values["allowed"] = np.fmin(*(_distinct_names(column(name)) for name in ACTION_SETS))
        if self.kind == "slate":
            lists = {
                name: clicks(column) if name == "clicks" else column(name) for name in self.slate_columns
            }
            values |= {name: _sizes(lists[name]) for name in lists}
            longest = {
                "slate_size": ("slate", "best_slate", "next_slate"),
                "most_candidates": ("candidates", "next_candidates"),
            }
            values |= {
                key: np.fmax.reduce([_sizes(column(name)) for name in longest[key]]) for key in longest
            }
        return values

    def _action_names(self, chunk: Chunk) -> pa.Array:
        is_reached = chunk.has_status("kept")
        if self.has_windows:  # A window may end on a day of the lookahead.
            is_reached |= chunk.has_status("context") & is_true(pc.equal(chunk.rows[ERRORS], ""))
        column = partial(chunk.at, rows=chunk.own(is_reached))
        listed = [*map(column, ACTIONS), *(entries_of(column(name)) for name in ACTION_SETS)]
        listed.append(entries_of(column("action_probabilities")).field(0))
        names = pa.chunked_array(listed).unique()
        return names.filter(pc.not_equal(names, ""))


def of_states(chunk: Chunk, rows: Ints, in_train: Bools) -> Iterator[tuple[pa.Array, list[Floats]]]:
    """The keys in the states of these rows, and their partial sums. A key may come twice."""
    usual, maps = chunk.at("state_features", rows).flatten()
    if usual.null_count < len(usual):
        matrix = _floats(entries_of(usual)).reshape(-1, len(chunk.usual_ids))
        yield pa.array(chunk.usual_ids), _by_column(matrix[in_train[is_valid(usual)]])
    if maps.null_count < len(maps):
        yield _by_key(maps, in_train)


def _floats(values: pa.Array) -> Floats:
    numbers: Floats = values.to_numpy(zero_copy_only=False)
    return numbers


def _sizes(lists: pa.ListArray) -> Floats:
    return np.where(is_valid(lists), lengths(lists), np.nan)


def _distinct_names(lists: pa.ListArray) -> Floats:
    """How many different actions each list names, or NaN if it is empty."""
    names = entries_of(lists)
    is_name = is_true(pc.not_equal(names, ""))
    coded = names.filter(pa.array(is_name)).dictionary_encode()
    kinds = max(1, len(coded.dictionary))
    pairs = np.sort(owners(lists)[is_name] * kinds + coded.indices.to_numpy())
    rows = pairs[np.diff(pairs, prepend=-1) != 0] // kinds
    return np.where(lengths(lists) > 0, np.bincount(rows, minlength=len(lists)), np.nan)


def _by_column(matrix: Floats, from_low: Bools | None = None) -> list[Floats]:
    """The `_NUMBERS` of each column, in which NaN is no value."""
    if matrix.shape[1] < _FEWEST_BY_ROW:
        matrix = np.asfortranarray(matrix)
    low, high = np.fmin.reduce(matrix, initial=np.inf), np.fmax.reduce(matrix, initial=-np.inf)
    values = matrix if from_low is None else matrix - np.where(from_low, low, 0)
    count = np.full(len(low), float(len(matrix)))
    if (is_absent := np.isnan(matrix)).any():
        values, count = np.where(is_absent, 0, values), count - is_absent.sum(0)
    return [count, low, high, values.sum(0), np.einsum("ij,ij->j", values, values)]


def _by_key(maps: pa.MapArray, is_counted: Bools) -> tuple[pa.Array, list[Floats]]:
    """Every key, and the `_NUMBERS` of its values in the counted rows. A list counts by its length."""
    keys, values = entries_of(maps).flatten()
    if pa.types.is_nested(values.type):
        values = pa.array(lengths(values).astype(float), mask=lengths(values) == 0)
    numbers = pc.if_else(is_counted[owners(maps)], values, None)
    entries = pa.table({"key": keys, "value": numbers, "square": pc.multiply(numbers, numbers)})
    wanted = [*(("value", name) for name in ("count", "min", "max", "sum")), ("square", "sum")]
    found = entries.group_by("key", use_threads=False).aggregate(wanted)
    return found["key"].combine_chunks(), [found["_".join(pair)].combine_chunks() for pair in wanted]
