"""The model and the report behind each policy that the loop has published.

The published file alone says which release is current, by its `model_id`. A release is whole before that
file is replaced, so one atomic write publishes both, and putting an earlier file back restores both.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from timeloom.pipeline.errors import DataError, TimeloomError
from timeloom.pipeline.settings import Day
from timeloom.pipeline.storage.artifacts import Manifest, read_manifest
from timeloom.pipeline.storage.location import Location
from timeloom.rl.models.files import ModelManifest, SavedModel
from timeloom.rl.models.runtime import Runtime, read_policy_file
from timeloom.rl.report.schema import Report


class ReleaseManifest(Manifest):
    file_name: ClassVar[str] = "release.json"

    kind: str = "release"
    format_version: int = 1
    model_id: str
    from_ds: Day
    to_ds: Day
    """The window that it was trained and judged on."""
    learned_to: Day
    """The last day in that window with a mature decision."""
    replaced: str | None
    """The `model_id` of the policy that it beat. None if that was the logged one."""


@dataclass(frozen=True)
class Release:
    folder: Location
    manifest: ReleaseManifest

    @property
    def model(self) -> Location:
        return self.folder / "model"

    @property
    def report(self) -> Location:
        return self.folder / "report"


@dataclass(frozen=True)
class Releases:
    folder: Location
    policy: Location
    """The published file."""

    def published_id(self) -> str | None:
        """The `model_id` of the published file, if there is one."""
        if not self.policy.exists():
            return None
        found = Runtime(*read_policy_file(self.policy.url)).signature.model_id
        if not found.isalnum():  # It becomes a folder's name.
            raise DataError(f"the metadata of {self.policy} is damaged. Copy or export it again.")
        return found

    def find(self, model_id: str) -> Release | None:
        """None for a policy that was published otherwise."""
        folder = self.folder / model_id
        if not (folder / ReleaseManifest.file_name).exists():
            return None
        return Release(folder, read_manifest(folder, ReleaseManifest))

    @contextmanager
    def adding(self, manifest: ReleaseManifest, saved: SavedModel, report: Location) -> Iterator[Release]:
        """Store a release for the block to publish. If the block fails to, a new release is taken back."""
        release = Release(self.folder / manifest.model_id, manifest)
        record = release.folder / ReleaseManifest.file_name
        was_there = record.exists()
        try:
            record.remove()
            # With the published exploration, so that the copy is the very policy that is served.
            policy = {
                "model_id": saved.model_id,
                "policy": saved.model.settings.policy.model_dump(mode="json"),
            }
            files = _copy(saved.folder, release.model, ModelManifest, policy)
            files |= _copy(report, release.report, Report, {})
            record.write(manifest.model_copy(update={"files": files}).model_dump_json(indent=1).encode())
            yield release
        except TimeloomError:
            if not was_there and self.published_id() != manifest.model_id:
                release.folder.remove()
            raise


def _copy(
    source: Location, target: Location, kind: type[Manifest], changes: dict[str, Any]
) -> dict[str, int]:
    """Copy an artifact, with `changes` to its manifest. Returns the sizes by path within the release."""
    files = read_manifest(source, kind).files
    target.remove()
    for name in files:
        (target / name).write((source / name).read())
    content = json.dumps(json.loads((source / kind.file_name).read()) | changes, indent=1).encode()
    (target / kind.file_name).write(content)
    own = target.path.rpartition("/")[2]
    return {f"{own}/{name}": size for name, size in (files | {kind.file_name: len(content)}).items()}
