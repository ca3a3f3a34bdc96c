"""Moves Arrow tables between the driver and Spark. Spark 3.5 has no public call for either direction."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
import pyspark
from pyspark.sql import DataFrame, SparkSession

from timeloom.pipeline.spark.internals import from_arrow_schema, to_arrow_schema
from timeloom.pipeline.spark.versions import release

_SERIALISED = "stream binary"
_ROWS_AT_ONCE = 10_000

Batches = Iterable[pa.RecordBatch]


def collect_batches(frame: DataFrame, kernel: Callable[[Batches], Batches]) -> list[pa.Table]:
    """What `kernel` makes of each partition. Spark sees only bytes, so it converts no rows."""

    def pack(batches: Batches) -> Iterator[pa.RecordBatch]:  # Nested, so that it is pickled by value.
        for batch in kernel(batches):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.record_batch([[sink.getvalue().to_pybytes()]], ["stream"])

    packed = frame.mapInArrow(pack, _SERIALISED)
    if release(pyspark.__version__) >= (4, 0):  # It spares pickling the bytes.
        streams = packed.toArrow()["stream"].to_pylist()
    else:
        streams = [bytes(stream) for (stream,) in packed.collect()]
    return [pa.ipc.open_stream(stream).read_all() for stream in streams]


def from_arrow(spark: SparkSession, table: pa.Table) -> DataFrame:
    """A DataFrame of `table`. A time without a zone stays so."""
    schema = from_arrow_schema(table.schema, prefer_timestamp_ntz=True)
    table, streams = table.cast(to_arrow_schema(schema)), []
    for batch in table.to_batches(_ROWS_AT_ONCE):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_batch(batch)
        streams.append((sink.getvalue().to_pybytes(),))

    def unpack(batches: Batches) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for stream in batch["stream"].to_pylist():
                yield from pa.ipc.open_stream(stream)

    return spark.createDataFrame(streams, _SERIALISED).mapInArrow(unpack, schema)
