import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from timeloom.pipeline.spark import join


@pytest.fixture
def stored(tmp_path):
    """Writes columns or a pandas DataFrame as Parquet. A `partition` column gives its folders."""

    def write(name, table, partition=None):
        table = (
            pa.Table.from_pandas(table, preserve_index=False) if hasattr(table, "iloc") else pa.table(table)
        )
        pq.write_to_dataset(table, tmp_path / name, partition and [partition], coerce_timestamps="us")
        return tmp_path / name

    return write


@pytest.fixture
def joined(spark, tmp_path):
    """Runs `join`, by default on the columns `user` and `at`. Gives its result, and the log sorted by `n`."""

    def run(decisions, output="log", **settings):
        result = join(decisions, tmp_path / output, spark=spark, **{"key": "user", "time": "at"} | settings)
        log = pq.read_table(tmp_path / output, partitioning=None).to_pandas()
        return result, log.sort_values("n", key=pd.to_numeric, ignore_index=True)

    return run
