"""Which optional columns the rows of slates have. Training uses those that every row has."""

from collections.abc import Mapping
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from timeloom.pipeline.schema import SLATE_COLUMNS

OPTIONAL = tuple(column.name for column in SLATE_COLUMNS if column.in_log == "optional")


def count_present(kept: DataFrame) -> dict[str, int]:
    """How many rows have each optional column."""
    return kept.agg(*(F.count(name).alias(name) for name in OPTIONAL)).collect()[0].asDict()


def effect(name: str, counts: Mapping[str, int], rows: int) -> str:
    """What follows from some of the `rows` lacking that column."""
    if name == "candidate_values":
        return "each of their candidates has the value 1"
    if name == "clicks" and counts["position_rewards"] == rows:
        return "their position_rewards stand in"
    return "the column is not used"


def first_without(kept: DataFrame, name: str, most: int) -> list[dict[str, Any]]:
    keys = ("mdp_id", "sequence_number")
    rows = kept.where(F.col(name).isNull()).select(*keys, F.lit("").alias("detail"))
    return [row.asDict() for row in rows.orderBy(*keys).take(most)]
