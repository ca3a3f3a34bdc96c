"""The audit of one table of a join: one pass that counts its faults, and finds the range of its times."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from timeloom.pipeline.config.durations import DAY
from timeloom.pipeline.errors import DataError
from timeloom.pipeline.formats.joined import example_line
from timeloom.pipeline.spark.audit.audit import Problem, problem
from timeloom.pipeline.spark.columns import EXAMPLES
from timeloom.pipeline.spark.expressions import any_of, holds
from timeloom.pipeline.spark.joining.columns import DS, IS_DAY, TIME
from timeloom.pipeline.spark.joining.days import Lateness, credible_until
from timeloom.pipeline.spark.joining.tables import Table
from timeloom.pipeline.spark.joining.times import clock_of, day_of
from timeloom.pipeline.spark.sources.files.raw_table import LINE

CHECKS = {
    "unparsable": "a line or a value that cannot be read",
    "missing_key": "no key",
    "missing_time": "no time",
    "non_finite": "a value that is NaN, infinite or beyond 1e20",
}
"""Each error, and the words that follow "3 of 100 rows have"."""


@dataclass(frozen=True)
class TableAudit:
    """`rows`, `bad_rows` and `errors` are of the rows that the run answers for; the rest, of all it read."""

    rows: int
    bad_rows: int
    errors: dict[str, int]
    is_flawless: bool
    earliest: int | None
    latest: int | None
    latest_credible: int | None
    """Of the good rows that lie under a year ahead."""
    has_only_days: bool
    has_only_midnights: bool
    lateness: Lateness | None
    watched: dict[str, int]
    counted: Column
    """The condition of being among `rows`."""


def audit_table(table: Table, counted: Column) -> TableAudit:
    time, zone, is_bad = F.col(TIME), table.settings.time_zone, table.is_bad()
    has_time = time.isNotNull() if table.time else F.lit(False)
    lateness = F.col(DS) - day_of(time, zone) if DS in table.rows.columns else F.lit(None).cast("long")
    failures = {
        check: any_of(holds(fault.fails) for fault in table.faults if fault.check == check)
        for check in CHECKS
        if any(fault.check == check for fault in table.faults)
    }
    measures = {
        "rows": F.count_if(counted),
        "bad_rows": F.count_if(counted & is_bad),
        "flaws": F.count_if(is_bad),
        "earliest": F.min(F.when(has_time, time)),
        "latest": F.max(F.when(has_time, time)),
        "credible": F.max(F.when(has_time & ~is_bad & (time <= credible_until()), time)),
        "days": F.bool_and(F.when(has_time, F.col(IS_DAY))),
        "midnights": F.bool_and(F.when(has_time, clock_of(time, zone) % DAY == 0)),
        "least": F.min(lateness),
        "most": F.max(lateness),
        **{check: F.count_if(counted & fails) for check, fails in failures.items()},
        **{f"watched_{at}": F.count_if(each) for at, each in enumerate(table.watched.values())},
    }
    (found,) = table.rows.agg(*(measure.alias(name) for name, measure in measures.items())).collect()
    return TableAudit(
        found["rows"],
        found["bad_rows"],
        {check: found[check] for check in failures if found[check]},
        not found["flaws"],
        found["earliest"],
        found["latest"],
        found["credible"],
        bool(found["days"]),
        bool(found["midnights"]),
        None if found["least"] is None else Lateness(found["least"], found["most"]),
        {name: found[f"watched_{at}"] for at, name in enumerate(table.watched)},
        counted,
    )


def errors_of(table: Table, found: TableAudit) -> Iterator[Problem]:
    """The table's entries of the result's `problems`."""
    key = F.concat_ws(", ", *(part.column.cast("string") for part in table.key))
    time = table.time.column.cast("string") if table.time else F.lit(None).cast("string")
    for check, count in found.errors.items():
        detail = F.coalesce(
            *(F.when(each.fails, each.detail) for each in table.faults if each.check == check)
        )
        shown = {"key": key, "time": time, "detail": detail}
        rows = table.rows.where(found.counted).select(*(x.substr(1, 300).alias(n) for n, x in shown.items()))
        first = rows.where(F.col("detail").isNotNull()).orderBy(*shown).take(EXAMPLES)
        message = f"{count:,} of {found.rows:,} rows of the {table.name} have {CHECKS[check]}"
        yield problem(check, count, message, [row.asDict() for row in first], "error") | {"table": table.name}


def refuse_errors(errors: Sequence[Problem], can_quarantine: bool) -> None:
    lines = []
    for error in errors:
        lines.append(error["message"])
        lines += [f"  {example_line(example)}" for example in error["examples"]]
    advice = "Fix the tables, or set the rows aside with --on-bad-rows quarantine."
    advice = (
        advice if can_quarantine else "That is every row: check the names of the columns, and their values."
    )
    raise DataError("\n".join([*lines, advice]), {"problems": list(errors)})


def quarantined(table: Table, found: TableAudit) -> DataFrame:
    """The rows that have errors, with the checks that each failed."""
    checks = F.array(*(F.when(fault.fails, fault.check) for fault in table.faults))
    added = {
        "reason": F.array_join(F.array_distinct(checks), ","),
        "detail": F.concat_ws("; ", *(F.when(fault.fails, fault.detail) for fault in table.faults)),
        **({"original": F.col(LINE)} if table.raw.from_text else {}),
    }
    fields = table.raw.fields()
    taken = {field.name.lower() for field in fields}
    return table.rows.where(found.counted & table.is_bad()).select(
        *(field.column for field in fields),
        *(value.alias(f"audit_{name}" if name in taken else name) for name, value in added.items()),
    )
