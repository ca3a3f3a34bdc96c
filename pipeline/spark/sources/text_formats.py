"""CSV and JSON Lines as tables of text. A row that does not parse is kept, with what is wrong with it."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from timeloom.pipeline.errors import DataError, UsageError
from timeloom.pipeline.identifiers import plain_name
from timeloom.pipeline.spark.session import runs_here
from timeloom.pipeline.spark.sources.copies import Copies
from timeloom.pipeline.spark.sources.listing import DataFile
from timeloom.pipeline.spark.sources.scans import read_in_groups, scan
from timeloom.pipeline.spark.sources.table import FAULT, LINE, Table, quoted
from timeloom.pipeline.text_files.content import WINDOWS_LATIN, Head, read_head
from timeloom.pipeline.text_files.dialect import Dialect, has_quoted_line_break, loose, sniff_dialect

MAX_COLUMNS = 20_000

_CORRUPT = "_timeloom_corrupt"
_SPARK_DECOMPRESSES = ("gz", "bz2", "zst")
_DOCUMENT = re.compile(r"\s*(\[|\{\s*[\r\n])")


def read_csv(
    spark: SparkSession,
    files: list[DataFile],
    options: Mapping[str, str],
    place: str,
    expected: Collection[str],
) -> Table:
    """Each file has its own header, so the order of the columns may change from one to the next."""
    chosen = {key.lower(): value for key, value in options.items()}
    separator = chosen.get("sep", chosen.get("delimiter", "")).replace("\\t", "\t")
    copies, forms, notes = Copies(spark), [], set()
    spelled: dict[str, str] = {}
    for file, head in _heads(files, chosen, place):
        dialect = sniff_dialect(head.text, file.location, expected, separator, chosen.get("quote") or '"')
        names = tuple(spelled.setdefault(plain_name(name), name) for name in dialect.names)
        if head.encoding == WINDOWS_LATIN:
            notes.add(f"{place} is not UTF-8, and is read as Windows-1252 (Latin-1)")
        if len(dialect.top_rows) > 1:
            notes.add(f"what stands above the header of {place} is passed over")
        # Spark itself reads most encodings, if it is told which.
        as_given = "encoding" in chosen and not runs_here(spark)
        readable = file if as_given else _readable(file, head, copies)
        own = {"multiline": str(has_quoted_line_break(head.text, dialect)).lower()}
        own |= {key: value for key, value in chosen.items() if as_given or key != "encoding"}
        forms.append((readable, (replace(dialect, names=names), tuple(own.items()))))
    frame = read_in_groups(forms, lambda group, form: _csv_rows(spark, group, form[0], dict(form[1])))
    return Table(frame, place, True, dialect.separator, notes=tuple(sorted(notes)))


def read_json(spark: SparkSession, files: list[DataFile], options: Mapping[str, str], place: str) -> Table:
    """Every line is searched for column names, since JSON leaves out what a row does not have."""
    copies, readable = Copies(spark), []
    for file, head in _heads(files, options, place):
        is_document = _DOCUMENT.match(head.text)
        readable.append(
            copies.as_json_lines(file, head.encoding) if is_document else _readable(file, head, copies)
        )
    lines = read_in_groups(
        ((file, None) for file in readable),
        lambda group, _: scan(spark, group, "text", {}, _texts(["value"])),
    )
    lines = lines.withColumnRenamed("value", LINE).filter(F.col(LINE).rlike(r"\S"))
    partitions = [name for name in lines.columns if name != LINE]
    names = [
        name for name in _json_keys(lines, place) if name.casefold() not in map(str.casefold, partitions)
    ]
    parsing = {**options, "columnNameOfCorruptRecord": _CORRUPT}
    row = F.from_json(LINE, StructType(_texts([*names, _CORRUPT])), parsing)
    rows = lines.withColumn("_timeloom_row", row).select("_timeloom_row.*", *map(quoted, lines.columns))
    # The parser stops at the end of the first object, so a second one on the line would be lost.
    is_broken = F.col(_CORRUPT).isNotNull() | F.col(LINE).rlike(r'\}\s*\{\s*"')
    fault = F.when(is_broken, "the line is not one JSON object")
    return Table(rows.withColumn(FAULT, fault).drop(_CORRUPT), place, True)


def _heads(files: list[DataFile], options: Mapping[str, str], place: str) -> Iterator[tuple[DataFile, Head]]:
    is_empty = True
    for file in files:
        if file.location.path.endswith((".deflate", ".snappy", ".lz4")):
            raise UsageError(
                f"{file.location} has one of Hadoop's own compressions. Use gzip, bzip2 or zstd."
            )
        head = read_head(file.location, options.get("encoding"))
        if head.text.strip():
            is_empty = False
            yield file, head
    if is_empty:
        raise DataError(f"{place} is empty")


def _readable(file: DataFile, head: Head, copies: Copies) -> DataFile:
    """Spark expects UTF-8, and tells the compression from the end of the name."""
    if head.encoding.lower() not in ("utf-8", "utf8"):
        return copies.as_utf8(file, head.encoding, f"is {head.encoding} text")
    ending = file.location.path.rpartition(".")[2]
    if head.compression != (ending if ending in _SPARK_DECOMPRESSES else None):
        return copies.as_utf8(file, "utf-8", f"is named .{ending} and has the compression {head.compression}")
    return file


def _csv_rows(
    spark: SparkSession, files: list[DataFile], dialect: Dialect, chosen: dict[str, str]
) -> DataFrame:
    partitions = {loose(name) for name in files[0].partitions}
    names = [f"_c{at}" if loose(name) in partitions else name for at, name in enumerate(dialect.names)]
    options = {
        "header": "true",
        "sep": dialect.separator,
        "escape": dialect.escape,
        "ignoreleadingwhitespace": "true",
        "ignoretrailingwhitespace": "true",
        "columnpruning": "false",  # With it, Spark does not notice a row that has too few or too many cells.
        "columnnameofcorruptrecord": _CORRUPT,
    }
    frame = scan(spark, files, "csv", options | chosen, _texts([*names, _CORRUPT]))
    cells = [F.col(quoted(name)) for name in names]
    fillers = ["", *("".join(row[: len(names)]).replace(" ", "") for row in dialect.top_rows)]
    ragged = f"the row does not have {len(names)} cells"
    line_break = f"{ragged}; if a quoted cell holds a line break, set the option multiLine to true"
    corrupt = F.col(_CORRUPT)
    fault = F.when(corrupt.contains(dialect.quote), line_break).when(corrupt.isNotNull(), ragged)
    line = F.coalesce(
        corrupt, F.to_csv(F.struct(*cells), {"sep": dialect.separator, "escape": dialect.escape})
    )
    rows = frame.filter(~F.replace(F.concat_ws("", *cells), F.lit(" ")).isin(fillers))
    return rows.withColumns({FAULT: fault, LINE: line}).drop(_CORRUPT)


def _json_keys(lines: DataFrame, place: str) -> list[str]:
    keys = lines.select(F.explode(F.json_object_keys(LINE))).distinct().limit(MAX_COLUMNS + 1)
    names = sorted(row[0] for row in keys.collect())
    if not names:
        raise DataError(f"{place} is not JSON Lines: none of its lines is a JSON object with keys")
    if len(names) > MAX_COLUMNS:
        raise DataError(f"the rows of {place} have more than {MAX_COLUMNS:,} different keys, the limit")
    if twice := [name for name, count in Counter(map(str.casefold, names)).items() if count > 1]:
        raise DataError(f'the rows of {place} spell the key "{twice[0]}" in more than one letter case')
    return names


def _texts(names: list[str]) -> list[StructField]:
    return [StructField(name, StringType()) for name in names]
