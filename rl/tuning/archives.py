"""A model's folder as one ZIP file, which a worker can send and any store writes in one step."""

import io
import zipfile
from pathlib import PurePosixPath

from timeloom.pipeline.storage.artifacts import Draft, read_manifest
from timeloom.pipeline.storage.location import Location, PathLike
from timeloom.rl.models.files import ModelManifest


def pack(model: PathLike | Location) -> bytes:
    folder, content = Location.of(model), io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in (ModelManifest.file_name, *read_manifest(folder, ModelManifest).files):
            archive.writestr(name, (folder / name).read())
    return content.getvalue()


def is_whole(packed: bytes) -> bool:
    try:
        return zipfile.ZipFile(io.BytesIO(packed)).testzip() is None
    except zipfile.BadZipFile:
        return False


def unpack(packed: bytes, folder: str) -> None:
    zipfile.ZipFile(io.BytesIO(packed)).extractall(folder)


def stage(packed: bytes, draft: Draft) -> ModelManifest:
    """Put the model's files into a draft, and return the manifest to publish it with."""
    archive = zipfile.ZipFile(io.BytesIO(packed))
    manifest = ModelManifest.model_validate_json(archive.read(ModelManifest.file_name))
    for name in manifest.files:
        path = PurePosixPath(name)
        if path.suffix == ".safetensors":  # Publishing gives it a new token.
            path = path.with_stem(path.stem.rpartition("-")[0])
        (draft.folder / str(path)).write(archive.read(name))
    return manifest
