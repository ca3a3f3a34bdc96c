"""Independent jobs, a Spark task each."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.sql import SparkSession

from timeloom.pipeline.errors import DataError, TimeloomError, UsageError
from timeloom.pipeline.spark.session import spark_session

_ERRORS = {kind.exit_status: kind for kind in (TimeloomError, UsageError, DataError)}
_RESULT = pa.schema({"text": pa.string(), "status": pa.int32()})


def run_on_spark(
    jobs: Sequence[Callable[[], str]],
    master: str | None,
    conf: Mapping[str, object],
    session: SparkSession | None,
) -> list[str]:
    """Each job's result. A job's `TimeloomError` is raised here, as it is, and Spark does not retry it."""
    packed = pa.table({"job": pa.array([cloudpickle.dumps(job) for job in jobs], pa.binary())})
    with spark_session(master, conf, brief=True, session=session) as spark:
        spread = spark.createDataFrame(packed).coalesce(1).repartition(len(jobs))  # Round robin: one each.
        rows = spread.mapInArrow(_run, "text string, status int").collect()
    for row in rows:
        if row.status:
            raise _ERRORS.get(row.status, TimeloomError)(row.text)
    return [row.text for row in rows]


def _run(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for job in batch["job"].to_pylist():
            try:
                result = {"text": cloudpickle.loads(job)(), "status": 0}
            except TimeloomError as error:
                result = {"text": str(error), "status": error.exit_status}
            yield pa.RecordBatch.from_pylist([result], _RESULT)
