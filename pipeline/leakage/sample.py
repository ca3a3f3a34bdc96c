"""A bounded sample of a dataset's rows, with each unit's rows together and in the order of time."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from timeloom.pipeline.errors import DataError, listing
from timeloom.pipeline.formats.checksums import verify_checksums
from timeloom.pipeline.formats.dataset import Layout, dataset_schema
from timeloom.pipeline.storage.location import Location
from timeloom.pipeline.storage.parquet import read_parquet

Array = NDArray[Any]

MOST_ROWS = 400_000
MOST_VALUES = 42_000_000
_MOST_FILES = 96
_READERS = 4
_COLUMNS = (
    *("unit", "mdp_id", "sequence_number_ordinal", "state", "id_counts", "ids", "id_scores"),
    *("action", "allowed", "candidates", "action_probability", "action_probabilities", "logger_weights"),
    "sample_weight",
)


@dataclass(frozen=True)
class Sample:
    layout: Layout
    table: pa.Table
    state: Array
    """[dense features, rows] The state's values, by feature."""
    unit: Array
    """Each row's unit, numbered from 0 in the order of the rows."""
    follows: Array
    """Whether the row above is the step before, in the same episode."""

    def __len__(self) -> int:
        return len(self.unit)

    def has(self, column: str) -> bool:
        return column in self.table.column_names

    def vector(self, column: str) -> Array:
        return np.asarray(self.table[column])

    def lists(self, column: str) -> tuple[Array, Array]:
        """The entries of a column of lists, end to end, and the length of each list."""
        return _lists(self.table, column)

    def matrix(self, column: str) -> Array:
        return _matrix(self.table, column)


def read_sample(layout: Layout, files: Sequence[Location]) -> Sample | None:
    """Read the same share of each file. Rows are shuffled, so a file's first ones are a fair sample."""
    columns = [name for name in dataset_schema(layout).names if name in _COLUMNS]
    files = files[:: 1 + len(files) // _MOST_FILES]
    footers = [read_parquet(file, pq.read_metadata) for file in files]
    if not (rows := sum(footer.num_rows for footer in footers)):
        return None
    # Where rows differ in what is possible, each gets a number for every event.
    most_rows = (
        MOST_ROWS // 3 if {"allowed", "candidates", "action_probabilities"} & set(columns) else MOST_ROWS
    )
    share = min(1, most_rows / rows, MOST_VALUES / max(1, sum(_values(each, columns) for each in footers)))

    def read_share(file: Location, footer: pq.FileMetaData) -> pa.Table:
        table = read_parquet(file, partial(_head, footer, columns, math.ceil(share * footer.num_rows)))
        if absent := [name for name in columns if name not in table.column_names]:
            raise DataError(f"{file} is damaged: it has no column {listing(absent)}")
        return table

    filled = [(file, footer) for file, footer in zip(files, footers, strict=True) if footer.num_rows]
    with ThreadPoolExecutor(_READERS) as threads:
        tables = list(threads.map(lambda each: read_share(*each), filled))
    return _in_order(layout, pa.concat_tables(tables, promote_options="permissive"))


def _values(footer: pq.FileMetaData, columns: list[str]) -> int:
    groups = map(footer.row_group, range(footer.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    return sum(chunk.num_values for chunk in chunks if chunk.path_in_schema.partition(".")[0] in columns)


def _head(footer: pq.FileMetaData, columns: list[str], rows: int, stream: Any) -> pa.Table:
    file = pq.ParquetFile(stream, metadata=footer, **verify_checksums())
    ends = np.cumsum([footer.row_group(group).num_rows for group in range(footer.num_row_groups)])
    return file.read_row_groups(range(1 + np.searchsorted(ends, rows)), columns=columns).slice(0, rows)


def _in_order(layout: Layout, table: pa.Table) -> Sample:
    unit, episode = (_codes(table[name]) for name in ("unit", "mdp_id"))
    unit = np.random.default_rng(0).permutation(unit.max() + 1)[unit]  # Or each half would be other splits.
    step = np.asarray(table["sequence_number_ordinal"])
    order = np.lexsort((step, episode, unit))
    follows = (np.diff(episode[order], prepend=-1) == 0) & (np.diff(step[order], prepend=0) == 1)
    by_row = _matrix(table, "state")
    state = np.empty(by_row.shape[::-1], by_row.dtype)
    for start in range(0, len(order), 512):  # In blocks that fit the cache, which is several times faster.
        state[:, start : start + 512] = by_row.take(order[start : start + 512], axis=0).T
    return Sample(
        layout, table.drop_columns(["unit", "mdp_id", "state"]).take(order), state, unit[order], follows
    )


def _lists(table: pa.Table, column: str) -> tuple[Array, Array]:
    return np.asarray(pc.list_flatten(table[column])), np.asarray(pc.list_value_length(table[column]))


def _matrix(table: pa.Table, column: str) -> Array:
    entries, lengths = _lists(table, column)
    if (lengths != lengths[0]).any():
        raise DataError(f'the dataset is damaged: the rows of "{column}" differ in length')
    return entries.reshape(len(table), lengths[0])


def _codes(names: pa.ChunkedArray) -> Array:
    return np.asarray(names.combine_chunks().dictionary_encode().indices)
