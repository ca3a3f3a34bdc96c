"""A command's result, for a person to read."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from timeloom.jobs.cli import join, monitor
from timeloom.pipeline.errors import listing
from timeloom.pipeline.formats.problems import example_line

Result = dict[str, Any]
Lines = Iterator[str]

_MOST_FEATURES, _MOST_CELLS, _MOST_ESTIMATORS = 12, 6, 10
_MOST_DRIVERS, _MOST_TRIALS = 5, 8


def print_summary(command: str, result: Result) -> None:
    """Print a command's result in words."""
    own = {key: value for key, value in result.items() if key != "tracking"}
    for line in (*_SUMMARIES.get(command, _plain)(own), *_tracking(result.get("tracking"))):
        # Names come from users' files, and must not steer the terminal.
        print("".join(letter if letter.isprintable() else "?" for letter in line))


def _tracking(found: Result | None) -> Lines:
    if found and not found["error"]:  # A warning has told of that.
        model = f"; the policy is {found['model_uri']}" if found["model_uri"] else ""
        version = f", registered as version {found['model_version']}" if found["model_version"] else ""
        yield f"Logged to MLflow as run {found['run_id']}{model}{version}"


def _plain(result: Result) -> Lines:
    for key, value in result.items():
        shown = listing(value) if isinstance(value, list) else _number(value)
        yield f"{key.replace('_', ' ')}: {shown}"


def _collect(result: Result) -> Lines:
    mean = f", with a mean return of {_number(result['mean_return'])}" if "mean_return" in result else ""
    yield f"{result['rows']:,} rows in {result['episodes']:,} episodes{mean}"


def _audit(result: Result) -> Lines:
    yield (
        f"{result['rows']:,} rows in {result['episodes']:,} episodes; {result['terminal_rows']:,} terminal; "
        f"reward sum {result['reward_sum']:,.10g}"
    )
    labels = {"train": "train", "select": "select", "eval": "eval"}
    labels |= {"quarantined": "set aside", "duplicate": "exact duplicates", "filtered": "filtered out"}
    counts = {label: result.get(f"{key}_rows") for key, label in labels.items()}
    if parts := [f"{count:,} {label}" for label, count in counts.items() if count]:
        yield f"Rows: {', '.join(parts)}"
    if result.get("quarantine"):
        yield f"The rows set aside are in {result['quarantine']}"
    yield from (f"note: {note}" for note in result["notes"])
    for problem in result["problems"]:
        yield f"{problem['severity']}: {problem['message']}"
        yield from _indented(map(example_line, problem["examples"]))
    if not result["problems"]:
        yield "The audit found no problem"


def _timeline(result: Result) -> Lines:
    if "error" not in result:
        yield from _audit(result)


def _prepare(result: Result) -> Lines:
    if "error" in result:  # The error already lists the faults.
        return
    yield from _audit(result)
    features = result["features"]
    yield from _feature_table(features[:_MOST_FEATURES])
    if len(features) > _MOST_FEATURES:
        yield f"and {len(features) - _MOST_FEATURES:,} more, which `timeloom features` lists"


def _features(result: Result) -> Lines:
    yield from _feature_table(result["features"])
    yield from _feature_table(result["action_features"], "action feature")
    if "written" in result:
        yield f"Wrote {len(result['written']):,} features"


def _feature_table(features: list[Result], title: str = "feature") -> Lines:
    if features:
        yield from _table([(title, "type", "why"), *((f["name"], f["type"], f["reason"]) for f in features)])


def _train(result: Result) -> Lines:
    if "error" in result:  # The error names the nearest limits.
        return
    from timeloom.rl.algorithms.registry import is_boosted

    rate = result["steps_per_second"]
    speed = f"{rate:,.{2 if 0 < rate < 10 else 0}f} a second on {result['device']}"
    speed += f", in {result['processes']} processes" if result.get("processes", 1) > 1 else ""
    effort = "" if is_boosted(result["algorithm"]) else f" {result['steps']:,} steps, {speed};"
    yield f"{result['algorithm']}:{effort} model {result['model_id']}"
    if choice := result.get("choice"):
        yield f"Kept {choice['chosen']}. {choice['reason']}"
        if rows := [(each["name"], _gain(each), f"{each['agreement']:.0%}") for each in choice["candidates"]]:
            yield from _table([("candidate", "gain on the select split", "takes the logged action"), *rows])
    if result["kept_step"] != result["steps"]:
        yield f"Kept the weights of step {result['kept_step']:,}, the best on the select split"
    if metrics := [f"{name.replace('_', ' ')} {_number(value)}" for name, value in result["metrics"].items()]:
        yield ", ".join(metrics)
    if limits := [_limit(each) for each in result.get("constraints", [])]:
        yield from _table([("constraint", "limit", "logger", "policy", "margin", "price"), *limits])
    for each in result.get("frontier", []):
        points = [(_number(x["cost"]), _interval(x), "chosen" * x["chosen"]) for x in each["points"]]
        logged = _number(each["logged"]["cost"]), _number(each["logged"]["value"]), "logger"
        yield from _table([(each["metric"], "value (95% interval)", ""), *points, logged])


