"""Which files a dataset gets, and which of an earlier dataset's it keeps."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from timeloom.pipeline.formats.dataset import SPLITS, Dataset, Layout, dataset_schema
from timeloom.pipeline.spark.audit.counts import DayCounts
from timeloom.pipeline.spark.columns import FILE
from timeloom.pipeline.spark.dataset.densify import files_needed
from timeloom.pipeline.spark.kernels.densifier import Densifier
from timeloom.pipeline.spark.kernels.filing import Filing
from timeloom.pipeline.spark.preparing.ledger import Ledger, StaleError
from timeloom.pipeline.spark.sources.files.listing import DataFile
from timeloom.pipeline.spark.sources.files.reachable import readable_by_spark
from timeloom.pipeline.spark.sources.files.scans import WHOLE_FILES, literal_url

_NUMBER = r"part-(-?\d+)-[0-9a-f]{8}\.parquet$"
_PERIODS_PER_FILE = 16
"""A period's files hold at least this share of a full one."""
_SLACK = 4
"""Files may grow or shrink so many times before the rows are filed anew."""


@dataclass(frozen=True)
class FilePlan:
    filing: Filing
    written: list[int]
    """The numbers of the files to write."""
    counts: list[int]
    """Their rows in each split."""
    kept: dict[str, int] = field(default_factory=dict)
    """The earlier files that stay, with their sizes."""
    states: DataFrame | None = None
    """The earlier files that have states of the rows to write, as `PARCELS`."""


def one_period(counts: list[int], row_bytes: int) -> FilePlan:
    files = files_needed(sum(counts), row_bytes)
    return FilePlan(Filing(files), list(range(files)), counts)


def by_period(
    spark: SparkSession,
    days: Mapping[str, DayCounts],
    layout: Layout,
    row_bytes: int,
    ledger: Ledger,
    earlier: Dataset | None,
) -> FilePlan:
    """Files for periods of days. Only those in which some row differs from the `earlier` one are written."""
    filing = _filing(days, row_bytes, layout, ledger.filing)
    before, now = (
        Densifier.of(each, dataset_schema(each)) for each in (earlier.manifest if earlier else layout, layout)
    )
    if ledger.has_thinned and filing != ledger.filing:
        raise StaleError("its days have changed too much in size")
    if ledger.has_thinned and (before.state_ids, before.state_offsets) != (now.state_ids, now.state_offsets):
        raise StaleError("the features have changed")
    is_alike = before == now and filing == ledger.filing and filing.days is not None
    same = {day for day, counts in days.items() if is_alike and ledger.digests.get(day) == counts.digest}
    changed = filing.files_for({*days, *ledger.digests} - same)
    written = [day for day in days if filing.files_for([day]) <= changed]
    counts = sum((days[day] for day in written), DayCounts()).rows
    numbers = sorted(filing.files_for(written))
    if not earlier:
        return FilePlan(filing, numbers, list(counts))
    kept = _numbered(earlier, filing.files_for(same) - changed)
    # A row's next state is in its own file, whichever day the next row is of.
    needed = _numbered(earlier, numbers) if ledger.has_thinned else {}
    return FilePlan(
        filing, numbers, list(counts), kept, _as_parcels(spark, earlier, needed) if needed else None
    )


def spark_urls(spark: SparkSession, dataset: Dataset, sizes: Mapping[str, int]) -> list[str]:
    files = [DataFile(dataset.folder / name, size) for name, size in sizes.items()]
    return [literal_url(file.location) for file in readable_by_spark(spark, files)]


def _filing(days: Mapping[str, DayCounts], row_bytes: int, layout: Layout, earlier: Filing | None) -> Filing:
    sizes = [sum(counts.rows) for counts in days.values()]
    files = files_needed(sum(sizes), row_bytes)
    if files == 1 or layout.multi_steps:  # A day's digest does not cover its windows.
        return Filing(files)
    length = math.ceil(len(days) / (files * _PERIODS_PER_FILE))
    filing = Filing(files_needed(max(sizes) * length, row_bytes), length)
    if earlier and earlier.days:
        fits = files_needed(max(sizes) * earlier.days, row_bytes) <= _SLACK * earlier.files
        if fits and earlier.files <= _SLACK * filing.files and length <= _SLACK * earlier.days:
            return earlier
    return filing


def _numbered(dataset: Dataset, numbers: Collection[int]) -> dict[str, int]:
    """The sizes of the files that have these numbers, in all splits."""
    files, wanted = dataset.manifest.files, set(numbers)
    found = {name: re.search(_NUMBER, name) for name in files if name.partition("/")[0] in SPLITS}
    return {name: files[name] for name, number in found.items() if number and int(number[1]) in wanted}


def _as_parcels(spark: SparkSession, dataset: Dataset, sizes: Mapping[str, int]) -> DataFrame:
    files = spark.read.format("binaryFile").options(**WHOLE_FILES).load(spark_urls(spark, dataset, sizes))
    number = F.regexp_extract("path", _NUMBER, 1).cast("int").alias(FILE)
    return files.select(number, F.lit(None).cast("long"), F.lit(0), "content")
