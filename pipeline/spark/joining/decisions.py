"""The table of decisions: which of its rows a run writes, and which it reads only to credit outcomes."""

import zlib
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import FractionalType

from timeloom.pipeline.config.durations import microseconds
from timeloom.pipeline.config.join import JoinSettings
from timeloom.pipeline.errors import DataError
from timeloom.pipeline.spark.expressions import comparable
from timeloom.pipeline.spark.joining import columns as C
from timeloom.pipeline.spark.joining.days import Lateness, Span, among
from timeloom.pipeline.spark.joining.reading import Audited, read_needed
from timeloom.pipeline.spark.joining.tables import Table
from timeloom.pipeline.spark.joining.times import day_of
from timeloom.pipeline.spark.sources.files.raw_table import Dates, RawColumn
from timeloom.pipeline.spark.stages import TableInput


@dataclass(frozen=True)
class DecisionColumns:
    keys: dict[tuple[str, ...], list[RawColumn]]
    """Each key that some table is matched on, by its names in the settings."""
    written: dict[str, Column]


Decisions = Audited[DecisionColumns]


def read_decisions(spark: SparkSession, source: TableInput, config: JoinSettings) -> Decisions:
    """The decisions of the date range, and those within a window of it, which compete for its outcomes."""
    outcomes = config.outcome_tables()
    reach = max((microseconds(table.window) for table in outcomes if table.window), default=0)
    required = [config.key, *(table.decision_key for table in outcomes)]
    required += [(config.decision_id,)] if config.decision_id else []
    named = dict.fromkeys([*required, *(table.decision_key for table in config.snapshot_tables())])

    def read(days: Dates) -> tuple[Table, DecisionColumns]:
        expected = [config.time, *(name for key in named for name in key)]
        table = Table.open(spark, "decisions", source, config, expected, days)
        keys = {key: [table.column(name, "a key") for name in key] for key in named}
        table.key = keys[config.key]
        table.require_key([*{part.name: part for key in required for part in keys[key]}.values()])
        table.read_time(time := table.column(config.time, "--time"))
        used = {time.name, *(part.name for key in keys.values() for part in key)}
        table.read_texts([], [field for field in table.raw.fields() if field.name not in used])
        return table, DecisionColumns(keys, _written(table, config))

    def needed(lateness: Lateness) -> Span:
        return own_times(config, lateness).widened(reach, reach)

    def counted(table: Table) -> Column:
        return F.coalesce(_is_own(table, config), F.lit(True))

    decisions = read_needed(read, needed, Lateness(0, config.late_days), config.time_zone, counted)
    if not decisions.audit.rows:
        span = f" from {config.from_ds}" * bool(config.from_ds) + f" up to {config.to_ds}" * bool(
            config.to_ds
        )
        raise DataError(f"{decisions.table.raw.place} has no decisions{span}")
    return decisions


def own_times(config: JoinSettings, lateness: Lateness) -> Span:
    """The times that the decisions of the date range may have."""
    zone = config.time_zone
    return Span.of_days((config.from_ds, config.to_ds), zone).before_arrival(lateness, zone)


def decision_rows(
    decisions: Decisions, config: JoinSettings, mature_until: int | None, keys: dict[str, Column]
) -> DataFrame:
    """The decisions in working columns, and with these `keys`."""
    table = decisions.table
    is_immature = F.lit(False) if mature_until is None else F.col(C.TIME) > mature_until
    status = F.when(~_is_own(table, config), C.OTHER_DAY).when(is_immature, C.IMMATURE).otherwise(C.WRITTEN)
    return decisions.good_rows().select(
        *(key.alias(name) for name, key in keys.items()),
        C.TIME,
        F.lit(C.DECISION).alias(C.KIND),
        fingerprint(table.raw.fields()).alias(C.TIE),
        status.alias(C.STATUS),
        F.struct(*(value.alias(name) for name, value in decisions.columns.written.items())).alias(C.ROW),
    )


def fingerprint(fields: list[RawColumn]) -> Column:
    """A hash of the values that are not null, with their names. A column that a day lacks changes nothing."""
    parts = []
    for field in sorted(fields, key=lambda field: field.name):
        name = F.when(field.column.isNotNull(), zlib.crc32(field.name.encode()))
        parts += [name, comparable(field.column, field.type)]
    return F.xxhash64(*parts)


def _is_own(table: Table, config: JoinSettings) -> Column:
    day = day_of(F.col(C.TIME), config.time_zone)
    return among((config.from_ds, config.to_ds), F.coalesce(C.DS, day) if C.DS in table.rows.columns else day)


def _written(table: Table, config: JoinSettings) -> dict[str, Column]:
    """Every column as it is, but for a time that `prepare` might read otherwise, or not at all."""
    written, time = {field.name: field.column for field in table.raw.fields()}, table.time
    assert time
    is_unclear = table.raw.from_text or isinstance(time.type, FractionalType)
    if is_unclear and time.name in written and not table.is_timed_by_ds:
        written[time.name] = F.timestamp_micros(C.TIME)
    if config.add_ds and "ds" not in map(str.lower, written):
        written["ds"] = F.date_from_unix_date(day_of(F.col(C.TIME), config.time_zone).cast("int")).cast(
            "string"
        )
    return written