def _limit(kept: Result) -> tuple[str, ...]:
    figures = (_number(kept[key]) for key in ("limit", "logged", "value", "margin", "price"))
    return f"{kept['metric']}.{kept['rule']}", *figures


def _tune(result: Result) -> Lines:
    trials, best = result.get("trials", []), result.get("best")
    if best is None:  # The error says why.
        return
    states = [each["state"] for each in trials]
    yield f"Trials: {', '.join(f'{states.count(state):,} {state}' for state in sorted(set(states)))}"
    scored = [each for each in trials[1:] if each["state"] == "complete" and each["score"] is not None]
    shown = [trials[0], *sorted(scored, key=lambda each: -each["score"])][:_MOST_TRIALS]
    rows = [
        (
            f"{each['number']}: {each['algorithm'] if each['settings'] else 'the default'}",
            _number(each["score"]),
            _interval(each["difference"]) if each["difference"] else "",
        )
        for each in shown
    ]
    yield from _table([("trial", "score on the select split", "difference from the default"), *rows])
    yield f"Kept {'trial ' + str(best['number']) if best['settings'] else 'the default'}. {best['reason']}"
    if best["settings"]:
        yield f"Its settings: {', '.join(f'{key}={value}' for key, value in best['settings'].items())}"
    yield from _train(result)
    yield f"The trials, and which settings mattered: {result['page']}"


def _gain(candidate: Result) -> str:
    is_known = None not in (candidate["lower"], candidate["upper"])
    return _interval(candidate | {"value": candidate["gain"]}) if is_known else "unknown"


def _evaluate(report: Result) -> Lines:
    from timeloom.rl.report import wording
    from timeloom.rl.report.schema import Report

    stored = Report.model_validate(report)
    yield f"Verdict: {stored.verdict}"
    yield " ".join(wording.plain_verdict(stored)).rstrip()
    yield from filter(None, [stored.segment_warning, stored.caution, *wording.further_reasons(stored)])
    references = [
        (name, _interval(dict(each.difference)) if each.difference else "unknown", each.verdict)
        for name, each in wording.named_references(stored).items()
    ]
    if references:
        yield from _table([("compared with", "difference (95% interval)", "verdict"), *references])
    if stored.drivers:
        yield f"Its choice depends most on {listing(each.feature for each in stored.drivers[:_MOST_DRIVERS])}"
    segments = [
        (
            each.rule,
            f"{each.share:.0%}",
            ", ".join(f"{name} {share:.0%}" for name, share in wording.main_actions(each.actions)[:2]),
            _interval(dict(each.difference)) if each.difference else "unknown",
        )
        for each in stored.segments
    ]
    if len(segments) > 1:
        yield from _table([("segment", "episodes", "takes", "difference (joint 95% intervals)"), *segments])
    if stored.experiment and stored.experiment.units_per_arm:
        yield from filter(None, [wording.experiment(stored)])
    if report["candidates"]:
        ranked = [(each["model"], _number(each["score"])) for each in report["candidates"]]
        yield from _table([("model (the first is evaluated)", "score on the select split"), *ranked])
    horizon = f"a horizon of {report['horizon']:,}" if report["horizon"] else "no horizon"
    yield f"Returns of {report['episodes']:,} episodes, with gamma {report['gamma']:g} and {horizon}:"
    estimates = report["estimates"]
    reliable = [(name, _interval(one)) for name, one in estimates.items() if one["reliable"]]
    yield from _table([("estimator", "value (95% interval)"), *reliable]) if reliable else ()
    if unreliable := [name for name, one in estimates.items() if not one["reliable"]]:
        yield f"Unreliable here, for reasons that the report gives: {listing(unreliable, most=20)}"
    for name, metric in report["metrics"].items():
        change = metric["difference"]
        yield f"Change in {name}: {_interval(change) if change else 'no reliable estimate'}"


def _rollout(result: Result) -> Lines:
    plain = _with_error(result["mean_return"], result["stderr"])
    yield f"Mean return {plain} in {result['episodes']:,} episodes; discounted {_discounted(result)}"


def _export(result: Result) -> Lines:
    if result["published"]:
        yield f"Wrote model {result['model_id']} to {result['output']} ({result['bytes']:,} bytes)"
        yield from result["notes"]
    else:
        yield "Refused by the gate"


