"""Limits on a policy's side effects. One passes only if the report's confidence bound clears it."""

from collections.abc import Mapping
from typing import Any

from timeloom.pipeline.errors import did_you_mean
from timeloom.rl.limits import RULES, Guardrails, allowed_change


def check_guardrails(metrics: Mapping[str, Any], guardrails: Guardrails) -> list[dict[str, Any]]:
    """Each limit's `metric`, `rule`, `limit`, `passed` and `reason`, from a report's `metrics` as JSON."""
    results = []
    for metric, guardrail in guardrails.items():
        for rule, limit in guardrail.model_dump(exclude_none=True).items():
            passed, finding = _check_limit(metrics, metric, rule, limit)
            shown = limit if isinstance(limit, str) else f"{limit:g}"
            reason = f"{metric} {RULES[rule][0]} {shown}, {'and' if passed else 'but'} {finding}"
            results.append(
                {"metric": metric, "rule": rule, "limit": limit, "passed": passed, "reason": reason}
            )
    return results


def _check_limit(metrics: Mapping[str, Any], metric: str, rule: str, limit: float | str) -> tuple[bool, str]:
    if metric not in metrics:
        hint = did_you_mean(metric, metrics) if metrics else "Log it in the column metrics."
        return False, f"the report has no such metric. {hint}"
    _, key, side = RULES[rule]
    interval = metrics[metric].get(key)
    if not _is_known(interval):
        return False, "no estimate of it is reliable."
    found = (
        f"{'it changes by' if key == 'difference' else 'it is'} {interval['value']:.4g} "
        f"(95% interval {interval['lower']:.4g} to {interval['upper']:.4g})"
    )
    if isinstance(limit, str):
        baseline = metrics[metric].get("baseline")
        if not _is_known(baseline) or baseline["value"] <= 0:
            return False, "its baseline is not above 0, so a percentage means nothing. Give a number."
        limit = allowed_change(limit, baseline["lower"], baseline["upper"])
        found += f" from {baseline['value']:.4g}, which allows {limit:.4g}"
    worst = side * interval["upper" if side > 0 else "lower"]
    return worst <= (limit if key == "difference" else side * limit), f"{found}."


def _is_known(interval: Mapping[str, Any] | None) -> bool:
    return interval is not None and None not in (interval["value"], interval["lower"], interval["upper"])
