"""The gate: whether a report allows a model to be published."""

from typing import Any

from timeloom.pipeline.errors import TimeloomError, UsageError
from timeloom.pipeline.settings import parse_settings
from timeloom.pipeline.storage.artifacts import Record
from timeloom.pipeline.storage.location import Location
from timeloom.rl.cpe.policies.trained import saved_with_exploration
from timeloom.rl.cpe.settings import ExplorationSettings
from timeloom.rl.limits import Guardrails
from timeloom.rl.models.files import SavedModel
from timeloom.rl.report.guardrails import check_guardrails
from timeloom.rl.report.reading import read_report
from timeloom.rl.report.schema import Findings


class RefusedError(TimeloomError):
    """The gate refused to publish a model, and nothing was written. Its `result` lists the `reasons`."""

    exit_status = 4


class _GateReport(Record):
    """The fields of a report that the gate reads."""

    format_version: int
    model_id: str | None
    verdict: str
    reasons: list[str]
    metrics: dict[str, Findings]
    guardrails: list[dict[str, Any]]
    config: dict[str, Any] = {}


def pass_gate(saved: SavedModel, report: Location, guardrails: Guardrails) -> list[dict[str, Any]]:
    """Raise a `RefusedError` unless the report clears this model. Returns each guardrail's result."""
    content, model_id = read_report(report, _GateReport), saved.model_id
    results: list[dict[str, Any]] = []
    if content.model_id != model_id:
        reasons = [_mismatch(saved, content)]
    else:
        results = [*content.guardrails, *check_guardrails(content.model_dump()["metrics"], guardrails)]
        reasons = [f"Guardrail: {each.get('reason')}" for each in results if each.get("passed") is not True]
        if content.verdict != "better":
            reasons = [f'The verdict is "{content.verdict}", not "better".', *content.reasons, *reasons]
    if not reasons:
        return results
    raise RefusedError(
        "\n  ".join([f"the model {model_id} is refused by {report}, and nothing was published", *reasons]),
        {"published": False, "model_id": model_id, "reasons": reasons, "guardrails": results},
    )


def _mismatch(saved: SavedModel, report: _GateReport) -> str:
    """Why the report is not of this model. If only the exploration differs, it names the settings."""
    try:
        changes = parse_settings(ExplorationSettings, report.config.get("policy", {})).changes
        evaluated = saved_with_exploration(saved, dict(saved.manifest.policy) | changes)
    except (UsageError, TypeError, ValueError):  # The report's settings do not suit this model.
        evaluated = saved
    if evaluated.model_id != report.model_id:
        owner = f"the model {report.model_id}" if report.model_id else "a score table"
        return f"The report is of {owner}, not of this model. Evaluate this one."
    ours, theirs = (dict(each.model.settings.policy) for each in (saved, evaluated))
    wanted, judged = (
        " ".join(f"--set policy.{key}={value}" for key, value in each.items() if ours[key] != theirs[key])
        for each in (ours, theirs)
    )
    return (
        f"The report is of the model {report.model_id}, not of this model: it has the same weights, and "
        f"explores otherwise. Export with {judged}, or evaluate with {wanted}."
    )