def _predict(result: Result) -> Lines:
    if "error" not in result:
        yield f"{result['rows']:,} rows, by model {result['model_id']}"
        if result["quarantine"]:
            yield f"{result['quarantined_rows']:,} rows were set aside in {result['quarantine']}"
        yield from (f"note: {note}" for note in result["notes"])


def _study(result: Result) -> Lines:
    for cell in result["cells"][:_MOST_CELLS]:
        where = "".join(f"{key} {value}; " for key, value in cell["settings"].items())
        yield f"{where}true value {_number(cell['truth'])}; logging policy {_number(cell['logging_value'])}"
        rows = [
            (name, *(_number(errors[key]) for key in ("relative_mse", "bias", "variance")))
            for name, errors in list(cell["estimators"].items())[:_MOST_ESTIMATORS]
        ]
        yield from _indented(_table([("estimator", "relative MSE", "bias", "variance"), *rows]))
    for failure in result["failures"]:
        yield f"{failure['estimator']} failed in {failure['runs']:,} runs: {failure['error']}"
    resumed = f", {result['resumed_runs']:,} of them done earlier" if result["resumed_runs"] else ""
    yield f"{result['runs']:,} runs{resumed}. Every setting and estimator is in {result['page']}"


def _loop(result: Result) -> Lines:
    published = f"model {found}" if (found := result["published_before"]) else "no model"
    yield f"The days from {result['from_ds']} to {result['to_ds']}; {published} is published"


def _run(results: Result) -> Lines:
    for stage, result in results.items():
        if stage == "error" or "error" in result:  # The message says what there is to say.
            continue
        yield f"{stage}{' (unchanged, skipped)' if result.get('skipped') else ''}"
        why = result.get("unmonitored")
        yield from _indented([f"Nothing is monitored: {why}"] if why else _SUMMARIES[stage](result))
    truth, report = results.get("rollout", {}), results.get("evaluate", {})
    if "mean_return" in truth and (other := _discounting_mismatch(truth, report)):
        yield f"The rollout has another {other} than the report, so their values cannot be compared"
    elif "mean_return" in truth:
        headline = report["headline"]
        estimate = f"{_interval(headline)}, by {headline['estimator']}" if headline else "none is reliable"
        if not headline:
            from timeloom.rl.cpe.estimators.registry import ESTIMATORS

            models = [
                name for name, each in ESTIMATORS.items() if each.rests_on == "model" and each.headline_rank
            ]
            if name := next((name for name in models if name in report["estimates"]), None):
                estimate += f"; {name} gives {_interval(report['estimates'][name])}"
        yield ""
        values = {
            "Logged policy": _interval(report["estimates"]["logged"]),
            "New policy, estimated from logs": estimate,
            "New policy, true value": _discounted(truth),
        }
        yield from _table(values.items())


def _discounting_mismatch(truth: Result, report: Result) -> str:
    """The settings of discounting in which a rollout and a report differ, in words. Empty if none.

    A report without a horizon covers whole episodes, as a rollout does by default.
    """
    truth = truth | {"horizon": truth["horizon"] and math.ceil(truth["horizon"])}  # In whole time units.
    keys = ("gamma", "time_unit", "horizon") if report["horizon"] else ("gamma", "time_unit")
    return " and ".join(key.replace("_", " ") for key in keys if truth[key] != report[key])


def _discounted(rollout: Result) -> str:
    return _with_error(rollout["mean_discounted_return"], rollout["discounted_stderr"])


def _indented(lines: Iterable[str]) -> Lines:
    return (f"  {line}" for line in lines)


def _table(rows: Iterable[tuple[str, ...]]) -> Lines:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _interval(estimate: Result) -> str:
    return f"{_number(estimate['value'])} ({_number(estimate['lower'])} to {_number(estimate['upper'])})"


def _with_error(value: float, error: float | None) -> str:
    return _number(value) if error is None else f"{_number(value)} (standard error {round(error, 12):.2g})"


def _number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else "unknown" if value is None else str(value)


_SUMMARIES: dict[str, Callable[[Result], Iterable[str]]] = {
    "run": _run,
    "collect": _collect,
    "sample": _collect,
    "import-minari": _collect,
    "join": join.summary,
    "loop": _loop,
    "validate": _audit,
    "timeline": _timeline,
    "redistribute": _timeline,
    "prepare": _prepare,
    "features": _features,
    "train": _train,
    "tune": _tune,
    "evaluate": _evaluate,
    "rollout": _rollout,
    "export": _export,
    "publish": _export,
    "predict": _predict,
    "monitor": monitor.summary,
    "study": _study,
    "scripts": lambda result: [result["folder"]],
}
