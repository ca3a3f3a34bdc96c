"""Spark stages. The only part of Timeloom that imports pyspark."""

from timeloom.pipeline.exports import lazy_exports

_MODULES = {
    "validate": "stages",
    "timeline": "stages",
    "prepare": "stages",
    "build_timeline": "tables",
    "bad_rows": "tables",
    "to_spark": "tables",
    "BadRowsError": "audit",
    "spark_session": "session",
}

__all__ = list(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
