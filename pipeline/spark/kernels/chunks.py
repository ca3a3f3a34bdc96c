"""A chunk of a sorted partition, which can be linked alone, however long an episode is.

Around its own rows, a chunk has the few earlier ones that decide what the open episode has seen so far, and
the later ones that its last steps look at. Spark holds a chunk as opaque bytes, which it moves at once.
"""

from __future__ import annotations

import gc
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from timeloom.pipeline.spark.columns import COPIES, DAY, ENDS_EPISODE, STATUS, UNIT
from timeloom.pipeline.spark.episodes.linking import LinkRules, link_steps
from timeloom.pipeline.spark.kernels import arrays
from timeloom.pipeline.spark.kernels.arrays import Batches, Bools, Ints, is_true, is_valid
from timeloom.pipeline.spark.kernels.arrow_rows import ArrowRows, Lazy
from timeloom.pipeline.spark.kernels.states import PACKED, as_maps

PIECES = pa.schema({"piece": pa.binary(), "place": pa.string()})
"""A chunk is its pieces in order, of which the last has its place."""
_FEWEST_FROZEN = 10_000
"""Python itself freezes a few hundred objects."""


@dataclass(frozen=True)
class Chunk:
    """Linked rows, of which those from `start` to `stop` are the chunk's own."""

    batch: pa.RecordBatch
    """The rows as they were before they were linked."""
    start: int
    stop: int
    skipped: int
    """The first episode has had so many more sequence numbers than it shows."""
    rows: ArrowRows
    usual_ids: Sequence[int]

    @property
    def unlinked(self) -> pa.RecordBatch:
        """The chunk's own part of `batch`."""
        return self.batch[self.start : self.stop]

    @property
    def is_last(self) -> bool:
        """Whether it ends its partition."""
        return self.stop == len(self.batch)

    def own(self, condition: Bools) -> Ints:
        """The positions of the chunk's own rows that meet a condition."""
        return self.start + np.flatnonzero(condition[self.start : self.stop])

    def has_status(self, status: str) -> Bools:
        return is_true(pc.equal(self.rows[STATUS], status))

    def kept(self) -> Ints:
        return self.own(self.has_status("kept"))

    def at(self, name: str, rows: Ints) -> pa.Array:
        """A column at these positions."""
        column = self.rows[name]
        is_range = len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all()
        return column.slice(rows[0], len(rows)) if is_range else arrays.take(column, rows)

    def plain(self, name: str, rows: Ints) -> pa.Array:
        """As `at`, with states as maps."""
        return as_maps(self.at(name, rows), self.usual_ids) if name in PACKED else self.at(name, rows)

    def pieces(self) -> pa.RecordBatch:
        pieces = arrays.in_pieces(self.batch.serialize())
        places = [*[None] * (len(pieces) - 1), json.dumps([self.start, self.stop, self.skipped])]
        return pa.record_batch([pieces, places], schema=PIECES)


Kernel = Callable[[Iterable[Chunk]], Batches]
"""A function of all the chunks of a partition, in order."""


@dataclass(frozen=True)
class Chunker:
    """Makes chunks of a table's rows, and opens them again."""

    schema: pa.Schema
    """All columns, with those in `PACKED` as structs."""
    sent: list[str]
    """The columns that Spark sends, in order. The others are null, but `UNIT` is then `mdp_id`."""
    rules: LinkRules
    usual_ids: Sequence[int]
    latest_end: tuple[str, int] | None = None
    """A column that tells time, and the latest time at which a last row without flags is terminal."""

    @property
    def batch_schema(self) -> pa.Schema:
        return pa.schema([*map(self.schema.field, self.sent), (COPIES, pa.int64())])

    def received(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        """Rows from Spark, in their own names and types, and with `COPIES`."""
        _spare_the_collector()
        schema = self.batch_schema
        for batch in batches:
            yield arrays.conformed([*batch.columns, pa.array(np.ones(len(batch), np.int64))], schema)

    def chunk(self, batch: pa.RecordBatch, start: int, stop: int, skipped: int) -> Chunk:
        rows = ArrowRows(batch, self.schema, self.usual_ids, skipped)
        if UNIT not in self.sent:
            rows.assign({UNIT: rows.col("mdp_id")})
        if self.latest_end:
            has_ended = Lazy(times, batch, self.latest_end[0]) <= self.latest_end[1]
            rows.assign({ENDS_EPISODE: rows.col(ENDS_EPISODE) & rows.coalesce(has_ended, False)})
        link_steps(rows, self.rules)
        return Chunk(batch, start, stop, skipped, rows, self.usual_ids)

    def apply(self, kernel: Kernel, pieces: Batches) -> Iterator[pa.RecordBatch]:
        _spare_the_collector()
        schema = self.batch_schema
        yield from kernel(
            self.chunk(pa.ipc.read_record_batch(message, schema), *json.loads(place))
            for message, place in _joined(pieces)
        )


def times(batch: pa.RecordBatch, column: str) -> pa.Array:
    """`ds` in days since 1970, or `sequence_number`."""
    return batch[DAY].cast(pa.int32()).cast(pa.int64()) if column == "ds" else batch[column]


def _spare_the_collector() -> None:
    """Spark's worker collects garbage after every task. Walking the imported modules takes it 50 ms."""
    if gc.get_freeze_count() < _FEWEST_FROZEN:
        gc.freeze()


def _joined(batches: Batches) -> Iterator[tuple[pa.Buffer, str]]:
    """Each chunk's bytes and place. Null pieces among them add nothing."""
    parts: list[pa.Array] = []
    for batch in batches:
        (pieces, places), start = arrays.conformed(batch.columns, PIECES).columns, 0
        for last in np.flatnonzero(is_valid(places)).tolist():
            yield arrays.joined([*parts, pieces[start : last + 1]]), places[last].as_py()
            parts, start = [], last + 1
        parts.append(pieces[start:])
