"""Brings dense rows to their files as a few large Arrow batches, and encodes each file as Parquet.

Spark would move and encode the rows one value at a time, which takes several times as long.
"""

from __future__ import annotations

import re
import secrets
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from timeloom.pipeline.formats.checksums import verify_checksums, write_checksums
from timeloom.pipeline.spark.columns import FILE, NEXT_THINNED, ORDER, SPLIT, THINNED
from timeloom.pipeline.spark.kernels.arrays import (
    Batches,
    Ints,
    choose,
    concatenate,
    conformed,
    gathered,
    groups,
    in_pieces,
    is_true,
    joined,
    starts_of_runs,
    take,
    take_rows,
)

PARCELS = pa.schema({FILE: pa.int32(), "parcel": pa.int64(), "number": pa.int32(), "piece": pa.binary()})
"""A parcel of rows for a file is its numbered pieces. A row without a parcel is a whole earlier Parquet
file of that number, which has the states of thinned rows."""
LINES = pa.schema({SPLIT: pa.int32(), FILE: pa.int32(), "number": pa.int32(), "line": pa.binary()})
"""A file is its lines in order, each followed by `LINE_END`."""
LINE_END = "1"
"""The last byte of every Parquet file."""

_BYTES_AT_ONCE = 16 * 2**20
_LINE_BYTES = 2**16
_LINES_AT_ONCE = 16
_FROM_EARLIER = ("mdp_id", "sequence_number", "time_diff", "has_next", "state", "next_state")


def parcels(batches: Batches) -> Iterator[pa.RecordBatch]:
    """The rows that go to one file, serialised together."""
    for batch in map(concatenate, gathered(batches, _BYTES_AT_ONCE)):
        files, places = groups(batch[FILE])
        batch, ends = take_rows(batch, np.concatenate(places)), np.cumsum([*map(len, places)])
        for file, (start, end) in zip(files, pairwise([0, *ends]), strict=True):
            pieces = in_pieces(batch[start:end].serialize())
            label = (np.full(len(pieces), each) for each in (file, secrets.randbits(63)))
            yield pa.record_batch([*label, np.arange(len(pieces)), pieces], schema=PARCELS)


@dataclass(frozen=True)
class Encoder:
    """Turns the parcels of a file number into a file for each split, sorted by `ORDER`."""

    schema: pa.Schema
    """Of the rows in a parcel."""
    group_rows: int
    group_bytes: int

    def __call__(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        received, earlier = _opened(batches)
        for file in list(received):
            rows = concatenate([pa.ipc.read_record_batch(each, self.schema) for each in received.pop(file)])
            if THINNED in self.schema.names:
                rows = _with_states(rows, earlier.pop(file, []))
            order = np.argsort(rows[ORDER].to_numpy())
            splits = rows[SPLIT].to_numpy()[order]
            rows = rows.select([name for name in self.schema.names if not name.startswith("__")])
            for split in np.flatnonzero(np.bincount(splits)).tolist():
                lines = _lines(self._encoded(rows, order[splits == split]))
                places = ([split] * len(lines), [file] * len(lines), range(len(lines)))
                yield from pa.table([*places, lines], schema=LINES).to_batches(_LINES_AT_ONCE)

    def _encoded(self, rows: pa.RecordBatch, chosen: Ints) -> pa.Buffer:
        size = max(1, min(self.group_rows, self.group_bytes * len(rows) // rows.nbytes))
        plain = {"use_dictionary": False, "write_statistics": ["ds"], "store_schema": False}
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(
            sink, rows.schema, write_batch_size=2**16, **write_checksums(), **plain
        ) as writer:
            for start in range(0, len(chosen), size):
                writer.write_batch(take_rows(rows, chosen[start : start + size]), size)
        return sink.getvalue()


def _opened(batches: Batches) -> tuple[dict[int, list[pa.Buffer]], dict[int, list[pq.ParquetFile]]]:
    """By their numbers, the parcels of some files, and the earlier files."""
    runs, received, earlier = defaultdict(list), defaultdict(list), defaultdict(list)
    for batch in batches:
        files, parcels, numbers, pieces = conformed(batch.columns, PARCELS).columns
        goes_on = ~starts_of_runs(parcels) & (np.diff(numbers.to_numpy(), prepend=0) == 1)
        for start, end in pairwise([*np.flatnonzero(~goes_on).tolist(), len(batch)]):
            runs[files[start].as_py(), parcels[start].as_py()].append(
                (numbers[start].as_py(), pieces[start:end])
            )
    while runs:
        (file, parcel), own = runs.popitem()
        if parcel is None:
            contents = (pa.BufferReader(joined([whole])) for _, whole in own)
            earlier[file] = [pq.ParquetFile(content, **verify_checksums()) for content in contents]
        else:
            received[file].append(joined([run for _, run in sorted(own, key=itemgetter(0))]))
    return received, earlier


def _with_states(rows: pa.RecordBatch, files: list[pq.ParquetFile]) -> pa.RecordBatch:
    """The rows with the states that only the earlier files have. A row is left out if those lack one."""
    schema = pa.schema(map(rows.schema.field, _FROM_EARLIER))
    tables = (file.read(schema.names, use_threads=False).cast(schema) for file in files)
    table = pa.concat_tables([schema.empty_table(), *tables])
    earlier = {name: table[name].combine_chunks() for name in schema.names}
    keys = (
        pc.binary_join_element_wise(each["mdp_id"], each["sequence_number"].cast(pa.string()), " ")
        for each in (rows, earlier)
    )
    found = pc.index_in(*keys).fill_null(-1).to_numpy()
    same_gap = pc.equal(take(earlier["time_diff"], found), rows["time_diff"])
    has_same_next = is_true(take(earlier["has_next"], found)) & is_true(same_gap)
    lacks = {"state": is_true(rows[THINNED]), "next_state": is_true(rows[NEXT_THINNED])}
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    for name, is_thinned in lacks.items():
        columns[name] = choose([is_thinned, ~is_thinned], [take(earlier[name], found), rows[name]])
    is_whole = (~lacks["state"] | (found >= 0)) & (~lacks["next_state"] | has_same_next)
    return pa.record_batch(list(columns.values()), schema=rows.schema).filter(pa.array(is_whole))


def _lines(file: pa.Buffer) -> list[memoryview]:
    content, line_end, lines, start = memoryview(file), re.compile(LINE_END.encode()), [], 0
    while found := start < len(file) and line_end.search(content, min(start + _LINE_BYTES, len(file) - 1)):
        lines.append(content[start : found.start()])
        start = found.end()
    return lines
