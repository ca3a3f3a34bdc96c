"""`run.json`: what each stage of a run was made from, so that a rerun can prove that nothing changed."""

import hashlib
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, Literal

from pydantic import ValidationError

from timeloom.pipeline.artifacts import Manifest, Record, content_id, read_manifest
from timeloom.pipeline.errors import DataError, TimeloomError, UsageError
from timeloom.pipeline.progress import log
from timeloom.pipeline.storage import Location

Result = dict[str, Any]

_FORMAT_VERSION = 1


class _Stage(Record):
    inputs: str | None
    """None if they cannot be pinned down, as with a catalog table."""
    manifest: str | None = None
    """A digest of the output's manifest. None until the stage is done."""
    result: Result = {}


class _Run(Record):
    kind: Literal["run"]
    format_version: int
    stages: dict[str, _Stage] = {}


class Ledger:
    def __init__(self, output: Location, overwrite: bool) -> None:
        self._output, self._file, self._overwrite = output, output / "run.json", overwrite
        self._stages: dict[str, _Stage] = {}
        if not output.exists():
            return
        if output.fs.isfile(output.path):
            raise UsageError(f"{output} is a file, and the output must be a folder")
        if self._file.exists():
            self._stages = self._read()
        elif output.files(depth=2) and not overwrite:
            raise UsageError(
                f"{output} already exists. Choose another folder, or write into it with --overwrite."
            )

    def stage(
        self,
        name: str,
        folder: Location,
        model: type[Manifest],
        inputs: list[Any],
        work: Callable[[bool], Result],
        checkpoint: Location | None = None,
    ) -> Result:
        """Do `work` unless its output is there, made from the same `inputs`. None among them is unknown.

        `work` may replace the output, and is told whether it was interrupted earlier with these inputs.
        A failure that leaves a `checkpoint` counts as an interruption.
        """
        digest = None if None in inputs else content_id(version("timeloom"), *inputs)
        earlier, present = self._stages.get(name), _manifest_digest(folder, model)
        is_same = earlier is not None and digest is not None and earlier.inputs == digest
        if earlier and is_same and present and earlier.manifest == present:
            log.info("Skipping %s: its inputs have not changed", name)
            return earlier.result | {"skipped": True}
        was_interrupted = is_same and earlier is not None and earlier.manifest is None
        if (folder / model.file_name).exists() and not (was_interrupted or self._overwrite):
            why = "may have changed" if digest is None else "changed, or its output did"
            raise UsageError(
                f"the inputs of {name} {why} since {folder} was written. Replace it with --overwrite."
            )
        saved = _stamp(checkpoint)
        self._write(name, _Stage(inputs=digest))
        try:
            result = work(was_interrupted)
        except TimeloomError:
            if _stamp(checkpoint) in (None, saved):  # All is as it was, so the earlier entry still holds.
                self._write(name, earlier)
            raise
        self._write(name, _Stage(inputs=digest, manifest=_manifest_digest(folder, model), result=result))
        return result | {"skipped": False}

    def _read(self) -> dict[str, _Stage]:
        try:
            run = _Run.model_validate_json(self._file.read())
        except ValidationError:
            if self._overwrite:
                return {}
            raise DataError(
                f"{self._file} is not the record of a run, or is damaged. "
                "Choose another folder, or run every stage with --overwrite."
            ) from None
        if run.format_version > _FORMAT_VERSION:
            raise DataError(f"{self._file} has format version {run.format_version}. Upgrade Timeloom.")
        return dict(run.stages)

    def _write(self, name: str, stage: _Stage | None) -> None:
        self._stages.pop(name, None)
        if stage:
            self._stages[name] = stage
        if self._stages:
            run = _Run(kind="run", format_version=_FORMAT_VERSION, stages=self._stages)
            self._file.write(run.model_dump_json(indent=1).encode())
        else:
            self._file.remove()
            self._output.remove_if_empty()


def fingerprint(place: str | Location | None) -> str | None:
    """A digest of a file's or a folder's content; "" for no place; None if it cannot be known."""
    if place is None:
        return ""
    try:
        root = Location.of(place)
        files = {name: root / name for name in root.files()} or {"": root}
        return content_id({name: _file_digest(file) for name, file in files.items()})
    except TimeloomError:  # A catalog table, a pattern, or a store that only Spark can read.
        return None


def _file_digest(file: Location) -> str:
    def digest() -> str:
        if not file.is_local and (
            tag := {k.lower(): v for k, v in file.fs.info(file.path).items()}.get("etag")
        ):
            return str(tag)
        with file.fs.open(file.path, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    return file.ask("read", digest)


def _stamp(file: Location | None) -> str | None:
    return _file_digest(file) if file and file.exists() else None


def _manifest_digest(folder: Location, model: type[Manifest]) -> str | None:
    try:
        read_manifest(folder, model)
    except (UsageError, DataError):
        return None
    return content_id((folder / model.file_name).read())
