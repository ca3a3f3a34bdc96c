"""A column of times as microseconds since 1970: from timestamps, dates, epoch numbers or text.

Each value is read by itself, so a daily run reads it as a backfill does. The session's time zone and
timestamp type play no part.
"""

from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from timeloom.pipeline.config.durations import DAY, SECOND, instant
from timeloom.pipeline.config.join import EpochUnit, ReadSettings
from timeloom.pipeline.config.source import DateOrder
from timeloom.pipeline.spark.expressions import holds
from timeloom.pipeline.spark.joining.columns import IS_DAY, TIME
from timeloom.pipeline.spark.sources.files.raw_table import RawColumn
from timeloom.pipeline.spark.sources.schema.scalars import refuse
from timeloom.pipeline.spark.sources.schema.times import read_microseconds

_DATE = r"\d{4}-\d\d-\d\d"
_CLOCK = r"[T ]\d\d:\d\d:\d\d(?:\.\d+)?"
_LOCAL = f"^{_DATE}{_CLOCK}$"
_ZONED = rf"^{_DATE}{_CLOCK}(?:Z|[-+]\d\d:\d\d| UTC)$"
_NUMBER = r"^-?\d+(?:\.\d+)?(?:[eE]\+?\d\d?)?$"
PLAIN_TIME = "|".join((f"^{_DATE}$", _LOCAL, _ZONED, _NUMBER))
"""The spellings that Spark's own casts read, many times faster than the patterns for all the others."""

_TEXT = "__time_text"
_NANOSECONDS: dict[EpochUnit, int] = {"d": DAY * 1000, "s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
_RECENT = instant("1990-01-01", "UTC")
_EARLIEST, _LATEST = instant("0001-01-03", "UTC"), instant("2200-01-01", "UTC")
"""Later times are placeholders or mistakes, and one of them would make every decision seem mature."""


@dataclass(frozen=True)
class Spelling:
    """What a pass over a column of text has shown."""

    is_plain: bool = True
    order: DateOrder | None = None


def with_time(rows: DataFrame, field: RawColumn, settings: ReadSettings, spelling: Spelling) -> DataFrame:
    """Add `TIME`, which is null where it cannot be read, and `IS_DAY`. A date gives the start of its day."""
    zone, value = settings.time_zone, field.column
    if isinstance(field.type, T.TimestampType):
        time, is_day = F.unix_micros(value), F.lit(False)
    elif isinstance(field.type, T.TimestampNTZType):
        time, is_day = _from_clock(value, zone), F.lit(False)
    elif isinstance(field.type, T.DateType):
        time, is_day = _from_date(value, zone), F.lit(True)
    elif isinstance(field.type, T.NumericType | T.NullType):
        rows = rows.withColumn(_TEXT, _dashed(value))
        time, is_day = _from_number(value, isinstance(field.type, T.IntegralType), settings)
    elif field.is_text:
        text = F.trim(value)
        compact = F.when(F.length(text) == 8, _dashed(F.when(text.rlike(r"^\d+$"), text.cast("long"))))
        rows = rows.withColumn(_TEXT, text if settings.epoch_unit else F.coalesce(compact, text))
        time, is_day = _from_text(field, settings, spelling)
    else:
        refuse(field, "times")
    rows = rows.withColumns({TIME: time, IS_DAY: holds(is_day)}).drop(_TEXT)
    return rows.withColumn(TIME, F.when(F.col(TIME).between(_EARLIEST, _LATEST), F.col(TIME)))


def day_of(time: Column, zone: str) -> Column:
    """Days since 1970, by the calendar of `zone`."""
    return F.floor(clock_of(time, zone) / DAY)


def end_of_day(time: Column, zone: str) -> Column:
    """The next midnight, which need not be 24 hours after the last."""
    return _in_zone((day_of(time, zone) + 1) * DAY, zone)


def clock_of(time: Column, zone: str) -> Column:
    """What the clocks of `zone` show, as microseconds since they showed 1970."""
    return time if zone == "UTC" else F.unix_micros(F.from_utc_timestamp(F.timestamp_micros(time), zone))


def _in_zone(clock: Column, zone: str) -> Column:
    return clock if zone == "UTC" else F.unix_micros(F.to_utc_timestamp(F.timestamp_micros(clock), zone))


def _from_clock(clock: Column, zone: str) -> Column:
    seconds = (clock - F.lit("1970-01-01").cast("timestamp_ntz")).cast("decimal(19,6)")
    return _in_zone((seconds * SECOND).cast("long"), zone)


def _from_date(day: Column, zone: str) -> Column:
    days = F.unix_date(day).cast("long")
    return _in_zone(F.when(F.abs(days) < 10**6, days) * DAY, zone)


def _text_as(kind: str) -> Column:
    return F.expr(f"try_cast({_TEXT} AS {kind})")


def _dashed(number: Column) -> Column:
    """20260131 as 2026-01-31. Null for a number of another size."""
    digits = F.when(number.between(1900_01_01, 2199_12_31), number).cast("long").cast("string")
    return F.concat(digits.substr(1, 4), F.lit("-"), digits.substr(5, 2), F.lit("-"), digits.substr(7, 2))


def _from_text(field: RawColumn, settings: ReadSettings, spelling: Spelling) -> tuple[Column, Column]:
    text, zone = F.col(_TEXT), settings.time_zone
    is_date = (F.length(text) == 10) & text.like("____-__-__")
    counted, is_whole_day = _from_epoch(_text_as("decimal(28,9)"), False, settings)
    time = (
        F.when(is_date, _from_date(_text_as("date"), zone))
        .when(text.rlike(_LOCAL), _from_clock(_text_as("timestamp_ntz"), zone))
        .when(text.rlike(_ZONED), F.unix_micros(_text_as("timestamp_ltz")))
        .when(text.rlike(_NUMBER), counted)
    )
    if spelling.is_plain:
        return time, is_date | is_whole_day
    time = time.otherwise(read_microseconds(field, spelling.order, zone).getField("value"))
    has_clock = text.rlike(r"\d:\d\d|\d[T_]\d{3}|\d,? +(?:at )?\d{3,6}\b.*(?<!\b(?:19|2[01])\d\d)$")
    return time, F.when(text.rlike(_NUMBER), is_whole_day).otherwise(~has_clock)


def _from_number(number: Column, is_integer: bool, settings: ReadSettings) -> tuple[Column, Column]:
    time, is_day = _from_epoch(number, is_integer, settings)
    if settings.epoch_unit:
        return time, is_day
    return F.coalesce(time, _from_date(_text_as("date"), settings.time_zone)), F.col(_TEXT).isNotNull()


def _from_epoch(number: Column, is_integer: bool, settings: ReadSettings) -> tuple[Column, Column]:
    """Without a unit, the one that gives a time since 1990. No two units do."""
    unit = settings.epoch_unit
    earliest, times = _EARLIEST if unit else _RECENT, []
    for size in [_NANOSECONDS[unit]] if unit else [*_NANOSECONDS.values()][1:]:
        is_possible = number.cast("double").between(earliest * 1000 / size, _LATEST * 1000 / size)
        if size == 1:
            time = F.call_function("div", number, F.lit(1000)) if is_integer else F.floor(number / 1000)
        else:
            time = (number.cast("long") if is_integer else number) * (size // 1000)
            time = time if is_integer else F.round(time)
        times.append(F.when(is_possible, time.cast("long")))
    if unit == "d":
        return _in_zone(times[0], settings.time_zone), times[0] % DAY == 0
    return F.coalesce(*times), F.lit(False)
