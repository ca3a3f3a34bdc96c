"""The flags of `monitor`, its exit status, and its summary. Its imports are light, for --help."""

from collections.abc import Iterator
from typing import Any, Protocol

from timeloom.pipeline.formats.problems import example_line

Result = dict[str, Any]

_MOST_ALERTS, _MOST_EXAMPLES = 12, 3


class _Flags(Protocol):
    def flag(self, usage: str, meaning: str) -> None: ...
    def need(self, usage: str, meaning: str) -> None: ...
    def output(self) -> None: ...
    def seed(self) -> None: ...


def add_flags(parser: _Flags) -> None:
    parser.need("--data DIR", "a dataset of the days after the launch")
    parser.need("--model MODEL", "the folder of the model that served them")
    parser.output()
    parser.flag("--report REPORT", "the report that it was launched on")
    parser.flag("--holdout NAME[=VALUE]", "the metric or feature that marks rows served by another policy")
    parser.flag("--from-ds D", "the first date to take")
    parser.flag("--to-ds D", "the last date to take")
    parser.seed()


def run_monitor(**values: Any) -> Result:
    """`rl.monitor`, but alerts raise an `AlertError`, which gives the command its exit status."""
    from timeloom.rl.monitoring.alerts import raise_alerts
    from timeloom.rl.monitoring.monitor import monitor

    return raise_alerts(monitor(**values))


def summary(result: Result) -> Iterator[str]:
    if "alerts" not in result:
        return
    days = f" from {result['ds_range'][0]} to {result['ds_range'][1]}" if result["ds_range"] else ""
    yield f"{result['rows']:,} rows{days}, against the policy {result['model_id']}"
    moved = {(each["feature"], each["of_candidates"]) for each in result["drift"]}
    yield f"Drift: {len(moved) or 'none'} of {result['features']:,} features moved"
    for excuse, words in (("policy", "as the policy or the step may cause"), ("ignored", "ignored")):
        if names := list(
            dict.fromkeys(each["feature"] for each in result["drift"] if each["excused"] == excuse)
        ):
            yield f"  {words}: {', '.join(names[:_MOST_ALERTS])}"
    if agreement := result["agreement"]:
        yield f"Agreement: {agreement['share']:.1%} of {agreement['rows']:,} decisions are the model's"
        yield from (f"  {example_line(each)}" for each in agreement["examples"][:_MOST_EXAMPLES])
    if realised := result["realised"]:
        yield from _realised(realised)
    yield from (f"note: {note}" for note in result["notes"])
    alerts = result["alerts"]
    yield from (f"alert: {each['message']}" for each in alerts[:_MOST_ALERTS])
    if len(alerts) > _MOST_ALERTS:
        yield f"and {len(alerts) - _MOST_ALERTS:,} more alerts, in monitor.html"
    if not alerts:
        yield "No alert"


def _realised(realised: Result) -> Iterator[str]:
    unit = "time units" if realised["time_unit"] else "decisions"
    span = f" over {realised['horizon']:,} {unit}" if realised["horizon"] else ""
    yield f"Realised value{span}: {_outcome(realised)}"
    yield from (f"  {name}: {_outcome(each)}" for name, each in realised["metrics"].items())
    if holdout := realised["holdout"]:
        yield f"Gain over {holdout['episodes']:,} held-out episodes: {_outcome(holdout['difference'])}"


def _outcome(outcome: Result) -> str:
    if not (status := outcome["status"]):
        return _interval(outcome)
    relation = "in line with" if status == "within" else status
    return f"{_interval(outcome)}, {relation} the promised {_interval(outcome['promised'])}"


def _interval(interval: Result) -> str:
    bounds = "" if interval["lower"] is None else f" ({interval['lower']:.4g} to {interval['upper']:.4g})"
    return f"{interval['value']:.4g}{bounds}"
