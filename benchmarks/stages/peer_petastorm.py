"""Petastorm's own reader, worker and `DataLoader`. Only what pyarrow has removed is filled in."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq

from stages.measuring import Seconds

importlib.import_module("timeloom.rl.loading.bridge")  # Petastorm does not import without it.
_reader, _worker, _metadata, _pytorch = (
    importlib.import_module(f"petastorm.{name}")
    for name in ("reader", "arrow_reader_worker", "etl.dataset_metadata", "pytorch")
)

_SHUFFLED_BATCHES = 10


@dataclass(frozen=True)
class _Piece:
    path: str
    open_file_func: Any = None
    row_group: int | None = None
    partition_keys: None = None

    def get_metadata(self) -> pq.FileMetaData:
        return pq.read_metadata(self.path)

    def read(self, columns: Iterable[str], partitions: None) -> pa.Table:
        return pq.ParquetFile(self.path).read_row_group(self.row_group, list(columns))


class _Dataset:
    metadata = common_metadata = partitions = None
    fs = SimpleNamespace(open=pa.OSFile)

    def __init__(self, paths: list[str], **_: Any) -> None:
        self.paths, self.pieces = paths, [_Piece(path) for path in paths]


class _TimedReader(_reader.Reader):
    """Before a `DataLoader` begins to read, it spends a second on an empty list. That is left out."""

    def __iter__(self) -> Iterator[Any]:
        self.began = Seconds.now()
        return super().__iter__()


def seconds_a_row(file: str, columns: list[str], size: int, threads: int) -> Seconds:
    """Over one shuffled epoch, through the `Reader` that `make_batch_reader` builds."""
    with ExitStack() as stack:
        stand_ins = SimpleNamespace(ParquetDataset=_Dataset, ParquetDatasetPiece=_Piece)
        for module in (_reader, _worker, _metadata):
            stack.enter_context(patch.object(module, "pq", stand_ins))
        reader = _TimedReader(
            _Dataset.fs,
            [file],
            schema_fields=[f"{column}$" for column in columns],
            reader_pool=_reader.ThreadPool(threads),
            worker_class=_worker.ArrowReaderWorker,
            is_batched_reader=True,
        )
        with _pytorch.DataLoader(reader, size, shuffling_queue_capacity=_SHUFFLED_BATCHES * size) as loader:
            rows = 0
            for batch in loader:
                rows, ended = rows + len(batch["state"]), Seconds.now()
    assert rows == pq.read_metadata(file).num_rows
    return ended.since(reader.began).each(rows)
