"""Data: the schema, collection, replay buffers, Spark stages, feature statistics and the dataset format."""

from timeloom.pipeline.errors import DataError, TimeloomError, UsageError

__all__ = ["DataError", "TimeloomError", "UsageError"]
