"""Reads a stored report, for the gate and for monitoring."""

import json
from typing import Any, Protocol, Self, TypeVar

from pydantic import ValidationError

from timeloom.pipeline.errors import DataError, UsageError
from timeloom.pipeline.storage.location import Location
from timeloom.pipeline.storage.ownership import MAX_MANIFEST_BYTES
from timeloom.rl.report.schema import Report


class _Versioned(Protocol):
    @property
    def format_version(self) -> int: ...

    @classmethod
    def model_validate(cls, obj: Any) -> Self: ...


RecordT = TypeVar("RecordT", bound=_Versioned)


def read_report(report: Location, record: type[RecordT]) -> RecordT:
    """Load a report from its folder, or from its JSON file under any name, as a `record` of its fields."""
    file = report if report.is_file() else report / Report.file_name
    if not file.exists():
        raise UsageError(f"there is no report at {report}. Write one with `timeloom evaluate`.")
    if file.ask("read", lambda: file.fs.size(file.path)) > MAX_MANIFEST_BYTES:
        raise DataError(f"{file} is larger than {MAX_MANIFEST_BYTES >> 20} MiB, the limit for a report")
    try:
        content = record.model_validate(json.loads(file.read()))
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise DataError(
            f"{file} is not a report that this release of Timeloom can read ({problem})"
        ) from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is not a report: it is not JSON ({error}). Give report.json.") from None
    if content.format_version > (known := Report.model_fields["format_version"].default):
        raise DataError(
            f"{file} has format version {content.format_version}; this release reads {known}. "
            "Upgrade Timeloom."
        )
    return content
