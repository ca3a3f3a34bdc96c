"""The manifest of what `join` writes."""

from collections.abc import Mapping
from typing import Any, ClassVar

from timeloom.pipeline.formats.problems import quoted
from timeloom.pipeline.storage.artifacts import Manifest
from timeloom.pipeline.storage.kinds import JOINED_LOG


class JoinedLogManifest(Manifest):
    """The `_join.json` of a log that was built from decisions, outcomes and snapshots."""

    file_name: ClassVar[str] = JOINED_LOG.manifest

    kind: str = "joined log"
    format_version: int = 1
    rows: int
    audit: dict[str, Any]
    """The result of `join`."""
    config: dict[str, Any]


def example_line(found: Mapping[str, Any]) -> str:
    """One example row of a finding: its key, its time, and what is wrong."""
    return f"key {quoted(found['key'] or None)[:100]}, time {quoted(found['time'])[:100]}: {found['detail']}"
