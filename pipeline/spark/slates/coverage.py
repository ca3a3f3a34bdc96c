"""What shows only in all rows of slates together: the optional columns, and where positions start."""

from collections.abc import Mapping
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from timeloom.pipeline.schema import SLATE_COLUMNS

OPTIONAL = tuple(column.name for column in SLATE_COLUMNS if column.in_log == "optional")

_TOO_MANY_TO_MISS = 10


def count_present(kept: DataFrame) -> dict[str, int]:
    """How many rows have each optional column."""
    return kept.agg(*(F.count(name).alias(name) for name in OPTIONAL)).collect()[0].asDict()


def effect(name: str, counts: Mapping[str, int], rows: int) -> str:
    """What follows from some of the `rows` lacking that column."""
    if name == "candidate_values":
        return "slateq learns without a model of the user's choice"
    if name == "clicks" and counts["position_rewards"] == rows:
        return "their position_rewards stand in"
    return "the column is not used"


def skips_first_candidate(kept: DataFrame) -> bool:
    """No slate shows position 0, although a random logger would have shown it many times."""
    by_chance = F.sum(F.try_divide(F.size("slate"), F.size("candidates")))
    lowest, expected = kept.agg(F.min(F.array_min("slate")), by_chance).collect()[0]
    return bool(lowest == 1 and expected >= _TOO_MANY_TO_MISS)


def first_without(kept: DataFrame, name: str, most: int) -> list[dict[str, Any]]:
    keys = ("mdp_id", "sequence_number")
    rows = kept.where(F.col(name).isNull()).select(*keys, F.lit("").alias("detail"))
    return [row.asDict() for row in rows.orderBy(*keys).take(most)]
