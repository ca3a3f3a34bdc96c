"""The join itself. All rows of a key are sorted by time together, and each looks back along that order.

No row is ever paired with several others, so the work grows with the rows and not with their product. Every
window here runs from the start of a key, or covers one decision's outcomes: Spark passes over such a frame
once, where it would sum a sliding one anew for each row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from pyspark.sql import Column, DataFrame, Window, WindowSpec
from pyspark.sql import functions as F
from pyspark.sql.types import LongType

from timeloom.pipeline.config.join import Credit
from timeloom.pipeline.spark.expressions import any_of, holds
from timeloom.pipeline.spark.joining import columns as C

_HASH = "__key_hash"
_OWNER = {C.TIME: "__owner_time", C.TIE: "__owner_tie", C.STATUS: "__owner_status"}
"""The columns that describe the decision before a row, and later the one that an outcome goes to."""
_IS_CREDITED = "__is_credited"
_OPENS = "__opens"
"""The earliest time that a decision can have, if it is to get this outcome. For a decision, its own."""
_EXACT = "decimal(38,16)"


@dataclass(frozen=True)
class OutcomeStream:
    """The outcomes of one table that are matched on one key."""

    rows: DataFrame
    table: int
    values: list[str]
    window: int | None
    credit: Credit


@dataclass(frozen=True)
class SnapshotStream:
    rows: DataFrame
    table: int
    max_age: int | None


def sweep(
    log: DataFrame,
    key: str,
    outcomes: Sequence[OutcomeStream],
    snapshots: Sequence[SnapshotStream],
    is_main: bool,
    tasks: int,
) -> DataFrame:
    """Give the decisions of `log` their outcomes and snapshots, in one shuffle on its column `key`.

    The outcomes stay in the result as settled rows. `is_main` says that `key` is that of the settings.
    """
    sides = [stream.rows for stream in outcomes] + [stream.rows for stream in snapshots]
    rows = reduce(_stacked, sides, log.withColumnRenamed(key, C.KEY))
    # A row that can match nothing goes anywhere, lest all such rows meet in one task.
    is_idle = _is(C.SETTLED) | F.col(C.KEY).isNull()
    if isinstance(rows.schema[C.KEY].dataType, LongType) and is_main:
        rows, group = rows.withColumn(C.KEY, F.when(is_idle, _scattered()).otherwise(F.col(C.KEY))), [C.KEY]
    else:  # Spark sorts fastest by a number.
        rows = rows.withColumn(_HASH, F.when(is_idle, _scattered()).otherwise(F.xxhash64(C.KEY)))
        group = [_HASH, C.KEY]
    by_key = Window.partitionBy(*group)
    rows = _look_back(rows.repartition(tasks, *group), by_key, snapshots, is_main)
    if outcomes:
        rows = _sum_by_decision(_credit(rows, by_key, outcomes), group, outcomes)
    return rows.drop(C.KEY, _HASH, _IS_CREDITED, _OPENS, *_OWNER.values())


def _stacked(upper: DataFrame, lower: DataFrame) -> DataFrame:
    return upper.unionByName(lower, allowMissingColumns=True)


def _scattered() -> Column:
    return F.xxhash64(C.TIME, C.TIE)


def _is(kind: int) -> Column:
    return F.col(C.KIND) == kind


def _of(stream: OutcomeStream) -> Column:
    return _is(C.OUTCOME) & (F.col(C.TABLE) == stream.table)


def _before(order: WindowSpec) -> WindowSpec:
    return order.rowsBetween(Window.unboundedPreceding, -1)


def _in_time(by_key: WindowSpec) -> WindowSpec:
    return _before(by_key.orderBy(C.TIME, C.KIND, C.TIE))


def _last_decision(column: str, earlier: WindowSpec) -> Column:
    return F.last(F.when(_is(C.DECISION), F.col(column)), ignorenulls=True).over(earlier)


def _look_back(
    rows: DataFrame, by_key: WindowSpec, snapshots: Sequence[SnapshotStream], is_main: bool
) -> DataFrame:
    """Find the decision and the snapshots before each row. Settle copies of decisions, and drop snapshots."""
    earlier, time, tie = _in_time(by_key), F.col(C.TIME), F.col(C.TIE)
    names = [C.snapshot_column(stream.table) for stream in snapshots]
    rows = rows.withColumns(
        {owner: _last_decision(column, earlier) for column, owner in _OWNER.items()}
        | {name: F.last(name, ignorenulls=True).over(earlier) for name in names}
    )
    is_tied = _is(C.DECISION) & (F.col(_OWNER[C.TIME]) == time)
    is_copy = is_tied & (F.col(_OWNER[C.TIE]) == tie)
    conflicts, changed = [F.lit(False)], {}
    for stream, name in zip(snapshots, names, strict=True):
        taken, is_own = F.col(name), _is(C.SNAPSHOT) & (F.col(C.TABLE) == stream.table)
        conflicts.append(is_own & (taken[C.TIME] == time) & (taken[C.TIE] != tie))
        is_fresh = F.lit(True) if stream.max_age is None else time - taken[C.TIME] <= stream.max_age
        changed[name] = F.when(_is(C.DECISION) & is_fresh, taken["features"])
    status = F.when(_is(C.SNAPSHOT), C.CONFLICTING_SNAPSHOT)
    changed[C.STATUS] = status.when(is_copy & (F.col(C.STATUS) != C.OTHER_DAY), C.COPY).otherwise(
        F.col(C.STATUS)
    )
    changed[C.KIND] = F.when(_is(C.SNAPSHOT) | is_copy, C.SETTLED).otherwise(F.col(C.KIND))
    if is_main:
        changed[C.IS_TIED] = holds(is_tied)
    return rows.where(~_is(C.SNAPSHOT) | any_of(conflicts)).withColumns(changed)


def _credit(rows: DataFrame, by_key: WindowSpec, outcomes: Sequence[OutcomeStream]) -> DataFrame:
    """Mark the outcomes that have a decision within their window, and make that their owner."""
    delay = F.col(C.TIME) - F.col(_OWNER[C.TIME])
    in_time = (_of(each) & (delay >= 0 if each.window is None else delay <= each.window) for each in outcomes)
    rows = rows.withColumn(_IS_CREDITED, holds(any_of(in_time)))
    firsts, evens = ([each for each in outcomes if each.credit == credit] for credit in ("first", "even"))
    if firsts or evens:
        windows = (F.when(_of(each), each.window) for each in outcomes)
        rows = rows.withColumn(_OPENS, F.col(C.TIME) - F.coalesce(*windows, F.lit(0)))
    if firsts:  # Backwards in time, the first decision of a window is the last before its opening.
        later = _before(by_key.orderBy(F.desc(_OPENS), C.KIND, F.desc(C.TIE)))
        goes_first = F.col(_IS_CREDITED) & any_of(map(_of, firsts))
        rows = rows.withColumns(
            {
                owner: F.when(goes_first, _last_decision(column, later)).otherwise(F.col(owner))
                for column, owner in _OWNER.items()
            }
        )
    return _share_evenly(rows, by_key, evens) if evens else rows


def _share_evenly(rows: DataFrame, by_key: WindowSpec, outcomes: Sequence[OutcomeStream]) -> DataFrame:
    """A decision gets the shares of the windows that have opened, less those of the ones that have closed.

    The running totals are exact decimals, so their difference does not depend on where they started.
    """
    closed = _in_time(by_key)
    opened = _before(by_key.orderBy(_OPENS, F.desc(C.KIND), C.TIE))
    decisions = F.count(F.when(_is(C.DECISION), 1))
    rows = rows.withColumn("__up_to", decisions.over(closed)).withColumn("__earlier", decisions.over(opened))
    within = F.col("__up_to") - F.col("__earlier")
    names = [name for stream in outcomes for name in stream.values]
    shares = {name: F.when(F.col(_IS_CREDITED), F.col(name) / within).cast(_EXACT) for name in names}
    rows = rows.withColumns({f"{name}_share": share for name, share in shares.items()})
    for suffix, order in (("opened", opened), ("closed", closed)):
        totals = {
            name: F.coalesce(F.sum(f"{name}_share").over(order), F.lit(0).cast(_EXACT)) for name in names
        }
        rows = rows.withColumns({f"{name}_{suffix}": total for name, total in totals.items()})
    gained = {name: (F.col(f"{name}_opened") - F.col(f"{name}_closed")).cast("double") for name in names}
    rows = rows.withColumns(
        {name: F.when(_is(C.DECISION), F.coalesce(name, F.lit(0.0)) + gained[name]) for name in names}
    )
    working = (f"{name}_{suffix}" for name in names for suffix in ("share", "opened", "closed"))
    return rows.drop("__up_to", "__earlier", *working)


def _sum_by_decision(rows: DataFrame, group: list[str], outcomes: Sequence[OutcomeStream]) -> DataFrame:
    """Add each decision's outcomes to what it has, in the order of their times, and settle them."""
    is_outcome, is_credited = _is(C.OUTCOME), F.col(_IS_CREDITED)
    delay = F.when(is_outcome, F.col(C.TIME) - F.col(_OWNER[C.TIME]))
    status = F.when(is_credited, F.col(_OWNER[C.STATUS])).when(is_outcome, C.UNMATCHED)
    names = [name for stream in outcomes for name in stream.values]
    rows = rows.withColumns(
        {
            **{name: F.when(_is(C.DECISION) | is_credited, F.col(name)) for name in names},
            **{
                _OWNER[column]: F.when(is_outcome, F.col(_OWNER[column])).otherwise(F.col(column))
                for column in (C.TIME, C.TIE)
            },
            C.DELAY: F.coalesce(delay, C.DELAY) if C.DELAY in rows.columns else delay,
            C.STATUS: status.otherwise(F.col(C.STATUS)),
            C.KIND: F.when(is_outcome, C.SETTLED).otherwise(F.col(C.KIND)),
        }
    )
    together = Window.partitionBy(*group, _OWNER[C.TIME], _OWNER[C.TIE]).orderBy(C.KIND, C.TIME, C.TIE)
    whole = together.rowsBetween(Window.unboundedPreceding, Window.unboundedFollowing)
    return rows.withColumns({name: F.sum(name).over(whole) for name in names})
