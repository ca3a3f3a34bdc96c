"""One query over all kept rows that finds every feature, action and metric, however rare."""

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from timeloom.pipeline.errors import DataError
from timeloom.pipeline.schema import ActionKind
from timeloom.pipeline.spark.slates.dataset_columns import slate_facts
from timeloom.pipeline.spark.splitting import TRAIN
from timeloom.pipeline.spark.steps import Steps
from timeloom.pipeline.spark.working import ERRORS, FATE, SPLIT, STATE_COLUMNS, has_entries, is_kept

MOST = 100_000
"""Of features, of actions and of metrics. A dataset is dense in each."""

_WORDS = {"action": "actions", "action_features": "action features"}


@dataclass(frozen=True)
class Tally:
    """Of the values that one key has in the training part."""

    count: int
    low: float
    high: float
    mean: float
    stddev: float


Census = dict[str, dict[str, Tally]]
"""By column, then by key. The values of an id-list feature are its lengths. `facts` holds row properties."""


def action_vectors(kind: ActionKind) -> Column:
    """A row's candidates, or else its action."""
    if kind == "slate":
        return F.col("candidates")
    return F.when(has_entries("possible_actions"), F.array_compact("possible_actions")).otherwise(
        F.array("action")
    )


def take_census(steps: Steps) -> Census:
    kept = steps.frame.where(is_kept())
    in_train = F.col(SPLIT) == TRAIN
    entries = {"facts": kept.select(F.explode(_facts(steps, in_train)))}
    for name in (*STATE_COLUMNS, "metrics"):
        if name in kept.columns:
            value = (
                F.col("value")
                if name in ("state_features", "metrics")
                else F.nullif(F.array_size(_ids(name)), F.lit(0))
            )
            entries[name] = kept.select(SPLIT, F.explode(name)).select(
                "key", F.when(in_train, value).alias("value")
            )
    if steps.source.action_kind == "discrete":
        entries["action"] = _action_names(steps)
    else:
        maps = kept.select(SPLIT, F.explode(action_vectors(steps.source.action_kind)).alias("vector"))
        vectors = maps.select(SPLIT, F.explode("vector"))
        entries["action_features"] = vectors.select("key", F.when(in_train, F.col("value")).alias("value"))
    parts = [_tally(name, rows) for name, rows in entries.items()]
    census: Census = defaultdict(dict)
    for column, key, *numbers in reduce(lambda whole, part: whole.union(part), parts).collect():
        census[column][key] = Tally(*(number or 0 for number in numbers))
    for column, keys in census.items():
        if len(keys) > MOST:
            raise DataError(
                f"the table has more than {MOST:,} different {_WORDS.get(column, f'keys in {column}')}, "
                "the limit for a dataset. Log ids as an id list, and large catalogues as parametric actions."
            )
    return census


def _ids(column: str) -> Column:
    return F.map_keys("value") if "score" in column else F.col("value")


def _facts(steps: Steps, in_train: Column) -> Column:
    kind = steps.source.action_kind
    facts = slate_facts() if kind == "slate" else {}
    if kind == "discrete":
        facts["distributions"] = F.when(has_entries("action_probabilities"), 1)
        sets = ("possible_actions", "possible_next_actions")
        sizes = (
            F.when(has_entries(name), F.size(F.array_distinct(F.array_remove(F.array_compact(name), ""))))
            for name in sets
        )
        facts["allowed"] = F.least(*sizes)
    else:
        facts["vectors"] = F.when(in_train, F.size(action_vectors(kind)))
    return F.create_map(*(part for name, value in facts.items() for part in (F.lit(name), value)))


def _action_names(steps: Steps) -> DataFrame:
    reached = is_kept()
    if steps.multi_steps:  # A window may end on a day of the lookahead.
        reached |= (F.col(FATE) == "context") & (F.col(ERRORS) == "")
    lists = (F.col("possible_actions"), F.col("possible_next_actions"), F.map_keys("action_probabilities"))
    names = F.concat(F.array("action", "next_action"), *(F.coalesce(names, F.array()) for names in lists))
    rows = steps.frame.where(reached).select(F.explode(names).alias("key"), F.lit(1).alias("value"))
    return rows.where(F.col("key") != "")


def _tally(column: str, entries: DataFrame) -> DataFrame:
    value = F.col("value").cast("double")
    tallies = entries.groupBy("key").agg(
        F.count(value).alias("count"),
        F.min(value).alias("low"),
        F.max(value).alias("high"),
        F.avg(value).alias("mean"),
        F.stddev_pop(value).alias("stddev"),
    )
    numbers = ("count", "low", "high", "mean", "stddev")
    return tallies.select(F.lit(column), F.col("key").cast("string"), *numbers).limit(MOST + 1)
