"""Warnings and notes of a join: the signs that it ran, and yet is not what the user meant."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

from pyspark.sql import functions as F

from timeloom.pipeline.config.durations import DAY, SECOND, iso
from timeloom.pipeline.errors import did_you_mean, listing
from timeloom.pipeline.spark.audit.audit import Problem, problem
from timeloom.pipeline.spark.joining.columns import TIME
from timeloom.pipeline.spark.joining.days import as_day
from timeloom.pipeline.spark.joining.outcomes import Outcomes
from timeloom.pipeline.spark.joining.plan import Plan
from timeloom.pipeline.spark.joining.times import day_of

_BIASING_SHARE = {"decisions": 0.1, "outcomes": 0.01, "snapshots": 0.1}
_BIASING_ROWS = 5
_MOST_TYPES = 1000
_DAILY_OUTCOMES = 20
_CHECK_BOTH = "Check that the keys are spelled alike in both tables, and that their times have the right zone"


def warnings_of_tables(plan: Plan) -> Iterator[Problem]:
    """What the audit alone shows."""
    for each in plan.tables():
        name, audit = each.table.name, each.audit
        if audit.latest is not None and audit.latest > time.time() * SECOND + 2 * DAY:
            message = f"the {name} go on until {iso(audit.latest)}, which is in the future"
            yield _warning("future_times", name, 0, f"{message}. Check how their times are written")
        if audit.bad_rows >= max(_BIASING_ROWS, _BIASING_SHARE[name.partition("_")[0]] * audit.rows):
            message = f"{audit.bad_rows:,} of {audit.rows:,} {name} are set aside, which may bias the log"
            yield _warning("biased_quarantine", name, audit.bad_rows, message)
    yield from _gaps(plan)
    yield from _absent_events(plan)
    for snapshots in plan.snapshots:
        table, audit = snapshots.table, snapshots.audit
        is_daily = audit.has_only_days or table.is_timed_by_ds
        if audit.has_only_midnights and not (is_daily or snapshots.columns.settings.day):
            message = (
                f"every time of the {table.name} is a midnight, and is taken as such. If a row describes "
                "the day that begins then, its features leak: give --set snapshot_day=end, or else start"
            )
            yield _warning("midnight_snapshots", table.name, audit.rows, message)


def _absent_events(plan: Plan) -> Iterator[Problem]:
    for outcomes in plan.outcomes:
        name, counts = outcomes.table.name, outcomes.audit.watched
        if outcomes.audit.rows and (absent := [event for event, count in counts.items() if not count]):
            types = outcomes.table.rows.select(outcomes.columns.event.alias("type")).dropna().distinct()
            known = [row.type for row in types.orderBy("type").take(_MOST_TYPES)]
            for event in absent:
                message = f'none of the {name} has the type "{event}". {did_you_mean(event, known)}'
                yield _warning("absent_event", name, 0, message)


def _gaps(plan: Plan) -> Iterator[Problem]:
    """Outcomes that cover less time than the decisions, whose rewards would be 0 for that reason alone."""
    first, last = plan.decisions.audit.earliest or 0, plan.decisions.audit.latest or 0
    for outcomes, until in zip(plan.outcomes, plan.until, strict=True):
        name, audit, window = outcomes.table.name, outcomes.audit, outcomes.columns.window
        if window is None or until is None:
            continue
        if audit.earliest is None or audit.latest is None:
            yield _warning(
                "missing_outcomes", name, 0, f"there are no {name} at the times of these decisions"
            )
            continue
        reach = max(window, DAY)
        if outcomes.needed.first is None and audit.earliest > first + reach:
            message = f"the decisions start at {iso(first)}, and the {name} only at {iso(audit.earliest)}"
            yield _warning(
                "missing_outcomes", name, 0, f"{message}. If earlier ones are lost, give --from-ds"
            )
        elif days := _days_without(plan, outcomes, until):
            message = f"there are decisions and no {name} on {listing(days)}, so their rewards are too low"
            yield _warning("missing_outcomes", name, 0, f"{message}. Restore those days, or leave them out")
        if outcomes.columns.settings.until and audit.latest + reach < min(until, last):
            message = f"the {name} stop at {iso(audit.latest)}, well before --until"
            yield _warning("missing_outcomes", name, 0, f"{message}, so all later decisions get 0")


def _days_without(plan: Plan, outcomes: Outcomes, until: int) -> list[str]:
    """The days with decisions and no outcome, if the other days have too many for that to be chance."""
    time, zone = F.col(TIME), outcomes.table.settings.time_zone
    day, needed = day_of(time, zone).alias("day"), outcomes.needed.contains(time)
    counts = {each.day: each["count"] for each in outcomes.good_rows().groupBy(day).count().collect()}
    if not counts or statistics.median(counts.values()) < _DAILY_OUTCOMES:
        return []
    # A day may have no outcome after the very first decision, or before `until`.
    is_whole = time.between((plan.decisions.audit.earliest or 0) + DAY, until - DAY)
    days = plan.decisions.good_rows().where(needed & is_whole).select(day).distinct().collect()
    return sorted(as_day(each.day) for each in days if each.day not in counts)


def warnings_of_result(plan: Plan, result: dict[str, Any]) -> Iterator[Problem]:
    rows = result["rows"]
    if not rows:
        message = f"every decision is immature: the last mature time is {iso(plan.mature_until() or 0)}"
        yield _warning("all_immature", "decisions", result["immature_rows"], f"{message}. The log is empty")
    if copies := result["duplicate_rows"]:
        message = f"{copies:,} decisions equal another in every column, and are kept once"
        yield _warning("duplicate", "decisions", copies, message)
    if tied := result["tied_rows"]:
        message = (
            f"{tied:,} decisions have the key and time of a different one; a hash of the rows orders them"
        )
        yield _warning("tied_decisions", "decisions", tied, message)
    for table in result["outcomes"]:
        name, unmatched = table["name"], table["unmatched"]
        if conflicting := table["conflicting"]:
            message = (
                f"{conflicting:,} {name} have the id of an earlier one and another value, and do not count"
            )
            yield _warning("conflicting_outcomes", name, conflicting, message)
        if unmatched > 9 * (table["credited"] + table["immature"]):
            message = f"{unmatched:,} of {table['rows']:,} {name} reach no decision. {_CHECK_BOTH}"
            yield _warning("few_matches", name, unmatched, message)
    for table in result["snapshots"]:
        name, without = table["name"], table["rows_without_snapshot"]
        if conflicting := table["conflicting"]:
            message = (
                f"{conflicting:,} {name} have the key and time of a different one; a hash chooses which holds"
            )
            yield _warning("conflicting_snapshots", name, conflicting, message)
        if without > rows / 2:
            message = f"{without:,} of {rows:,} rows get none of the {name}. {_CHECK_BOTH}"
            yield _warning("few_matches", name, without, message)


def notes(plan: Plan) -> Iterator[str]:
    """What was assumed."""
    for each in plan.tables():
        yield from each.table.notes
    if plan.decisions.audit.has_only_days and not all(each.audit.has_only_days for each in plan.outcomes):
        yield "the decisions have only dates, so each counts as made at the start of its day"
    for outcomes in plan.outcomes:
        own, name = outcomes.columns, outcomes.table.name
        if own.window is None:
            yield f"the {name} have no window, so even the latest decisions count as mature"
        if own.decision_id and own.key:
            yield f"any {name} without a {own.decision_id.name} go by key and window"
    for snapshots in plan.snapshots:
        settings, name = snapshots.columns.settings, snapshots.table.name
        if snapshots.audit.has_only_days and not settings.day:
            yield f"the {name} of a day hold from the end of that day"
        if plan.config.from_ds and not settings.max_age:
            yield f"without --max-age, every earlier day of the {name} is read"


def _warning(check: str, table: str, rows: int, message: str) -> Problem:
    return problem(check, rows, message) | {"table": table}
