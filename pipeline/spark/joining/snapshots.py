"""A table of feature snapshots: the columns that it adds, and the moment from which each row holds."""

from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from timeloom.pipeline.config.durations import microseconds
from timeloom.pipeline.config.join import SnapshotTable
from timeloom.pipeline.errors import UsageError, did_you_mean
from timeloom.pipeline.spark.joining import columns as C
from timeloom.pipeline.spark.joining.days import Lateness, Span
from timeloom.pipeline.spark.joining.decisions import fingerprint
from timeloom.pipeline.spark.joining.reading import Audited, read_needed
from timeloom.pipeline.spark.joining.tables import Table
from timeloom.pipeline.spark.joining.times import end_of_day
from timeloom.pipeline.spark.sources.files.raw_table import Dates, RawColumn
from timeloom.pipeline.spark.sources.schema.mapping import ROW_NUMBERS, matches


@dataclass(frozen=True)
class SnapshotColumns:
    settings: SnapshotTable
    features: dict[str, RawColumn]
    """By their names in the log."""

    @property
    def max_age(self) -> int | None:
        return microseconds(self.settings.max_age) if self.settings.max_age else None


Snapshots = Audited[SnapshotColumns]


def read_snapshots(spark: SparkSession, name: str, settings: SnapshotTable, decided: Span) -> Snapshots:
    """The snapshots that decisions of these times may take."""
    delay = _delay(settings)
    needed = decided.widened(microseconds(settings.max_age) + delay if settings.max_age else None, -delay)
    time_name = settings.time or settings.ds_column
    is_daily = time_name.lower() == settings.ds_column.lower()
    if is_daily:  # The partition of a day holds the snapshot of the next midnight, or of its own.
        lateness = Lateness() if settings.day == "start" else Lateness(-1, -1)
    else:  # A day's table is often written after midnight.
        lateness = Lateness(-1, settings.late_days)

    def read(days: Dates) -> tuple[Table, SnapshotColumns]:
        table = Table.open(spark, name, settings.input, settings, [time_name, *settings.key], days)
        table.key = [table.column(part, "the key, which --snapshot-key names") for part in settings.key]
        table.require_key(table.key)
        table.read_time(table.column(time_name, "the time, which --snapshot-time names"))
        if settings.day != "start":
            time, is_dated = F.col(C.TIME), table.is_dated(is_daily or settings.day == "end")
            ended = F.when(is_dated, end_of_day(time, settings.time_zone)).otherwise(time)
            table.rows = table.rows.withColumn(C.TIME, ended)
        features = _features(table, settings)
        table.read_texts([], features)
        table.added = [settings.prefix + field.name for field in features]
        return table, SnapshotColumns(settings, dict(zip(table.added, features, strict=True)))

    return read_needed(read, lambda _: needed, lateness, settings.time_zone)


def snapshot_rows(snapshots: Snapshots, number: int, key: Column) -> DataFrame:
    """The snapshots in working columns."""
    features = snapshots.columns.features
    time, tie = F.col(C.TIME) + _delay(snapshots.columns.settings), fingerprint([*features.values()])
    values = F.struct(*(field.column.alias(name) for name, field in features.items()))
    rows = snapshots.good_rows().select(
        key.alias(C.KEY), time.alias(C.TIME), tie.alias(C.TIE), values.alias("features")
    )
    return rows.select(
        C.KEY,
        C.TIME,
        C.TIE,
        F.lit(C.SNAPSHOT).alias(C.KIND),
        F.lit(number).alias(C.TABLE),
        F.struct(C.TIME, C.TIE, "features").alias(C.snapshot_column(number)),
    )


def _delay(settings: SnapshotTable) -> int:
    return microseconds(settings.delay or "0s")


def _features(table: Table, settings: SnapshotTable) -> list[RawColumn]:
    fields = table.raw.fields()
    used = {field.name for field in (*table.key, table.time, table.ds) if field}
    others = [field for field in fields if field.name not in used and not ROW_NUMBERS.fullmatch(field.name)]
    chosen = {} if settings.columns else {field.name: field for field in others}
    for pattern in settings.columns:
        found = [field for field in fields if field.name == pattern]
        if not (found := found or [field for field in others if matches(field.name, pattern)]):
            advice = did_you_mean(pattern, (field.name for field in fields))
            raise UsageError(f'no column of {table.raw.place} matches "{pattern}". {advice}')
        chosen |= {field.name: field for field in found}
    if not chosen:
        raise UsageError(f"{table.raw.place} has no features: its only columns are the key and the time")
    return list(chosen.values())
