"""ReAgent's way from a log to a training table, written afresh: a window job, statistics, then row UDFs.

Where there is a choice, it takes the cheaper way: no audit, no metrics or action masks, which the
benchmark's log lacks, and one pass of the UDFs for both splits.
"""

import json
import math
from pathlib import Path

import numpy as np
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F
from scipy import stats

SAMPLE = 100_000
"""Values of each feature, as in ReAgent."""
_MOST_CODES = 10
_EVAL_PERCENT = 10


def prepare_as_reagent(spark: SparkSession, log: Path, output: Path, actions: list[str]) -> None:
    _timeline(spark.read.parquet(str(log))).write.parquet(str(output / "timeline"))
    timeline = spark.read.parquet(str(output / "timeline"))
    features = {key: _describe(np.array(values)) for key, values in _samples(timeline)}
    (output / "features.json").write_text(json.dumps(features))
    _dense(timeline, sorted(features), actions).write.partitionBy("is_eval").parquet(str(output / "dataset"))


def _timeline(log: DataFrame) -> DataFrame:
    """Each row with its successor, shuffled by a hash of its key."""
    episode = Window.partitionBy("mdp_id").orderBy("sequence_number")
    step, place = F.col("sequence_number"), F.hash("mdp_id", "sequence_number")
    linked = log.select(
        "*",
        F.lead("state_features").over(episode).alias("next_state_features"),
        F.lead("action").over(episode).alias("next_action"),
        (F.lead(step).over(episode) - step).alias("time_diff"),
        (step - F.first(step).over(episode)).alias("time_since_first"),
        F.row_number().over(episode).alias("sequence_number_ordinal"),
    )
    return linked.repartition(place).sortWithinPartitions(place)


def _samples(timeline: DataFrame) -> list[tuple[int, list[float]]]:
    """About `SAMPLE` values of each feature, however rare: one pass counts, and a second draws."""
    values = timeline.select(F.explode("state_features"))
    shares = {key: min(1.0, SAMPLE / count) for key, count in values.groupBy("key").count().collect()}
    return values.sampleBy("key", shares, seed=0).groupBy("key").agg(F.collect_list("value")).collect()


def _describe(values: np.ndarray) -> dict[str, object]:
    """A feature's type and statistics. Every continuous one is tried under Box-Cox."""
    if (values % 1 == 0).all() and len(codes := np.unique(values)) <= _MOST_CODES:
        return {"type": "enum", "codes": codes.tolist()}
    bent, power = stats.boxcox(np.maximum(values - values.min(), 1e-4))
    if is_bent := stats.normaltest(bent).statistic * 10 < stats.normaltest(values).statistic:
        values = bent
    kind = {"type": "boxcox", "lambda": power} if is_bent else {"type": "continuous"}
    return kind | {"mean": values.mean(), "stddev": values.std()}


def _dense(timeline: DataFrame, ids: list[int], actions: list[str]) -> DataFrame:
    # These are closures, so that they travel to the Python workers without this module.
    # Without Arrow, as in ReAgent: with it, these UDFs take longer.
    @F.udf("struct<present: array<boolean>, values: array<float>>", useArrow=False)
    def densify(features: dict[int, float] | None) -> tuple[list[bool], list[float]]:
        found = [(features or {}).get(key) for key in ids]
        present = [value is not None and not math.isnan(value) for value in found]
        return present, [value if is_there else 0.0 for value, is_there in zip(found, present, strict=True)]

    @F.udf("long", useArrow=False)
    def position(action: str | None) -> int:
        return actions.index(action) if action in actions else len(actions)

    def flattened(name: str) -> list[Column]:
        return [F.col(name)["values"].alias(name), F.col(name)["present"].alias(f"{name}_presence")]

    states = ("state_features", "next_state_features")
    return timeline.withColumns({name: densify(name) for name in states}).select(
        F.crc32("mdp_id").alias("mdp_id"),
        (F.crc32("mdp_id") % 100 < _EVAL_PERCENT).alias("is_eval"),
        *(column for name in states for column in flattened(name)),
        *(position(name).alias(name) for name in ("action", "next_action")),
        *(F.col(name).cast("float") for name in ("reward", "action_probability")),
        F.col("next_action").isNotNull().alias("not_terminal"),
        "sequence_number",
        "time_diff",
    )
