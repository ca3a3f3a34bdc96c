"""What a file holds, told from its first bytes: its compression, and the encoding of its text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, cast

import pyarrow as pa

from timeloom.pipeline.errors import DataError, UsageError, listing
from timeloom.pipeline.storage import Location

HEAD_BYTES = 2**20
WINDOWS_LATIN = "cp1252"

_COMPRESSIONS = {
    "gz": rb"\x1f\x8b",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P)",
    "zst": rb"\x28\xb5\x2f\xfd",
    "xz": rb"\xfd7zXZ\x00",
    "zip": rb"PK\x03\x04",
}
_ENCODINGS = {
    "utf-32": rb"\xff\xfe\x00\x00|\x00\x00\xfe\xff",
    "utf-16": rb"\xff\xfe|\xfe\xff",
    "utf-16-le": rb"([^\x00]\x00){4}",
    "utf-16-be": rb"(\x00[^\x00]){4}",
}
_BINARY = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1e]")


@dataclass(frozen=True)
class Head:
    """The start of a text file."""

    text: str
    """Whole lines only, unless the first is longer than `HEAD_BYTES`."""
    is_whole: bool
    encoding: str
    compression: str | None


def read_head(file: Location, encoding: str | None = None) -> Head:
    """Without `encoding`, text that is not Unicode is taken as Windows-1252, which includes Latin-1."""
    with open_bytes(file) as (stream, compression):
        start = stream.read(HEAD_BYTES)
    is_whole = len(start) < HEAD_BYTES
    encoding = encoding or _encoding_of(start)
    try:
        text = start.decode(encoding, "replace").lstrip("\ufeff")
    except LookupError:
        raise UsageError(f'there is no encoding named "{encoding}"') from None
    if len(_BINARY.findall(text[:4096])) > max(2, len(text[:4096]) // 20):
        raise DataError(f"{file} is damaged, or is not a table: it holds neither text, Parquet nor ORC")
    if not is_whole:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1] or text
    return Head(text, is_whole, encoding, compression)


@contextmanager
def open_text(file: Location, encoding: str) -> Iterator[IO[str]]:
    """The file's text, with its line ends as they are."""
    with open_bytes(file) as (stream, _):
        try:
            yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, newline="")
        except UnicodeError:
            raise DataError(f"{file} is not all {encoding} text. Save it as UTF-8.") from None


@contextmanager
def open_bytes(file: Location) -> Iterator[tuple[IO[bytes], str | None]]:
    """The file's bytes after any decompression, and the usual suffix of that compression."""
    with file.reporting("read"), ExitStack() as stack:
        stream = stack.enter_context(file.fs.open(file.path, "rb"))
        compression = _first_match(_COMPRESSIONS, stream.read(16))
        stream.seek(0)
        try:
            yield stack.enter_context(_decompressed(stream, compression, file)), compression
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if not compression or getattr(error, "errno", None):
                raise
            raise DataError(f"{file} is damaged: {error}. Copy or write it again.") from None


def _decompressed(stream: IO[bytes], compression: str | None, file: Location) -> IO[bytes]:
    match compression:
        case "gz":
            return cast(IO[bytes], gzip.open(stream))
        case "bz2":
            return bz2.open(stream)
        case "xz":
            return lzma.open(stream)
        case "zst":
            return cast(IO[bytes], pa.CompressedInputStream(stream, "zstd"))
        case "zip":
            return _only_member(zipfile.ZipFile(stream), file)
    return stream


def _only_member(archive: zipfile.ZipFile, file: Location) -> IO[bytes]:
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise DataError(f"{file} is a spreadsheet. Save the sheet as CSV.")
    if len(names) != 1:
        raise DataError(f"{file} holds {len(names)} files ({listing(names, 3)}). Unpack it first.")
    if archive.getinfo(names[0]).flag_bits & 1:
        raise DataError(f"{file} needs a password. Unpack it first.")
    return archive.open(names[0])


def _encoding_of(start: bytes) -> str:
    try:
        if wide := _first_match(_ENCODINGS, start):
            return wide
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return WINDOWS_LATIN
    return "utf-8"


def _first_match(patterns: dict[str, bytes], start: bytes) -> str | None:
    return next((name for name, pattern in patterns.items() if re.match(pattern, start)), None)
