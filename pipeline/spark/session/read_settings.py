"""The settings of a Spark session that would change what is read from files, and the values that they need.

Timeloom's own expressions mean the same under any time zone and timestamp type, so those are not here.
Nor is a setting that a reader's option can override.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pyspark.sql import DataFrame, SparkSession

STANDARD = {
    "spark.sql.ansi.enabled": "true",
    "spark.sql.caseSensitive": "false",
    "spark.sql.files.ignoreCorruptFiles": "false",  # A view's reader takes no options.
    "spark.sql.files.ignoreMissingFiles": "false",
    "spark.sql.json.enableExactStringParsing": "true",
    "spark.sql.json.enablePartialResults": "true",
    "spark.sql.legacy.parquet.nanosAsLong": "false",
    "spark.sql.parquet.binaryAsString": "false",
    "spark.sql.parquet.fieldId.read.enabled": "false",
    "spark.sql.parquet.inferTimestampNTZ.enabled": "true",
    "spark.sql.parquet.int96AsTimestamp": "true",
    "spark.sql.parquet.int96TimestampConversion": "false",
    "spark.sql.parquet.respectSummaryFiles": "false",
    "spark.sql.retainGroupColumns": "true",
}
"""The values that reading needs. They are Spark's defaults, so most sessions are not touched."""

_ALL_ENCODINGS = {"spark.sql.legacy.javaCharsets": "true"}

_lock = threading.Lock()
_users = Counter[SparkSession]()
_replaced: dict[SparkSession, dict[str, str]] = {}


@contextmanager
def standard_settings(
    spark: SparkSession, source: object, options: Mapping[str, str], also: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Set `STANDARD` and `also` for the block. The caller's values return when the last such block ends.

    A DataFrame is left to the settings under which the caller built it, since they are part of its meaning.
    """
    wanted = ({} if isinstance(source, DataFrame) else STANDARD) | dict(also or {})
    if {"encoding", "charset"} & {key.lower() for key in options}:
        wanted = wanted | _ALL_ENCODINGS
    try:
        with _lock:
            _users[spark] += 1
            for key, value in wanted.items():
                if (before := spark.conf.get(key)) and before.lower() != value.lower():
                    _replaced.setdefault(spark, {})[key] = before
                    spark.conf.set(key, value)
        yield
    finally:
        with _lock:
            _users[spark] -= 1
            if not _users[spark]:
                del _users[spark]
                for key, value in _replaced.pop(spark, {}).items():
                    spark.conf.unset(key)  # So that a key that was never set is not set now.
                    if spark.conf.get(key) != value:
                        spark.conf.set(key, value)
