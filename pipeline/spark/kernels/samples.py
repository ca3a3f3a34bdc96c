"""Each chunk's share of the samples of the training part to which features are fitted."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from timeloom.pipeline.spark.columns import ORDER
from timeloom.pipeline.spark.kernels.arrays import (
    Ints,
    entries_of,
    is_true,
    is_valid,
    mixed,
    owners,
    take,
)
from timeloom.pipeline.spark.kernels.chunks import Chunk
from timeloom.pipeline.spark.kernels.dataset_rows import TRAIN, splits
from timeloom.pipeline.spark.kernels.step_inputs import choices


@dataclass(frozen=True)
class Sampler:
    """For each key in `rates`, its values in that share of the training rows."""

    kind: str
    eval_from_ds: str | None
    column: str
    """A column of maps, or `action_features`."""
    rates: Mapping[int, float]

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[pa.RecordBatch]:
        for chunk in chunks:
            _, places, values = self.entries(chunk, chunk.kept())
            small = places.astype(np.min_scalar_type(len(self.rates)))
            yield pa.record_batch([pa.array(small), values], ["place", "value"])

    def entries(self, chunk: Chunk, rows: Ints) -> tuple[Ints, Ints, pa.Array]:
        """For each sampled entry of these rows: its row, its key's place in `rates`, and its value."""
        known, rates = pa.array(list(self.rates), pa.int64()), np.array([*self.rates.values(), 0.0])
        draws = (mixed(chunk.rows[ORDER].to_numpy().view(np.uint64)) >> np.uint64(11)) / 2.0**53
        rows = rows[(draws[rows] < rates.max()) & (splits(chunk, rows, self.eval_from_ds) == TRAIN)]
        maps, rows = self._maps(chunk, rows)
        rows, (keys, values) = rows[owners(maps)], entries_of(maps).flatten()
        places = pc.index_in(keys, known).fill_null(-1).to_numpy()
        chosen = np.flatnonzero((draws[rows] < rates[places]) & is_valid(values))
        return rows[chosen], places[chosen], take(values, chosen)

    def _maps(self, chunk: Chunk, rows: Ints) -> tuple[pa.MapArray, Ints]:
        """The maps of these rows, and the row of each."""
        if self.column != "action_features":
            return chunk.plain(self.column, rows), rows
        vectors = choices(self.kind, partial(chunk.at, rows=rows))["candidates"]
        return entries_of(vectors), rows[owners(vectors)]


@dataclass(frozen=True)
class OtherEntries:
    """Counts the training rows by how many values their state has beside those of `dense_ids`."""

    eval_from_ds: str | None
    dense_ids: list[int]

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[pa.RecordBatch]:
        for chunk in chunks:
            rows = chunk.kept()
            maps = chunk.plain("state_features", rows[splits(chunk, rows, self.eval_from_ds) == TRAIN])
            keys, values = entries_of(maps).flatten()
            is_other = ~is_true(pc.is_in(keys, pa.array(self.dense_ids, pa.int64()))) & is_valid(values)
            entries = np.bincount(owners(maps)[is_other], minlength=len(maps))
            yield pa.record_batch([*np.unique(entries, return_counts=True)], ["entries", "rows"])
