"""The working columns of a join, and the codes in them. Times are microseconds since 1970."""

TIME = "__time"
IS_DAY = "__is_day"
"""Whether the row's time was only a date."""
DS = "__ds"
"""With a date range: the row's `ds` as days since 1970, if it has one."""
KEY = "__key"
"""What the rows are being matched on."""
TIE = "__tie"
"""A hash of the row, which orders those of one key and time whatever the order of the input."""
ROW = "__row"
"""A decision's own columns, as a struct."""
TABLE = "__table"
"""The position of an outcome's or a snapshot's table among those of its kind."""
DELAY = "__delay"
"""How long after its decision an outcome came. For one that has none, after the key's latest decision."""
IS_TIED = "__is_tied"
"""Whether the decision has the key and time of a different one."""
IS_OWN = "__is_own"
"""Whether an outcome is of the run's days. If it reaches no decision, only that run counts it."""

KIND = "__kind"
SNAPSHOT, DECISION, OUTCOME, SETTLED = range(4)
"""The kinds of row, in their order at one time. A settled row is kept only to be counted."""

STATUS = "__status"
WRITTEN, IMMATURE, OTHER_DAY, COPY = range(4)
"""What becomes of a decision. An outcome that is credited has the status of its decision."""
UNMATCHED, IGNORED, OUTCOME_COPY, CONFLICTING_OUTCOME, CONFLICTING_SNAPSHOT = range(4, 9)
"""The other statuses of outcomes, and the only one for which a snapshot is counted."""


def value_column(table: int, position: int) -> str:
    """Holds an outcome's value, and a decision's sum of those that it has been credited with."""
    return f"__value_{table}_{position}"


def snapshot_column(table: int) -> str:
    """Holds a snapshot as one struct, so that a null in it is never filled from an older one."""
    return f"__snapshot_{table}"
