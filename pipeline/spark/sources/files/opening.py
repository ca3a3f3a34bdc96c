"""Opens a path, a catalog table or a DataFrame as a `RawTable`."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from urllib.parse import unquote

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from timeloom.pipeline.config.join import ReadSettings
from timeloom.pipeline.config.source import SourceSettings
from timeloom.pipeline.errors import DataError, UsageError, listing
from timeloom.pipeline.formats.schema import TimelineManifest
from timeloom.pipeline.redaction import redact_url
from timeloom.pipeline.spark.session.errors import summarize
from timeloom.pipeline.spark.session.session import runs_here
from timeloom.pipeline.spark.sources.files.catalog import is_table, open_catalog_table
from timeloom.pipeline.spark.sources.files.copies import LocalCopies
from timeloom.pipeline.spark.sources.files.encodings import require_decodable
from timeloom.pipeline.spark.sources.files.hadoop_paths import read_by_spark
from timeloom.pipeline.spark.sources.files.listing import (
    FORMATS,
    PUBLISHED_NAME,
    DataFile,
    choose_format,
    list_files,
    manifest_beside,
)
from timeloom.pipeline.spark.sources.files.manifests import carried_manifest, merge_manifests
from timeloom.pipeline.spark.sources.files.raw_table import Dates, RawTable
from timeloom.pipeline.spark.sources.files.scans import literal_url, skipping_notes
from timeloom.pipeline.spark.sources.files.text_formats import read_csv, read_json
from timeloom.pipeline.spark.sources.files.typed_formats import read_typed
from timeloom.pipeline.storage.lake_tables import LakeTableError
from timeloom.pipeline.storage.location import Location, PathLike, is_url
from timeloom.pipeline.text_files.content import encoding_in

_NO_CONNECTOR = re.compile("DATA_SOURCE_NOT_FOUND|Failed to find data source")
_Stored = SourceSettings | ReadSettings
"""Settings that have a table's `format` and `options`."""


def open_table(
    spark: SparkSession,
    source: PathLike | DataFrame,
    settings: _Stored,
    expected: Collection[str],
    dates: Dates,
) -> RawTable:
    """Open `source`. `expected` has likely column names, by which the header of a CSV file is found."""
    if isinstance(source, DataFrame):
        return RawTable(source, "the DataFrame", manifest=_manifest_of(source), notes=skipping_notes(spark))
    if is_table(source):
        return open_catalog_table(spark, os.fspath(source), settings.options)
    try:
        try:
            table = _open_path(spark, os.fspath(source), settings, expected, dates)
        except LakeTableError as refusal:
            table = _through_connector(spark, os.fspath(source), settings, refusal)
        table.frame.schema  # noqa: B018  # Spark Connect looks at nothing until it is asked.
    except (PySparkException, Py4JError) as error:
        place, said = redact_url(os.fspath(source)), summarize(error)
        if _NO_CONNECTOR.search(said):
            raise UsageError(f"Spark lacks the format of {place}: {said}") from None
        if "PATH_NOT_FOUND" in said:
            raise UsageError(f"there is no table at {place}: Spark does not find the path") from None
        if re.search("CANNOT_MERGE|PARQUET_TYPE|UNABLE_TO_INFER_SCHEMA|COLUMN_ALREADY_EXISTS", said):
            raise DataError(
                f"the files of {place} do not make one table that Spark can read: {said}"
            ) from None
        raise
    return table


def _manifest_of(frame: DataFrame) -> TimelineManifest | None:
    """The names behind a timeline's ids and codes: from `build_timeline`, or from its files' folders."""
    if (carried := carried_manifest(frame)) or "time_since_first" not in frame.columns:
        return carried
    files = {url.rpartition("/")[0]: unquote(url) for url in frame.inputFiles() if PUBLISHED_NAME.search(url)}
    places = (_reachable(frame.sparkSession, url, None) for _, url in sorted(files.items()))
    manifests = [manifest for place in places if place and (manifest := manifest_beside(place))]
    return merge_manifests(manifests, "the DataFrame") if manifests else None


