"""Which files make up a table, and what their folders say about them."""

import glob
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from timeloom.pipeline.artifacts import read_manifest
from timeloom.pipeline.errors import DataError, UsageError, listing
from timeloom.pipeline.schema import TimelineManifest
from timeloom.pipeline.spark.sources.manifests import merge_manifests
from timeloom.pipeline.spark.sources.table import Dates
from timeloom.pipeline.storage import Location
from timeloom.pipeline.text_files.content import open_bytes, read_head

FORMATS = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "csv"),
    **{f".{name}": name for name in ("orc", "avro", "xml")},
}
_COMPRESSED = re.compile(r"\.(gz|bz2|zst|zstd|xz|zip|deflate|snappy|lz4)$")
_MAGIC = {b"PAR1": "parquet", b"ORC": "orc", b"Obj\x01": "avro"}
# These folders also hold files that are no longer, or not yet, part of the table.
_LOGS = {"_delta_log": "delta", ".hoodie": "hudi", "_spark_metadata": "parquet"}
_ICEBERG = re.compile(r"metadata/.*\.metadata\.json")


@dataclass(frozen=True)
class DataFile:
    location: Location
    size: int
    folders: tuple[str, ...] = ()
    """The folders that hold it, from the first that is named like `key=value`."""

    @property
    def partitions(self) -> dict[str, str]:
        return dict(folder.split("=", 1) for folder in self.folders if "=" in folder)

    @property
    def base(self) -> str:
        """The path of the folder above its partitions."""
        return self.location.path.rsplit("/", len(self.folders) + 1)[0]

    @property
    def suffix(self) -> str:
        return PurePosixPath(_COMPRESSED.sub("", self.location.path.lower())).suffix


@dataclass(frozen=True)
class Listing:
    files: list[DataFile]
    manifest: TimelineManifest | None = None
    managed_as: str | None = None
    """The format, if a log in the folder decides which files count. Only Spark can read that."""


def list_files(place: Location, dates: Dates) -> Listing:
    """The data files at `place`, less those in `ds=` folders outside `dates`."""
    if not place.exists():
        return Listing(_within(_matches(place), dates))
    with place.reporting("read"):
        about = place.fs.info(place.path)
    if about["type"] != "directory":
        return Listing([_data_file(place, about["size"], _partition_depth(place.path.rpartition("/")[0]))])
    sizes = place.files()
    if managed := _managed_as(sizes):
        return Listing([], managed_as=managed)
    if "manifest.json" in sizes and any(name.startswith("train/") for name in sizes):
        raise UsageError(f"{place} is a prepared dataset. Give the log or the timeline that it came from.")
    files, manifests = _published(place, sizes)
    if not files:
        raise DataError(f"{place} is empty: it holds no data files")
    return Listing(_within(files, dates), merge_manifests(manifests, place) if manifests else None)


def choose_format(files: list[DataFile], wanted: str | None) -> tuple[str, list[DataFile]]:
    """The table's format, and the files that have it. A README or the like beside them is left out."""
    if wanted:
        return wanted, [file for file in files if FORMATS.get(file.suffix) == wanted] or files
    if any(file.suffix in FORMATS for file in files):
        files = [file for file in files if file.suffix in FORMATS or not file.suffix]
    formats = {FORMATS.get(file.suffix) or _format_inside(file.location): file for file in files if file.size}
    if not formats:
        raise DataError(f"{files[0].location} is empty")
    if len(formats) > 1:
        found = listing(f"{name} ({file.location})" for name, file in formats.items())
        raise DataError(
            f"the table has files of several formats: {found}. Choose one with the setting format."
        )
    return next(iter(formats)), files


def _format_inside(file: Location) -> str:
    with open_bytes(file) as (stream, _):
        start = stream.read(4)
    if known := next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None):
        return known
    return "json" if read_head(file).text.lstrip().startswith(("{", "[")) else "csv"


def _managed_as(sizes: dict[str, int]) -> str | None:
    if any(map(_ICEBERG.fullmatch, sizes)):
        return "iceberg"
    return next((_LOGS[top] for name in sizes if (top := name.partition("/")[0]) in _LOGS), None)


def _published(place: Location, sizes: dict[str, int]) -> tuple[list[DataFile], list[TimelineManifest]]:
    """In the folder of a timeline, at any depth, only the files that its manifest lists count."""
    marker = TimelineManifest.file_name
    shown = {name: size for name, size in sizes.items() if not _is_hidden(name)}
    tops = [name.removesuffix(marker) for name in sizes if PurePosixPath(name).name == marker]
    tops = [top for top in tops if not _is_hidden(top)]
    for name in sizes:
        top, is_staged, _ = f"/{name}".partition("/_staging-")
        if is_staged and f"{top}/".lstrip("/") not in tops:
            folder = place / top[1:] if top else place
            raise DataError(
                f"{folder} is not a finished Timeloom timeline: it has no {marker}. Write it again."
            )
    depth, owned = _partition_depth(place.path), tuple(tops)
    files = [
        _data_file(place / name, size, depth + name.count("/"))
        for name, size in shown.items()
        if not name.startswith(owned)
    ]
    manifests = []
    for top in tops:
        folder = place / top.rstrip("/") if top else place
        manifests.append(manifest := read_manifest(folder, TimelineManifest))
        listed = (name for name in manifest.files if name.endswith(".parquet") and not _is_hidden(name))
        files += [_data_file(folder / name, manifest.files[name], name.count("/")) for name in listed]
    return files, manifests


def _matches(pattern: Location) -> list[DataFile]:
    with pattern.reporting("list"):
        found = pattern.fs.glob(pattern.path, detail=True) if glob.has_magic(pattern.path) else {}
    files = []
    for path, about in sorted(found.items()):
        match = Location(pattern.fs, path, path if pattern.is_local else pattern.fs.unstrip_protocol(path))
        if not _is_hidden(PurePosixPath(path).name) and (about["type"] != "directory" or match.files()):
            files += list_files(match, (None, None)).files
    if not files:
        raise UsageError(f"there is no table at {pattern}: the path does not exist")
    return files


def _data_file(location: Location, size: int, depth: int) -> DataFile:
    """`depth` says how many of the folders around it may be partitions."""
    folders = location.path.split("/")[-1 - depth : -1]
    first = next((at for at, folder in enumerate(folders) if "=" in folder), len(folders))
    return DataFile(location, size, tuple(folders[first:]))


def _partition_depth(folder: str) -> int:
    """One day of a partitioned table can be read alone, and keeps its `ds`."""
    found = re.search(r"/ds=[^/]*(/[^/=]+=[^/]*)*$", folder)
    return found.group().count("/") if found else 0


def _within(files: list[DataFile], dates: Dates) -> list[DataFile]:
    def is_wanted(file: DataFile) -> bool:
        ds = file.partitions.get("ds", "")
        return not re.fullmatch(r"\d{4}-\d\d-\d\d", ds) or (dates[0] or ds) <= ds <= (dates[1] or ds)

    return list(filter(is_wanted, files)) or files[:1]  # One stays, to give the columns.


def _is_hidden(name: str) -> bool:
    return any(part.startswith(("_", ".", "~$")) and "=" not in part for part in name.split("/"))
