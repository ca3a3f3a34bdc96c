"""The steps of `prepare`: shuffled once by episode, and kept as Arrow chunks that its kernels work on."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from timeloom.pipeline.config.etl import PrepareSettings
from timeloom.pipeline.spark import kernels
from timeloom.pipeline.spark.actions.slates import OPTIONAL
from timeloom.pipeline.spark.audit.counts import DayCounts, Totals, combined
from timeloom.pipeline.spark.columns import (
    COPIES,
    FINGERPRINT,
    KEYS,
    WARNINGS,
)
from timeloom.pipeline.spark.dataset.sent_rows import sent_rows, usual_keys
from timeloom.pipeline.spark.episodes import linking
from timeloom.pipeline.spark.episodes.log_end import clocks, latest_end
from timeloom.pipeline.spark.episodes.sql_rows import ADDED, with_reward_metric
from timeloom.pipeline.spark.internals import from_arrow_schema, pickle_by_value
from timeloom.pipeline.spark.kernels.arrays import Batches, conformed, is_true
from timeloom.pipeline.spark.kernels.chunks import PIECES, Chunk, Chunker, Kernel
from timeloom.pipeline.spark.kernels.counts import Counter, has_warnings
from timeloom.pipeline.spark.kernels.episode_times import EpisodeTimes
from timeloom.pipeline.spark.kernels.moments import Moments
from timeloom.pipeline.spark.kernels.packing import Packer, Summary
from timeloom.pipeline.spark.kernels.states import PACKED
from timeloom.pipeline.spark.steps import CheckedRows, Steps

_CHUNK_BYTES = 16 * 2**20

pickle_by_value(kernels)
pickle_by_value(linking)


@dataclass(frozen=True)
class Chunks:
    """A table as chunks of linked rows."""

    packed: DataFrame
    """What a `Packer` made of the rows."""
    chunker: Chunker
    summaries: tuple[Summary, ...]
    """Those in `packed` that hold for the chunks as `chunker` links them."""

    @property
    def pieces(self) -> DataFrame:
        return self.packed.select(*PIECES.names)

    def summary(self, summary: Summary) -> DataFrame:
        """Its rows. Only one that was not made in packing takes a pass over the chunks."""
        if summary not in self.summaries:
            return self.map(summary, summary.schema)
        return self.packed.where(F.isnotnull(summary.schema.names[0])).select(*summary.schema.names)

    def kernel(self, kernel: Kernel) -> Callable[[Batches], Iterator[pa.RecordBatch]]:
        """`kernel` as a function of `pieces`."""
        return partial(self.chunker.apply, kernel)

    def map(self, kernel: Kernel, schema: pa.Schema) -> DataFrame:
        return self.pieces.mapInArrow(
            self.kernel(kernel), from_arrow_schema(schema, prefer_timestamp_ntz=True)
        )

    def unpacked(self, schema: pa.Schema, only_flagged: bool = False) -> DataFrame:
        """These columns as rows for Spark, which takes as long as reading the table did."""

        def unpack(chunks: Iterable[Chunk]) -> Batches:  # Nested, so that it is pickled by value.
            for chunk in chunks:
                is_flagged = is_true(has_warnings(chunk.rows[WARNINGS])) | chunk.has_status("quarantined")
                is_flagged |= is_true(pc.greater(chunk.rows[COPIES], 1))
                rows = chunk.own(is_flagged | (not only_flagged))
                yield conformed((chunk.plain(name, rows) for name in schema.names), schema)

        return self.map(unpack, schema)


@dataclass(frozen=True)
class ChunkedSteps(Steps):
    """`Steps` whose `frame` is unpacked from `chunks`, for the queries that only some tables need."""

    settings: PrepareSettings
    chunks: Chunks
    schema: pa.Schema

    @property
    def stored(self) -> DataFrame:
        return self.chunks.packed

    def flagged(self) -> DataFrame:
        return with_reward_metric(self.chunks.unpacked(self.schema, only_flagged=True))

    def select(self, *names: str) -> DataFrame:
        return self.chunks.unpacked(pa.schema(map(self.schema.field, names)))

    def with_ends(self) -> "ChunkedSteps":
        """The steps once the times of all episodes have shown which of them the log cut off."""
        if not _awaits_survey(self, self.settings):
            return self

        def episodes_by(column: str) -> DataFrame:
            return self.chunks.summary(EpisodeTimes(column, self.settings.has_dates))

        end, notes = latest_end(episodes_by, "ds" in self.source.frame.columns, self.settings)
        chunks = self.chunks
        if end:  # That changes the counts, and in a timeline the next actions that are kept.
            valid = () if self.source.is_timeline else (_moments(self, self.settings),)
            chunks = Chunks(chunks.packed, replace(chunks.chunker, latest_end=end), valid)
        frame, at = with_reward_metric(chunks.unpacked(self.schema)), len(self.source.notes)
        return replace(self, frame=frame, chunks=chunks, notes=(*self.notes[:at], *notes, *self.notes[at:]))

    def count(self) -> tuple[dict[int, Totals], dict[str, DayCounts]]:
        """The totals of each part that has rows, and with a date range those of each day.

        The totals of the training part include all rows not kept.
        """
        parts: dict[int, list[Totals]] = {}
        days: dict[str, DayCounts] = {}
        found = self.chunks.summary(_counter(self.settings)).collect()
        for key, counts in (each for (text,) in found for each in json.loads(text)):
            if isinstance(key, str):
                days[key] = days.get(key, DayCounts()) + DayCounts(**counts)
            else:
                parts.setdefault(key, []).append(Totals(**counts))
        return {part: combined(parts[part]) for part in sorted(parts)}, days

    def moments(self) -> DataFrame:
        return self.chunks.summary(_moments(self, self.settings))


def surveys_chunks(settings: PrepareSettings) -> bool:
    """Whether the chunks have every episode of the table, under its own id."""
    return settings.sample_fraction == 1 and not settings.restart_after_end


def link_in_chunks(checked: CheckedRows, settings: PrepareSettings) -> ChunkedSteps:
    rows, packer = for_python(checked, settings, usual_keys(checked))
    chunker = packer.chunker
    keys = [rows.columns[chunker.sent.index(name)] for name in (*KEYS, FINGERPRINT)]
    # Spark sorts by the first 8 bytes of the first key where it can, and ids often share theirs.
    ordered = rows.repartition(keys[0]).sortWithinPartitions(F.xxhash64(keys[0]), *keys)
    packed = ordered.mapInArrow(lambda rows: packer(chunker.received(rows)), from_arrow_schema(packer.schema))
    return steps_of(checked, Chunks(packed, chunker, packer.summaries))


def for_python(
    checked: CheckedRows, settings: PrepareSettings, usual_ids: list[int]
) -> tuple[DataFrame, Packer]:
    """The rows to send, and what makes chunks and summaries of them."""
    rows, chunker = sent_rows(checked, settings, usual_ids)
    return rows, Packer(chunker, _summaries(checked, settings), 2 + (checked.multi_steps or 0), _CHUNK_BYTES)


def steps_of(checked: CheckedRows, chunks: Chunks) -> ChunkedSteps:
    packed, names = chunks.chunker.schema, checked.frame.columns
    states = dict.fromkeys(PACKED, packed.field("state_features").type.field("map").type)
    schema = pa.schema({name: packed.field(name).type for name in names} | states | ADDED)
    frame = with_reward_metric(chunks.unpacked(schema))
    return ChunkedSteps(**vars(replace(checked, frame=frame)), chunks=chunks, schema=schema)


def _awaits_survey(checked: CheckedRows, settings: PrepareSettings) -> bool:
    return checked.end_rule == "time" and surveys_chunks(settings)


def _summaries(checked: CheckedRows, settings: PrepareSettings) -> tuple[Summary, ...]:
    """What to make of each chunk in packing, as if the log's end cut off no episode."""
    moments, counter = _moments(checked, settings), _counter(settings)
    if not _awaits_survey(checked, settings):
        return moments, counter
    times = EpisodeTimes(clocks("ds" in checked.source.frame.columns)[0], settings.has_dates)
    return (moments, times) if settings.has_dates else (moments, times, counter)  # A date range mostly does.


def _moments(checked: CheckedRows, settings: PrepareSettings) -> Moments:
    return Moments(checked.source.action_kind, settings.eval_from_ds, bool(checked.multi_steps), OPTIONAL)


def _counter(settings: PrepareSettings) -> Counter:
    return Counter(settings.eval_from_ds, settings.has_dates)
