"""A table of outcomes: the columns that it adds, its duplicates, and how far it is complete."""

from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from timeloom.pipeline.config.durations import DAY, instant, microseconds
from timeloom.pipeline.config.join import JoinSettings, OutcomeTable
from timeloom.pipeline.errors import DataError
from timeloom.pipeline.spark.columns import HUGE
from timeloom.pipeline.spark.expressions import holds
from timeloom.pipeline.spark.joining import columns as C
from timeloom.pipeline.spark.joining.days import Lateness, Span
from timeloom.pipeline.spark.joining.keys import is_absent
from timeloom.pipeline.spark.joining.reading import Audited, read_needed
from timeloom.pipeline.spark.joining.tables import Fault, Table
from timeloom.pipeline.spark.joining.times import end_of_day
from timeloom.pipeline.spark.sources.files.raw_table import Dates, RawColumn
from timeloom.pipeline.spark.sources.schema.mapping import find_column
from timeloom.pipeline.spark.sources.schema.scalars import as_text, fault_message, read_number

_AFTER_ALL = 2**62
"""The time of an outcome that has none, and names its decision."""
_ID, _EVENT = "__id", "__event"


@dataclass(frozen=True)
class OutcomeColumns:
    settings: OutcomeTable
    values: dict[str, Column]
    """What one outcome adds to each of the log's new columns."""
    key: list[RawColumn]
    """Empty if no outcome goes by key."""
    decision_id: RawColumn | None
    id: RawColumn | None
    event: Column
    is_taken: Column

    @property
    def window(self) -> int | None:
        return microseconds(self.settings.window) if self.settings.window else None


Outcomes = Audited[OutcomeColumns]


def read_outcomes(spark: SparkSession, name: str, settings: OutcomeTable, decided: Span) -> Outcomes:
    """The outcomes that decisions of these times may get, and the earlier ones that they may be copies of."""
    window = microseconds(settings.window or "0s")
    needed = decided.widened(window if settings.id else 0, window)

    def read(days: Dates) -> tuple[Table, OutcomeColumns]:
        expected = [settings.time, settings.decision_id, settings.id, *settings.key, *settings.value]
        table = Table.open(spark, name, settings.input, settings, expected, days)
        _read_time(table, settings)
        return table, _columns(table, settings)

    return read_needed(read, lambda _: needed, Lateness(0, settings.late_days), settings.time_zone)


def complete_until(outcomes: Outcomes) -> int | None:
    """`until`, or else the latest outcome less `late_days`. A later partition shows that all is there."""
    settings, latest = outcomes.columns.settings, outcomes.audit.latest_credible
    if settings.until:
        return instant(settings.until, settings.time_zone)
    if not settings.window:
        return None
    latest = None if latest is None else latest - settings.late_days * DAY
    last, last_day = outcomes.needed.last, outcomes.days[1]
    if last is not None and last_day and (latest is None or latest < last):
        latest = last if outcomes.table.has_rows_after(last_day) else latest
    if latest is None and outcomes.needed.first is None:
        raise DataError(
            f"{outcomes.table.raw.place} has no outcomes, so it does not show up to when it is complete. "
            "Say that with --until."
        )
    return outcomes.needed.first if latest is None else latest


def outcome_rows(outcomes: Outcomes, number: int, config: JoinSettings, keys: dict[str, Column]) -> DataFrame:
    """The outcomes in working columns, and with these `keys`. Those that cannot count are settled."""
    own = outcomes.columns
    values = {C.value_column(number, at): value for at, value in enumerate(own.values.values())}
    days = Span.of_days((config.from_ds, config.to_ds), config.time_zone)
    identity = {_ID: F.when(~is_absent(own.id), as_text(own.id)), _EVENT: own.event} if own.id else {}
    rows = outcomes.good_rows().select(
        *(value.alias(name) for name, value in (keys | values | identity).items()),
        C.TIME,
        F.xxhash64(*(F.coalesce(value, F.lit(0.0)) for value in values.values())).alias(C.TIE),
        F.lit(number).alias(C.TABLE),
        days.contains(F.col(C.TIME)).alias(C.IS_OWN),
        F.when(~own.is_taken, C.IGNORED).alias(C.STATUS),
    )
    if own.id:
        rows = _with_copies_marked(rows, list(keys))
    return rows.withColumn(C.KIND, F.when(F.col(C.STATUS).isNull(), C.OUTCOME).otherwise(C.SETTLED))


