"""Which times a run needs of a table, and in which `ds` partitions those lie."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

from pyspark.sql import Column
from pyspark.sql import functions as F

from timeloom.pipeline.config.durations import DAY, as_datetime, instant, time_zone
from timeloom.pipeline.spark.sources.files.raw_table import Dates

_FIRST_DAY = date(1970, 1, 1)
_EARLIEST, _LATEST = instant("1000-01-01", "UTC"), instant("9000-01-01", "UTC")


@dataclass(frozen=True)
class Lateness:
    """The fewest and the most days by which a row's `ds` follows the day of its time."""

    least: int = 0
    most: int = 0

    def including(self, other: "Lateness | None") -> "Lateness":
        return Lateness(min(self.least, other.least), max(self.most, other.most)) if other else self


@dataclass(frozen=True)
class Span:
    """The times from `first` to `last`, both included. None is an open end."""

    first: int | None = None
    last: int | None = None

    @classmethod
    def of_days(cls, days: Dates, zone: str) -> "Span":
        first, last = days
        return cls(
            instant(first, zone) if first else None,
            instant(f"{last}T23:59:59.999999", zone) if last else None,
        )

    @property
    def is_everything(self) -> bool:
        return self.first is None and self.last is None

    def widened(self, before: int | None, after: int) -> "Span":
        """`before` is None for all earlier times."""
        first = None if self.first is None or before is None else self.first - before
        return Span(first, None if self.last is None else self.last + after)

    def before_arrival(self, lateness: Lateness, zone: str) -> "Span":
        """The times of the rows that lie in the partitions of these days."""
        return Span.of_days(self.partitions(Lateness(-lateness.most, -lateness.least), zone), zone)

    def partitions(self, lateness: Lateness, zone: str) -> Dates:
        """The first and the last `ds` that may hold a row of these times."""
        return _day(self.first, lateness.least, zone), _day(self.last, lateness.most, zone)

    def contains(self, time: Column) -> Column:
        after = F.lit(True) if self.first is None else time >= self.first
        return after if self.last is None else after & (time <= self.last)


def credible_until() -> int:
    """A year from now. A later time or partition is a mistake, and does not show that a table is complete."""
    return instant(datetime.now(UTC).date().isoformat(), "UTC") + 366 * DAY


def as_day(number: int) -> str:
    """From days since 1970."""
    return (_FIRST_DAY + timedelta(number)).isoformat()


def among(days: Dates, day: Column) -> Column:
    """Whether a number of days since 1970 is in this range."""
    first, last = ((date.fromisoformat(each) - _FIRST_DAY).days if each else None for each in days)
    return Span(first, last).contains(day)


def _day(time: int | None, later: int, zone: str) -> str | None:
    if time is None or not (_EARLIEST < time < _LATEST and _EARLIEST < time + later * DAY < _LATEST):
        return None
    return (as_datetime(time).astimezone(time_zone(zone)).date() + timedelta(later)).isoformat()
