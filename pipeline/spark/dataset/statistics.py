"""One pass over all kept rows that finds every feature, action and metric, however rare."""

from collections import defaultdict
from dataclasses import dataclass

from pyspark.sql import Window
from pyspark.sql import functions as F

from timeloom.pipeline.errors import DataError
from timeloom.pipeline.spark.dataset.chunked_steps import ChunkedSteps

MOST = 100_000
"""The most features, actions or metrics that a dataset may have, since it is dense in each.

A state may have more features, if they are sparse. Only the commonest, and one more, are then summarised.
"""

_WORDS = {"action": "actions", "action_features": "action features"}


@dataclass(frozen=True)
class Summary:
    """Summary statistics of one feature, action or metric in the training split."""

    count: int
    low: float
    high: float
    mean: float
    stddev: float


Statistics = dict[str, dict[str, Summary]]
"""Summaries by column, then by key. An id list's are of its lengths. "rows" holds those of whole rows."""


def collect_statistics(steps: ChunkedSteps, lowest_reward: float) -> Statistics:
    is_reward = (F.col("column") == "rows") & (F.col("key") == "reward") & (F.col("count") > 0)
    shift = F.when(is_reward, F.col("low") - lowest_reward).otherwise(0.0)
    shifted = F.col("total") + shift * F.col("count")
    from_lowest = {"total": shifted, "squares": F.col("squares") + shift * (F.col("total") + shifted)}
    by_key = steps.moments().withColumns(from_lowest).groupBy("column", "key")
    count = F.sum("count").alias("count")
    sums = by_key.agg(count, F.min("low"), F.max("high"), F.sum("total"), F.sum("squares"))
    place = F.row_number().over(Window.partitionBy("column").orderBy(F.desc("count"), "key"))
    commonest = sums.withColumn("place", place).where(F.col("place") <= MOST + 1).drop("place")
    statistics: Statistics = defaultdict(dict)
    for column, key, rows, low, high, total, squares in commonest.collect():
        summary = Summary(0, 0, 0, 0, 0)
        if rows:
            origin, mean = lowest_reward * ((column, key) == ("rows", "reward")), total / rows
            variance = min(max(0, squares / rows - mean**2), (high - low) ** 2 / 4)
            summary = Summary(int(rows), low, high, origin + mean, variance**0.5)
        statistics[column][key] = summary
    for column, keys in statistics.items():
        if len(keys) > MOST and column != "state_features":
            raise DataError(
                f"the table has more than {MOST:,} different {_WORDS.get(column, f'keys in {column}')}, "
                "the limit for a dataset. Log ids as an id list, and large catalogues as parametric actions."
            )
    return statistics
