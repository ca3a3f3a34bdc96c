"""Cuts a sorted partition into chunks, and summarises each while it is at hand."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import pyarrow as pa

from timeloom.pipeline.spark.columns import COPIES, FINGERPRINT
from timeloom.pipeline.spark.kernels.arrays import Batches, concatenate, gathered, is_valid, starts_of_runs
from timeloom.pipeline.spark.kernels.arrow_rows import ArrowRows
from timeloom.pipeline.spark.kernels.chunks import PIECES, Chunk, Chunker


class Summary(Protocol):
    """A kernel that answers each chunk with one batch, before it takes the next."""

    schema: ClassVar[pa.Schema]
    """Its first column is never null, and no other summary has its names."""

    def __call__(self, chunks: Iterable[Chunk], /) -> Iterator[pa.RecordBatch]: ...


@dataclass(frozen=True)
class Packer:
    chunker: Chunker
    summaries: tuple[Summary, ...]
    lookahead: int
    """How many later rows a step may depend on."""
    chunk_bytes: int

    @property
    def schema(self) -> pa.Schema:
        """A row is a piece or is of one summary, and has nulls in the other columns."""
        return pa.schema([*PIECES, *(field for each in self.summaries for field in each.schema)])

    def __call__(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        """`batches` have been `received`."""
        schema, waiting = self.schema, list[Chunk]()
        running = [summary(iter(waiting.pop, None)) for summary in self.summaries]
        for chunk in self._chunks(batches):
            yield _widened(chunk.pieces(), schema)
            for summary in running:
                waiting.append(chunk)
                yield _widened(next(summary), schema)

    def _chunks(self, batches: Batches) -> Iterator[Chunk]:
        carried, start, skipped = list[pa.RecordBatch](), 0, 0
        for group in gathered(batches, self.chunk_bytes):
            batch = _without_copies(concatenate([*carried, *group]))
            stop = len(batch) - self.lookahead
            if stop > start:
                yield (chunk := self.chunker.chunk(batch, start, stop, skipped))
                batch, start, skipped = self._rest(chunk)
            carried = [batch]
        for batch in carried:
            yield self.chunker.chunk(batch, start, len(batch), skipped)

    def _rest(self, chunk: Chunk) -> tuple[pa.RecordBatch, int, int]:
        """The rows after the chunk's own, behind those that they depend on; and `start` and `skipped`."""
        rows, last = chunk.rows, chunk.stop - 1
        seen = {last, *(int(each.get()[last]) for each in rows.witnesses)} - {-1}
        rest = chunk.batch.take(np.concatenate([sorted(seen), np.arange(chunk.stop, rows.size)]))
        shown = ArrowRows(rest, self.chunker.schema).rank().get()[len(seen) - 1].as_py()
        return rest, len(seen), rows.rank().get()[last].as_py() - shown


def _widened(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    names = batch.schema.names
    columns = [batch[each.name] if each.name in names else pa.nulls(len(batch), each.type) for each in schema]
    return pa.record_batch(columns, schema=schema)


def _without_copies(batch: pa.RecordBatch) -> pa.RecordBatch:
    """One of each set of identical rows, with their number. Rows that lack a key are never copies."""
    is_new = np.zeros(len(batch), bool)
    for name in (FINGERPRINT, "sequence_number", "mdp_id"):
        is_new |= starts_of_runs(batch[name]) | ~is_valid(batch[name])
        if is_new.all():
            return batch
    firsts = np.flatnonzero(is_new)
    copies = pa.array(np.add.reduceat(batch[COPIES].to_numpy(), firsts))
    return pa.record_batch([*batch.take(firsts).columns[:-1], copies], schema=batch.schema)
