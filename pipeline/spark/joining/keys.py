"""Keys, which two tables may store in different types."""

from collections.abc import Sequence

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from timeloom.pipeline.spark.sources.files.raw_table import RawColumn
from timeloom.pipeline.spark.sources.schema.scalars import as_text, refuse

Key = Sequence[RawColumn]
"""The columns of one table's key."""

_EXACT: dict[T.DataType, float] = {T.FloatType(): 2.0**24, T.DoubleType(): 2.0**53}


def is_absent(field: RawColumn) -> Column:
    if field.is_nested:
        refuse(field, "keys")
    if field.is_text:
        return field.column.isNull() | (F.trim(field.column) == "")
    return field.column.isNull() | (F.isnan(field.column) if field.type in _EXACT else F.lit(False))


def is_rounded(field: RawColumn) -> Column | None:
    """Whether a floating-point key is so large that several ids share it. None for any other type."""
    return (F.abs(field.column) > _EXACT[field.type]) & ~is_absent(field) if field.type in _EXACT else None


def matching_keys(keys: Sequence[Key], from_text: bool) -> list[Column]:
    """For each table's key, one column that is equal where they mean the same. It is null if a part is."""
    parts = [_matching(fields, from_text) for fields in zip(*keys, strict=True)]
    if len(parts) == 1:
        return parts[0]
    texts = [[part.cast("string") for part in key] for key in zip(*parts, strict=True)]
    return [F.concat(*(F.concat(F.length(x).cast("string"), F.lit(":"), x) for x in key)) for key in texts]


def _matching(fields: Sequence[RawColumn], from_text: bool) -> list[Column]:
    if all(isinstance(field.type, T.IntegralType) for field in fields):
        return [field.column.cast("long") for field in fields]
    has_numbers = any(isinstance(field.type, T.NumericType) for field in fields)
    return [_as_key(field, has_numbers, from_text) for field in fields]


def _as_key(field: RawColumn, has_numbers: bool, from_text: bool) -> Column:
    """A number has lost its leading zeros, and pandas writes 7 as 7.0 in a column that has a null."""
    value = field.column
    if field.type in _EXACT:
        is_whole = (F.abs(value) <= _EXACT[field.type]) & (value == F.rint(value))
        return F.when(is_whole, value.cast("long").cast("string")).otherwise(value.cast("string"))
    if field.is_text and (has_numbers or from_text):
        whole = r"^ *(-?)0*(\d+)(?:\.0+)? *$" if has_numbers else r"^(-?)(\d+)\.0+$"
        return F.regexp_replace(value, whole, "$1$2")
    return as_text(field)
