"""Replay buffers to a published folder of timeline Parquet."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from timeloom.pipeline.artifacts import drafting
from timeloom.pipeline.collection.recording import Part
from timeloom.pipeline.collection.timelines import TimelineFormat
from timeloom.pipeline.schema import TimelineManifest
from timeloom.pipeline.storage import PathLike

_FILE_BYTES = 4 * 2**20
# Statistics and dictionaries would double the time, and after zstd they save little.
_PARQUET_OPTIONS = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}


def write_timeline(
    output: PathLike, overwrite: bool, form: TimelineFormat, parts: Iterable[Part], config: dict[str, Any]
) -> dict[str, Any]:
    """Write the parts as they come, and return a summary."""
    totals: dict[str, Any] = {"rows": 0, "episodes": 0, "terminal_rows": 0, "reward_sum": 0.0}

    def tables() -> Iterator[pa.Table]:
        for buffer, slots in parts:
            terminal = int(buffer.links.terminal[slots].sum())
            totals["rows"] += len(slots)
            totals["episodes"] += terminal + int(buffer.links.truncated[slots].sum())
            totals["terminal_rows"] += terminal
            totals["reward_sum"] += float(buffer.field("reward", slots).sum())
            yield from form.tables(buffer, slots)

    with drafting(output, TimelineManifest, overwrite) as draft:
        for number, content in enumerate(_parquet_files(tables(), form.schema)):
            with (draft.folder / f"part-{number:06d}.parquet").create() as file:
                file.write(content)
        draft.publish(
            TimelineManifest(
                action_kind=form.kind,
                multi_steps=form.settings.multi_steps,
                rows=totals["rows"],
                episodes=totals["episodes"],
                environment=form.environment,
                config=config,
            )
        )
    return totals


def _parquet_files(tables: Iterator[pa.Table], schema: pa.Schema) -> Iterator[pa.Buffer]:
    """A thread encodes each table while the next is made. It writes to memory, so it needs no GIL."""
    table = next(tables, None)
    while table is not None:
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, schema, **_PARQUET_OPTIONS) as writer, ThreadPoolExecutor(1) as thread:
            while table is not None and sink.tell() < _FILE_BYTES:
                encoding = thread.submit(writer.write_table, table)
                table = next(tables, None)
                encoding.result()
        yield sink.getvalue()
