"""The report that a model was launched on, and the alerts for what it promised in vain."""

import json

from pydantic import ValidationError

from timeloom.pipeline.errors import DataError, UsageError
from timeloom.pipeline.settings import parse_settings
from timeloom.pipeline.storage.location import Location
from timeloom.pipeline.storage.ownership import MAX_MANIFEST_BYTES
from timeloom.rl.cpe.policies.trained import saved_with_exploration
from timeloom.rl.cpe.settings import ExplorationSettings
from timeloom.rl.models.files import SavedModel
from timeloom.rl.monitoring.guardrails import shown
from timeloom.rl.monitoring.schema import Alert, Realised
from timeloom.rl.report.schema import Report


def read_report(place: str) -> Report:
    """From its folder, or from its JSON file under any name."""
    given = Location.of(place)
    file = given if given.is_file() else given / Report.file_name
    if not file.exists():
        raise UsageError(f"there is no report at {given}. Write one with `timeloom evaluate`.")
    if file.ask("read", lambda: file.fs.size(file.path)) > MAX_MANIFEST_BYTES:
        raise DataError(f"{file} is larger than {MAX_MANIFEST_BYTES >> 20} MiB, the limit for a report")
    try:
        report = Report.model_validate(json.loads(file.read()))
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise DataError(
            f"{file} is not a report that this release of Timeloom can read ({problem})"
        ) from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is not a report: it is not JSON ({error}). Give report.json.") from None
    if report.format_version > (known := Report.model_fields["format_version"].default):
        raise DataError(
            f"{file} has format version {report.format_version}; this release reads {known}. "
            "Upgrade Timeloom."
        )
    return report


def as_evaluated(saved: SavedModel, report: Report, place: str) -> SavedModel:
    """The model with the report's exploration. It refuses the report of another model."""
    try:
        changes = parse_settings(ExplorationSettings, report.config.get("policy", {})).changes
        forms = [saved, saved_with_exploration(saved, changes)]
    except (UsageError, TypeError, ValueError):  # The report's settings do not suit this model.
        forms = [saved]
    if found := next((each for each in forms if each.model_id == report.model_id), None):
        return found
    owner = f"the policy {report.model_id}" if report.model_id else "a score table"
    raise UsageError(
        f"the report at {Location.of(place)} is of {owner}, and the model at {saved.folder} is "
        f"{saved.model_id}. Give the report that this model was launched on, or none."
    )


def value_alerts(realised: Realised, report: Report | None) -> tuple[list[Alert], list[str]]:
    """The alerts, and notes on what would be one but for the held-out group."""
    alerts, notes = [], []
    gain = realised.holdout.difference if realised.holdout and realised.holdout.marker else None
    if gain and gain.upper is not None and gain.upper < 0:
        alerts.append(
            Alert(
                kind="holdout",
                message=f"The policy earns less than the held-out group: the difference is {shown(gain)}.",
            )
        )
    elif gain and gain.promised and gain.status == "below":
        message = f"The gain over the held-out group is {shown(gain)}, "
        message += f"and the report promised {shown(gain.promised)}."
        alerts.append(Alert(kind="holdout", message=message))
    if realised.promised and realised.status == "below":
        message = (
            f"The realised value is {shown(realised)}, and the report promised {shown(realised.promised)}."
        )
        if gain and not alerts and (gain.lower or 0) > 0 and _fell_too(realised, report):
            notes.append(f"{message} But the held-out group fell too, and the gain over it holds.")
        else:
            alerts.append(Alert(kind="value", message=message))
    return alerts, notes


def _fell_too(realised: Realised, report: Report | None) -> bool:
    now = realised.holdout.held_out.upper if realised.holdout else None
    before = report.baseline.lower if report and report.baseline else None
    return now is not None and before is not None and now < before
