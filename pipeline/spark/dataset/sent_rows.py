"""The checked rows in the form that crosses from Spark to Python fastest."""

from dataclasses import replace
from statistics import mode

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from timeloom.pipeline.config.etl import PrepareSettings
from timeloom.pipeline.spark.columns import DAY, EPISODE, KEYS, ORDER, SPLIT, THINNED, UNIT, UNMET
from timeloom.pipeline.spark.dataset.split import split_by_hash
from timeloom.pipeline.spark.episodes import filters
from timeloom.pipeline.spark.episodes.conform import columns_of
from timeloom.pipeline.spark.expressions import constants, named
from timeloom.pipeline.spark.internals import to_arrow_schema
from timeloom.pipeline.spark.kernels.chunks import Chunker
from timeloom.pipeline.spark.kernels.states import PACKED
from timeloom.pipeline.spark.steps import CheckedRows

_ROWS_FOR_KEYS = 20
_FILLED_IN = ("reward", "action_probability", "terminal")
"""Columns that may have values although the table lacks them."""


def sent_rows(
    checked: CheckedRows, settings: PrepareSettings, usual_ids: list[int]
) -> tuple[DataFrame, Chunker]:
    """The columns that hold anything, and the `Chunker` that restores the others."""
    given = checked.source.frame.columns
    rows = checked.frame.withColumns(_placement(settings))
    fixed = {column.name: column.type for column in columns_of(checked.source)}
    types = {field.name: fixed.get(field.name, field.type) for field in to_arrow_schema(rows.schema)}
    needless = {
        DAY: "ds" not in given,
        UNIT: settings.split_by == "mdp_id" and "split_unit" not in given,
        UNMET: not settings.row_checks,
    }
    absent = set(fixed) - {*given, *_FILLED_IN} | {name for name in needless if needless[name]}
    sent = {name: named(name) for name in types if name not in absent}
    packed = pa.struct({"values": pa.list_(pa.float64()), "map": fixed["state_features"]})
    sent |= {name: _packed(F.col(name), usual_ids) for name in PACKED if name in sent}
    chunker = Chunker(
        pa.schema(types | dict.fromkeys(PACKED, packed)),
        list(sent),
        replace(checked.rules, of_episode=(UNIT, SPLIT)),
        usual_ids,
    )
    # Spark 3.5 cannot pass Python a column with a dot in its name.
    return rows.select(*(value.alias(f"column_{at}") for at, value in enumerate(sent.values()))), chunker


def _placement(settings: PrepareSettings) -> dict[str, Column]:
    """Where each row goes, and whether it is sampled. It depends on the row and the seed alone."""
    for_updates = {EPISODE: F.hash("mdp_id"), THINNED: F.lit(False)} if settings.has_dates else {}
    return for_updates | {
        SPLIT: F.when(F.isnotnull(UNIT), split_by_hash(settings)),
        ORDER: F.xxhash64(F.lit("shuffle"), F.lit(settings.seed), *KEYS),
        DAY: F.expr("try_cast(ds AS date)"),
    }


def usual_keys(checked: CheckedRows) -> list[int]:
    """The most common keys among the first states."""
    rows = checked.source.frame
    if "ds" in rows.columns:
        rows = rows.where(filters.within(checked.settings.days()))
    keys = rows.select(F.map_keys("state_features")).take(_ROWS_FOR_KEYS)
    return list(mode([tuple(row[0] or ()) for row in keys] or [()]))


def _packed(state: Column, usual_ids: list[int]) -> Column:
    """A state in the form of `kernels.states`."""
    is_usual = F.map_keys(state) == constants(usual_ids).cast("array<bigint>") if usual_ids else F.lit(False)
    values, others = F.map_values(state).alias("values"), state.alias("map")
    no_values, no_map = F.lit(None).cast("array<double>"), F.lit(None).cast("map<bigint,double>")
    return F.when(is_usual, F.struct(values, no_map.alias("map"))).when(
        state.isNotNull(), F.struct(no_values.alias("values"), others)
    )
