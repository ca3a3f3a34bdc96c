"""Folders that describe themselves: how they are published, and how they are opened.

The manifest is written last, and that publishes the folder. Nothing here renames a folder, so the same steps
hold on an object store.
"""

import fnmatch
import hashlib
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from timeloom.pipeline.errors import DataError, TimeloomError, UsageError, listing
from timeloom.pipeline.storage import DRAFT_SUFFIX, Location, PathLike

MAX_MANIFEST_BYTES = 256 * 2**20
QUARANTINE = "_quarantine"
"""Holds rows that were set aside. The underscore keeps Spark and Arrow from reading them with the rest."""

_STAGING = "_staging-"
_JOURNAL = "_journal.json"
_DATA_SUFFIXES = (".parquet", ".safetensors")


class Record(BaseModel):
    """Something that Timeloom stores as JSON. Keys that a later release adds are ignored."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Manifest(Record):
    """Subclasses give `kind` and `format_version` their defaults."""

    file_name: ClassVar[str] = "manifest.json"

    kind: str
    format_version: int
    files: dict[str, int] = {}
    """The size of each file, by its path inside the folder. `Draft.publish` fills it in."""

    @field_validator("files")
    @classmethod
    def _stay_inside(cls, files: dict[str, int]) -> dict[str, int]:
        if outside := [name for name in files if not _is_inside(name)]:
            raise ValueError(f"{listing(outside)} lies outside the folder")
        return files


ManifestT = TypeVar("ManifestT", bound=Manifest)


def content_id(*parts: Any) -> str:
    """A short digest of bytes and JSON values."""
    digest = hashlib.sha256()
    for part in parts:
        content = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()[:20]


def read_manifest(place: PathLike | Location, model: type[ManifestT]) -> ManifestT:
    """The manifest of a folder, once every file that it lists is seen to be there at its full size."""
    folder, kind = Location.of(place), model.model_fields["kind"].default
    if not folder.exists():
        raise UsageError(f"there is no {kind} at {folder}: the path does not exist")
    if not (folder / model.file_name).exists():
        raise DataError(f"{folder} is not a finished Timeloom {kind}: it has no {model.file_name}")
    manifest = _parse(folder / model.file_name, model)
    sizes = folder.files()
    for name, size in manifest.files.items():
        if sizes.get(name) != size:
            state = f"has {sizes[name]:,} bytes, not {size:,}" if name in sizes else "is missing"
            raise DataError(f"the {kind} is damaged: {folder / name} {state}. Copy or write it again.")
    return manifest


def _parse(file: Location, model: type[ManifestT]) -> ManifestT:
    kind, version = (model.model_fields[key].default for key in ("kind", "format_version"))
    content = _read_json(file)
    if content.get("kind") != kind:
        raise UsageError(f"{file} describes a {content.get('kind', 'foreign file')}, not a {kind}")
    if isinstance(found := content.get("format_version"), int) and found > version:
        raise DataError(f"{file} has format version {found}; this release reads {version}. Upgrade Timeloom.")
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise DataError(f"{file} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _read_json(file: Location) -> dict[str, Any]:
    with file.reporting("read"):
        if file.fs.size(file.path) > MAX_MANIFEST_BYTES:
            raise DataError(f"{file} is larger than {MAX_MANIFEST_BYTES >> 20} MiB, the limit for a manifest")
    try:
        content = json.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is damaged: it is not JSON ({error})") from None
    if not isinstance(content, dict):
        raise DataError(f"{file} is damaged: it is not a JSON object")
    return content


@dataclass(frozen=True)
class Draft:
    """An artifact being written. Put its files under `folder`, then call `publish`."""

    output: Location
    token: str

    @property
    def folder(self) -> Location:
        return self.output / f"{_STAGING}{self.token}"

    def publish(self, manifest: ManifestT) -> ManifestT:
        """Move the files into place and write the manifest. Names that start with _ or . stay behind."""
        staged = self.folder.files()
        if _JOURNAL not in staged:
            raise TimeloomError(f"another run started writing to {self.output}, so this one was not saved")
        names = {name: self._final_name(name) for name in staged if not _is_hidden(name)}
        manifest = manifest.model_copy(update={"files": {names[name]: staged[name] for name in names}})
        touched = [*_listed_files(self.output / manifest.file_name), *manifest.files]
        (self.folder / _JOURNAL).write(json.dumps({"files": touched}).encode())
        for name, final in names.items():
            (self.folder / name).move_to(self.output / final)
        (self.output / manifest.file_name).write(manifest.model_dump_json(indent=1).encode() + b"\n")
        return manifest

    def _final_name(self, name: str) -> str:
        """Data files carry the token, so those of the previous artifact stay whole until the switch."""
        path = PurePosixPath(name)
        return str(path.with_stem(f"{path.stem}-{self.token}")) if path.suffix in _DATA_SUFFIXES else name


def check_output(place: PathLike | Location, model: type[Manifest], overwrite: bool) -> None:
    """Refuse an output that is taken. Even `overwrite` replaces only an artifact of the same kind."""
    output, kind = Location.of(place), model.model_fields["kind"].default
    if not output.exists():
        return
    if output.fs.isfile(output.path):
        raise UsageError(f"{output} is a file, and the output must be a folder")
    everything = output.files(depth=2)
    unfinished = {
        name for staging in _stagings(everything) for name in _listed_files(output / staging / _JOURNAL)
    }
    unfinished |= _manifest_drafts(everything, model)
    present = [name for name in everything if not name.startswith(_STAGING) and name not in unfinished]
    if present and not overwrite:
        raise UsageError(f"{output} already exists. Choose another folder, or replace it with --overwrite.")
    if model.file_name in present:
        with suppress(DataError):  # A damaged manifest is a good reason to write again.
            if (found := _read_json(output / model.file_name).get("kind")) != kind:
                other = f"a {found}" if found else f"a {model.file_name} that is not Timeloom's"
                raise UsageError(f"{output} holds {other}, which a {kind} will not replace")
    listed = set(_listed_files(output / model.file_name))
    if foreign := [name for name in present if name.endswith(".parquet") and name not in listed]:
        raise UsageError(
            f"{output} holds Parquet files that are not part of a Timeloom {kind} ({listing(foreign, 2)}). "
            "Choose another folder, or delete them first."
        )


@contextmanager
def drafting(place: PathLike | Location, model: type[Manifest], overwrite: bool) -> Iterator[Draft]:
    """Write an artifact. Unless the block calls `Draft.publish`, the output stays as it was."""
    output = Location.of(place)
    check_output(output, model, overwrite)
    is_new = not output.exists()
    left = {} if is_new else output.files(depth=2)
    for name in _manifest_drafts(left, model):
        (output / name).remove()
    for staging in _stagings(left):
        _settle(output, output / staging, model)
    draft = Draft(output, secrets.token_hex(4))
    try:
        (draft.folder / _JOURNAL).write(b"{}")
        yield draft
    finally:
        _settle(output, draft.folder, model)
        if is_new:
            output.remove_if_empty()


def _settle(output: Location, staging: Location, model: type[Manifest]) -> None:
    """Finish or undo a switch: of the files that it touched, keep those that the manifest now lists."""
    current = set(_listed_files(output / model.file_name))
    for name in set(_listed_files(staging / _JOURNAL)) - current:
        (output / name).remove()
    staging.remove()


def _stagings(files: dict[str, int]) -> set[str]:
    return {name.partition("/")[0] for name in files if name.startswith(_STAGING)}


def _manifest_drafts(files: dict[str, int], model: type[Manifest]) -> set[str]:
    return set(fnmatch.filter(files, f"{model.file_name}.*{DRAFT_SUFFIX}"))


def _listed_files(file: Location) -> list[str]:
    try:
        names = _read_json(file).get("files") if file.exists() else None
    except DataError:
        return []
    return [name for name in names if _is_inside(name)] if isinstance(names, list | dict) else []


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not {"", ".", ".."} & set(name.replace("\\", "/").split("/"))


def _is_hidden(name: str) -> bool:
    return any(part.startswith(("_", ".")) for part in name.removeprefix(f"{QUARANTINE}/").split("/"))
