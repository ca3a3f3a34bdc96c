"""The checked rows that a dataset keeps for its next update, and how new rows join them.

They are stored before they are linked, in buckets of whole episodes. Most states are thinned out, since the
dataset's own files have them.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from timeloom.pipeline.spark.columns import (
    COPIES,
    DAY,
    ENDS_EPISODE,
    EPISODE,
    FINGERPRINT,
    IN_RANGE,
    OF_HISTORY,
    ORDER,
    SPLIT,
    THINNED,
)
from timeloom.pipeline.spark.kernels.arrays import (
    Batches,
    Bools,
    Ints,
    concatenate,
    gathered,
    is_true,
    is_valid,
    take,
)
from timeloom.pipeline.spark.kernels.chunks import Chunk
from timeloom.pipeline.spark.kernels.counts import by_day, digest_of, placed
from timeloom.pipeline.spark.kernels.dataset_rows import TRAIN, splits
from timeloom.pipeline.spark.kernels.moments import of_states
from timeloom.pipeline.spark.kernels.packing import Packer
from timeloom.pipeline.spark.kernels.samples import Sampler

STORED = pa.schema({"bucket": pa.int32(), "is_new": pa.bool_(), "rows": pa.binary()})
"""`rows` is a compressed Arrow stream."""
TEXT = pa.schema({"text": pa.string()})

_OF_HISTORY = {*OF_HISTORY, COPIES, DAY, ENDS_EPISODE, EPISODE, ORDER, SPLIT}
_FIRST = -(2**63)
"""Stands for null, which Spark sorts first."""


@dataclass(frozen=True)
class Thinning:
    """Which kept rows give up their state: those before a day, unless `sampler` draws from them."""

    before: str
    sampler: Sampler

    def rows(self, chunk: Chunk) -> Ints:
        is_early = is_true(pc.less(chunk.rows["ds"], self.before))
        rows = chunk.own(chunk.has_status("kept") & is_early & ~is_true(chunk.rows[THINNED]))
        is_sampled = np.zeros(chunk.rows.size, bool)
        is_sampled[self.sampler.entries(chunk, rows)[0]] = True
        return rows[~is_sampled[rows]]

    def summaries(self, chunks: Iterable[Chunk]) -> Iterator[pa.RecordBatch]:
        """As JSON for each day: a digest of those rows, and each feature's id, count, lowest and highest."""
        digests: dict[str, int] = defaultdict(int)
        features: dict[str, dict[int, tuple[float, float, float]]] = defaultdict(dict)
        for chunk in chunks:
            parts = splits(chunk, rows := self.rows(chunk), self.sampler.eval_from_ds)
            hashes = placed(chunk, rows, parts)
            for day, places in by_day(chunk, rows):
                digests[day] ^= digest_of(hashes[places])
                for ids, numbers in of_states(chunk, rows[places], parts[places] == TRAIN):
                    for id, count, low, high in zip(
                        ids.tolist(), *(each.tolist() for each in numbers[:3]), strict=True
                    ):
                        so_far = features[day].setdefault(id, (0, np.inf, -np.inf))
                        if count:
                            features[day][id] = so_far[0] + count, min(so_far[1], low), max(so_far[2], high)
        yield pa.record_batch([[json.dumps([digests, features])]], schema=TEXT)


@dataclass(frozen=True)
class Storer:
    buckets: int
    thinning: Thinning | None

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[pa.RecordBatch]:
        for chunk in chunks:
            columns = dict(zip(chunk.unlinked.schema.names, chunk.unlinked.columns, strict=True))
            if self.thinning and len(thinned := self.thinning.rows(chunk) - chunk.start):
                rows = np.arange(len(chunk.unlinked))
                rows[thinned] = -1
                columns["state_features"] = take(columns["state_features"], rows)
                columns[THINNED] = pa.array(is_true(columns[THINNED]) | (rows < 0))
            yield in_buckets(pa.RecordBatch.from_pydict(columns), self.buckets, is_new=False)


def in_buckets(batch: pa.RecordBatch, count: int, is_new: bool) -> pa.RecordBatch:
    """The rows as `STORED`. Within a bucket they keep their order."""
    numbers = batch[EPISODE].to_numpy() % count
    buckets, sizes = np.unique(numbers, return_counts=True)
    batch = batch.take(np.argsort(numbers, kind="stable")) if len(buckets) > 1 else batch
    options, streams = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False), []
    for start, end in pairwise([0, *sizes.cumsum()]):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
            writer.write_batch(batch[start:end])
        streams.append(sink.getvalue().to_pybytes())
    return pa.record_batch([buckets, [is_new] * len(buckets), streams], schema=STORED)


@dataclass(frozen=True)
class Merger:
    """Makes the chunks that a run over the whole table would, from stored rows and new ones."""

    packer: Packer
    buckets: int
    new_from: str
    gone_days: list[str]
    """Stored rows hold if they are before the day `new_from`, and not of these days."""
    first_nearby: str
    """Earlier rows are only history."""
    days: tuple[str | None, str | None]
    """The date range."""

    def send(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        """Rows from Spark as `STORED`."""
        for group in gathered(self.packer.chunker.received(batches), self.packer.chunk_bytes):
            yield in_buckets(concatenate(group), self.buckets, is_new=True)

    def merge(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        """A bucket's chunks, packed."""
        parts, holds = [], []
        for batch in batches:
            for _, is_new, stream in zip(*batch.to_pydict().values(), strict=True):
                parts.append(pa.ipc.open_stream(stream).read_next_batch())
                is_gone = pc.is_in(day := parts[-1]["ds"], pa.array(self.gone_days, pa.string()))
                holds.append(is_true(pc.and_not(pc.less(day, self.new_from), is_gone)) | is_new)
        if parts:
            rows = self._in_view(concatenate(parts), np.concatenate(holds))
            parts.clear()
            step = max(1, len(rows) * self.packer.chunk_bytes // max(1, rows.nbytes) + 1)
            yield from self.packer(rows[start : start + step] for start in range(0, len(rows), step))

    def _in_view(self, rows: pa.RecordBatch, holds: Bools) -> pa.RecordBatch:
        """The rows in episode order, as `episodes.filters` would leave them."""
        is_history = is_true(pc.less(rows["ds"], self.first_nearby))
        chosen = np.flatnonzero(holds & (~is_history | is_valid(rows["mdp_id"])))
        episode = rows["mdp_id"].dictionary_encode(null_encoding="encode").indices.to_numpy()
        step = rows["sequence_number"].fill_null(_FIRST).to_numpy()
        order = chosen[np.lexsort((step[chosen], episode[chosen]))]
        if ((np.diff(episode[order]) == 0) & (np.diff(step[order]) == 0)).any():
            fingerprint = np.where(is_history, _FIRST, rows[FINGERPRINT].fill_null(_FIRST).to_numpy())
            order = order[np.lexsort((fingerprint[order], step[order], episode[order]))]
        whole = np.where(is_history[order], -1, order)
        columns = {
            name: take(rows[name], order if name in _OF_HISTORY else whole) for name in rows.schema.names
        }
        day, (first, last) = columns["ds"], self.days
        is_outside = pc.or_(pc.less(day, first or ""), pc.greater(day, last or "A"))
        return pa.RecordBatch.from_pydict(columns | {IN_RANGE: pa.array(~is_true(is_outside))})
