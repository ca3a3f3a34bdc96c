"""Turns a monitoring report's alerts into an exit status."""

from typing import Any

from timeloom.pipeline.errors import TimeloomError


class AlertError(TimeloomError):
    """Monitoring finished, wrote its output, and found something to act on. Its `result` is the whole one."""

    exit_status = 5


def raise_alerts(result: dict[str, Any]) -> dict[str, Any]:
    """Raise an `AlertError` if this result of `monitor` has alerts. Otherwise return it."""
    if alerts := result["alerts"]:
        kinds = ", ".join(dict.fromkeys(each["kind"] for each in alerts))
        raise AlertError(f"monitoring raised {len(alerts):,} alert{'s' * (len(alerts) > 1)}: {kinds}", result)
    return result
