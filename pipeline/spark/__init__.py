"""Spark stages. The only part of Timeloom that imports pyspark."""

from typing import TYPE_CHECKING

from timeloom.pipeline.exports import lazy_exports

if TYPE_CHECKING:
    from timeloom.pipeline.spark.session import spark_session
    from timeloom.pipeline.spark.stages import prepare, timeline, validate
    from timeloom.pipeline.spark.tables import bad_rows, build_timeline, to_spark

__all__ = ["bad_rows", "build_timeline", "prepare", "spark_session", "timeline", "to_spark", "validate"]
__getattr__ = lazy_exports(
    __name__,
    {
        "bad_rows": "tables",
        "build_timeline": "tables",
        "prepare": "stages",
        "spark_session": "session",
        "timeline": "stages",
        "to_spark": "tables",
        "validate": "stages",
    },
)