def _open_path(
    spark: SparkSession, url: str, settings: _Stored, expected: Collection[str], dates: Dates
) -> RawTable:
    wanted = FORMATS.get(f".{settings.format.lower()}", settings.format) if settings.format else None
    place = _reachable(spark, url, wanted)
    if place is None:
        suffixes = re.findall(r"\.\w+", url.rpartition("/")[2].lower())
        format = wanted or next((FORMATS[suffix] for suffix in suffixes if suffix in FORMATS), "parquet")
        return RawTable(read_by_spark(spark, url, format, settings.options), redact_url(url))
    if wanted and wanted not in FORMATS.values():
        return RawTable(read_by_spark(spark, literal_url(place), wanted, settings.options), str(place))
    found = list_files(place, dates)
    format, chosen = choose_format(found.files, wanted, settings.options)
    files = _readable_by_spark(spark, chosen)
    if format == "csv":
        table = read_csv(spark, files, settings.options, str(place), expected)
    elif format == "json":
        table = read_json(spark, files, settings.options, str(place))
    else:
        if format == "xml":
            require_decodable(spark, files, encoding_in(settings.options))
        table = RawTable(
            read_typed(spark, files, format, settings.options), str(place), manifest=found.manifest
        )
        table = replace(table, manifest=table.manifest or carried_manifest(table.frame))
        _refuse_unpublished(table, chosen, place)
    others = sorted({str(file.location) for file in found.files} - {str(file.location) for file in chosen})
    notes = [f"files that are not {format} are left out: {listing(others, 3)}"] if others else []
    return replace(table, notes=(*table.notes, *notes), last_day=found.last_day)


def _reachable(spark: SparkSession, url: str, wanted: str | None) -> Location | None:
    """The URL as a `Location`. None if only Spark can reach it: HDFS, a database, a Connect server's disk."""
    if not is_url(url):
        place = Location.of(url)
        may_be_elsewhere = not runs_here(spark) or (wanted and wanted not in FORMATS.values())
        return None if may_be_elsewhere and not place.exists() else place
    try:
        return Location.of(url)
    except (UsageError, OSError):
        return None


def _through_connector(spark: SparkSession, url: str, settings: _Stored, refusal: LakeTableError) -> RawTable:
    """Read a whole lake table with Spark's connector for its format, or say which JAR is missing."""
    if not refusal.is_root or settings.format:
        raise refusal
    place, format = _reachable(spark, url, None), refusal.format.lower()
    try:
        frame = read_by_spark(spark, literal_url(place) if place else url, format, settings.options)
        frame.schema  # noqa: B018  # Spark Connect looks at nothing until it is asked.
    except (PySparkException, Py4JError) as error:
        if not _NO_CONNECTOR.search(summarize(error)):
            raise
        advice = f'Or add the JAR of the "{format}" connector to Spark, with --conf.'
        raise UsageError(f"{refusal} {advice}") from None
    return RawTable(frame, redact_url(url))


def _readable_by_spark(spark: SparkSession, files: list[DataFile]) -> list[DataFile]:
    """The files, with local copies of those that Hadoop would skip or has no connector for."""
    copies, first = LocalCopies(spark), files[0].location
    if not first.is_local and runs_here(spark) and not _has_connector(spark, first):
        return [copies.as_it_is(file, "lies in a store that Spark has no connector for") for file in files]
    odd = re.compile(r"/([_.][^/]*|[^/]*:[^/]*)$")
    why = "has a name that starts with _ or a dot, or holds a colon"
    return [copies.as_it_is(file, why) if odd.search(file.location.path) else file for file in files]


def _has_connector(spark: SparkSession, file: Location) -> bool:
    if file.url.startswith(("http", "ftp")):  # Hadoop knows these, but cannot list or seek in them.
        return False
    try:
        return bool(spark.read.format("binaryFile").load(literal_url(file)).columns)
    except (PySparkException, Py4JError):
        return False


def _refuse_unpublished(table: RawTable, files: list[DataFile], place: Location) -> None:
    """Refuse a timeline folder without its manifest: it may be incomplete, and its ids have no names."""
    paths = [file.location.path for file in files]
    is_ours = "time_since_first" in table.frame.columns and all(map(PUBLISHED_NAME.search, paths))
    if is_ours and not table.manifest and paths[0].startswith(f"{place.path}/"):
        raise DataError(
            f"{place} is not a finished Timeloom timeline: it has no {TimelineManifest.file_name}"
        )
