"""The result of a join: what became of every decision and outcome, counted while the log is written."""

from collections.abc import Hashable
from functools import cached_property
from itertools import pairwise
from typing import Any

from pyspark.sql import Column, DataFrame, Observation
from pyspark.sql import functions as F

from timeloom.pipeline.config.durations import iso, spelled
from timeloom.pipeline.errors import TimeloomError
from timeloom.pipeline.spark.expressions import any_of
from timeloom.pipeline.spark.joining import columns as C
from timeloom.pipeline.spark.joining.plan import Plan

_DELAYS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1, 1.5, 2, 4)
"""The upper ends of the bins of delays, in windows."""
_DELAYS_WITHOUT_WINDOW = tuple(minutes * 60_000_000 for minutes in (1, 10, 60, 360, 1440, 4320, 10080, 43200))


class Accounts:
    """Counts the rows of `observed` during the first action on it, so that nothing is computed twice."""

    def __init__(self, plan: Plan, swept: DataFrame) -> None:
        self._plan, self._observation = plan, Observation()
        measures = _decision_measures(plan, C.IS_TIED in swept.columns)
        for number in range(len(plan.outcomes)):
            measures |= _outcome_measures(plan, number)
        self._keys = list(measures)
        named = (measure.alias(f"count_{at}") for at, measure in enumerate(measures.values()))
        self.observed = swept.observe(self._observation, *named)

    @cached_property
    def _counts(self) -> dict[Hashable, int]:
        found = self._observation.get
        return {key: found[f"count_{at}"] for at, key in enumerate(self._keys)}

    def written_rows(self) -> int:
        return self._counts["rows"]

    def result(self) -> dict[str, Any]:
        """All but `problems`, `notes` and `quarantine`."""
        plan, counts, audit = self._plan, self._counts, self._plan.decisions.audit
        arrived = counts["rows"] + counts["immature_rows"] + counts["duplicate_rows"] + audit.bad_rows
        if arrived != audit.rows:
            raise TimeloomError(
                f"the audit counted {audit.rows:,} decisions, and the join {arrived:,}. The input must not "
                "change meanwhile, and a DataFrame must give the same rows each time."
            )
        outcomes = [self._outcomes(number) for number in range(len(plan.outcomes))]
        return {
            "rows": counts["rows"],
            "immature_rows": counts["immature_rows"],
            "unmatched_outcomes": sum(table["unmatched"] for table in outcomes),
            "rows_without_snapshot": counts["rows_without_snapshot"],
            "decisions": audit.rows,
            "duplicate_rows": counts["duplicate_rows"],
            "quarantined_rows": audit.bad_rows,
            "tied_rows": counts["tied_rows"],
            "outcomes": outcomes,
            "snapshots": [self._snapshots(number) for number in range(len(plan.snapshots))],
        }

    def _outcomes(self, number: int) -> dict[str, Any]:
        table, until = self._plan.outcomes[number], self._plan.until[number]
        fates = ("credited", "immature", "unmatched", "duplicate", "ignored")
        counts = {fate: self._counts[number, fate] for fate in fates} | {"quarantined": table.audit.bad_rows}
        ends = _delay_ends(self._plan, number)
        so_far = [self._counts[number, "delay", end] for end in ends]
        window = table.columns.window
        return {
            "name": table.table.name,
            "columns": list(table.columns.values),
            "window": table.columns.settings.window,
            "until": None if until is None else iso(until),
            "rows": sum(counts.values()),
            **counts,
            "conflicting": self._counts[number, "conflicting"],
            "delays": [
                {
                    "up_to": None if end is None else spelled(end),
                    "outcomes": count - fewer,
                    "in_window": window is None or (end is not None and end <= window),
                }
                for end, (fewer, count) in zip(ends, pairwise([0, *so_far]), strict=True)
            ],
        }

    def _snapshots(self, number: int) -> dict[str, Any]:
        table = self._plan.snapshots[number]
        return {
            "name": table.table.name,
            "columns": list(table.columns.features),
            "rows_without_snapshot": self._counts[number, "without_snapshot"],
            "conflicting": self._counts[number, "conflicting_snapshots"],
            "quarantined": table.audit.bad_rows,
        }


def _decision_measures(plan: Plan, has_ties: bool) -> dict[Hashable, Column]:
    is_decision, status = F.col(C.KIND) == C.DECISION, F.col(C.STATUS)
    is_written = is_decision & (status == C.WRITTEN)
    lacks = [F.col(C.snapshot_column(number)).isNull() for number in range(len(plan.snapshots))]
    conditions: dict[Hashable, Column] = {
        "rows": is_written,
        "immature_rows": is_decision & (status == C.IMMATURE),
        "duplicate_rows": status == C.COPY,
        "tied_rows": is_written & (F.col(C.IS_TIED) if has_ties else F.lit(False)),
        "rows_without_snapshot": is_written & any_of([F.lit(False), *lacks]),
    }
    for number, lacks_it in enumerate(lacks):
        conditions[number, "without_snapshot"] = is_written & lacks_it
        conditions[number, "conflicting_snapshots"] = (status == C.CONFLICTING_SNAPSHOT) & _is_of(number)
    return {key: F.count_if(condition) for key, condition in conditions.items()}


def _outcome_measures(plan: Plan, number: int) -> dict[Hashable, Column]:
    """An outcome counts in its decision's run, or else in that of its own day, so daily counts add up."""
    status, is_own = F.when(_is_of(number), F.col(C.STATUS)), F.col(C.IS_OWN)
    is_credited, is_unmatched = status == C.WRITTEN, is_own & (status == C.UNMATCHED)
    conditions: dict[Hashable, Column] = {
        (number, "credited"): is_credited,
        (number, "immature"): status == C.IMMATURE,
        (number, "unmatched"): is_unmatched,
        (number, "duplicate"): is_own & status.isin(C.OUTCOME_COPY, C.CONFLICTING_OUTCOME),
        (number, "conflicting"): is_own & (status == C.CONFLICTING_OUTCOME),
        (number, "ignored"): is_own & (status == C.IGNORED),
    }
    delay = F.when(is_credited | is_unmatched, F.col(C.DELAY))
    for end in _delay_ends(plan, number):
        conditions[number, "delay", end] = delay.isNotNull() if end is None else delay <= end
    return {key: F.count_if(condition) for key, condition in conditions.items()}


def _is_of(table: int) -> Column:
    return F.col(C.TABLE) == table


def _delay_ends(plan: Plan, number: int) -> list[int | None]:
    table = plan.outcomes[number]
    if not table.table.time:
        return []
    if (window := table.columns.window) is None:
        return [*_DELAYS_WITHOUT_WINDOW, None]
    return [*dict.fromkeys(window * round(share * 16) // 16 for share in _DELAYS), None]
