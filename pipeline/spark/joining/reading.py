"""Reads and audits a table for the times that a run needs, however late its rows reach their partitions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from timeloom.pipeline.spark.joining.audit import TableAudit, audit_table
from timeloom.pipeline.spark.joining.columns import TIME
from timeloom.pipeline.spark.joining.days import Lateness, Span
from timeloom.pipeline.spark.joining.tables import Table
from timeloom.pipeline.spark.sources.files.raw_table import Dates

ColumnsT = TypeVar("ColumnsT")


@dataclass(frozen=True)
class Audited(Generic[ColumnsT]):
    """A table that has been audited, with the columns that the join takes from it."""

    table: Table
    columns: ColumnsT
    audit: TableAudit
    needed: Span
    days: Dates
    """The partitions that were read."""
    lateness: Lateness

    def good_rows(self) -> DataFrame:
        rows = self.table.rows if self.audit.is_flawless else self.table.rows.where(~self.table.is_bad())
        return rows if self.needed.is_everything else rows.where(self.needed.contains(F.col(TIME)))


def read_needed(
    read: Callable[[Dates], tuple[Table, ColumnsT]],
    needed: Callable[[Lateness], Span],
    assumed: Lateness,
    zone: str,
    counted: Callable[[Table], Column] | None = None,
) -> Audited[ColumnsT]:
    """Read the partitions that hold the `needed` times. Where rows lie outside their own day, read more.

    `counted` says which rows the run answers for. By default, those that are needed or have no time.
    """
    lateness = assumed
    while True:
        span = needed(lateness)
        days = span.partitions(lateness, zone)
        table, columns = read(days)
        found = audit_table(table, counted(table) if counted else _may_be_in(span))
        if lateness.including(found.lateness) == lateness:
            break
        lateness = lateness.including(found.lateness)
    if lateness != assumed:
        table.notes.append(
            f"the ds of the {table.name} is from {lateness.least} to {lateness.most} days after the day of "
            "their time, so more days were read. If rows can come later than that, set late_days"
        )
    return Audited(table, columns, found, span, days, lateness)


def _may_be_in(span: Span) -> Column:
    return F.coalesce(span.contains(F.col(TIME)), F.lit(True))