def _with_copies_marked(rows: DataFrame, keys: list[str]) -> DataFrame:
    """Of the rows with one id, key and event type, the earliest counts."""
    apart = F.when(F.col(_ID).isNull(), F.col(C.TIME))  # Or a key's rows without an id would be one group.
    copies = Window.partitionBy(_ID, _EVENT, *keys, apart).orderBy(C.TIME, C.TIE)
    before = F.lag(C.TIE).over(copies)
    copy = F.when(before == F.col(C.TIE), C.OUTCOME_COPY).when(before.isNotNull(), C.CONFLICTING_OUTCOME)
    status = F.coalesce(C.STATUS, F.when(F.col(_ID).isNotNull(), copy))
    return rows.withColumn(C.STATUS, status).drop(_ID, _EVENT)


def _read_time(table: Table, settings: OutcomeTable) -> None:
    if not settings.time:
        table.rows = table.rows.withColumns({C.TIME: F.lit(_AFTER_ALL), C.IS_DAY: F.lit(False)})
        return
    table.read_time(table.column(settings.time, "--outcome-time"))
    if settings.day == "end":
        time = F.col(C.TIME)
        last_moment = end_of_day(time, settings.time_zone) - 1
        table.rows = table.rows.withColumn(C.TIME, F.when(table.is_dated(True), last_moment).otherwise(time))


def _columns(table: Table, settings: OutcomeTable) -> OutcomeColumns:
    event, is_taken = F.lit(""), F.lit(True)
    if settings.event_column:
        event = as_text(table.column(settings.event_column, "--event-column"))
        is_taken = holds(event.isin(*settings.event))
    key, decision_id = _keys(table, settings, is_taken)
    numbers = _numbers(table, settings, is_taken)
    columns = [*numbers.items()]
    for name in dict.fromkeys(settings.event):
        table.watched[name] = event == name
        columns.append((name, F.when(event == name, 1.0)))
        columns += [(f"{name}_{value}", F.when(event == name, number)) for value, number in numbers.items()]
    if settings.count or not columns:
        columns.append((settings.count or "outcomes", F.lit(1.0)))
    table.added = [settings.prefix + name for name, _ in columns]
    values = {settings.prefix + name: value for name, value in columns}
    identifier = table.column(settings.id, "--outcome-id") if settings.id else None
    return OutcomeColumns(settings, values, key, decision_id, identifier, event, is_taken)


def _keys(table: Table, settings: OutcomeTable, is_taken: Column) -> tuple[list[RawColumn], RawColumn | None]:
    if not settings.decision_id:
        table.key = [table.column(name, "the key, which --outcome-key names") for name in settings.key]
        table.require_key(table.key, is_taken)
        return table.key, None
    decision_id = table.column(settings.decision_id, "--decision-id")
    found = [find_column(table.raw, table.raw.fields(), name) for name in settings.key]
    by_key = all(found) and settings.window and settings.without_id == "key"
    key = [part for part in found if part and by_key]
    table.key = [decision_id, *key]
    table.require_key(key, is_taken & is_absent(decision_id))
    must_name_one = not key and settings.without_id == "key"
    advice = "; if such outcomes belong to no decision, set without_id=unmatched"
    table.require_key(
        [decision_id], is_taken if must_name_one else is_taken & ~is_absent(decision_id), advice
    )
    return key, decision_id


def _numbers(table: Table, settings: OutcomeTable, is_taken: Column) -> dict[str, Column]:
    fields = {field.name: field for field in (table.column(name, "--value") for name in settings.value)}
    mark, numbers = table.read_texts([*fields.values()], []), {}
    for name, field in fields.items():
        parsed = read_number(field, mark)
        numbers[name], fault = parsed.getField("value"), parsed.getField("fault")
        if field.is_text:
            table.faults.append(Fault("unparsable", is_taken & fault.isNotNull(), fault))
        detail = fault_message(name, numbers[name].cast("string"), "a finite number up to 1e20")
        table.faults.append(Fault("non_finite", is_taken & (F.abs(numbers[name]) > HUGE), detail))
    return numbers
