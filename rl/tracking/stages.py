"""What each stage adds to a run's record, from its result and its output folder."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from timeloom.pipeline.storage.kinds import MODEL, MONITORING, REPORT, TUNED_MODEL
from timeloom.pipeline.storage.location import Location
from timeloom.rl.tracking.record import RunRecord

Result = Mapping[str, Any]
Settings = Mapping[str, Any]

_FINDINGS = ("headline", "baseline", "difference")
_MOST_POINTS = 1000
"""Of a curve. The tracker takes a request for each thousand."""


def add_stage(record: RunRecord, stage: str, result: Result, output: Location | None) -> Settings:
    """Add a finished stage. Returns the settings that it used, defaults included, if it stores them."""
    return _STAGES.get(stage, _counts)(record, stage, result, output)


def _counts(record: RunRecord, stage: str, result: Result, _: Location | None) -> Settings:
    record.add_figures(stage, {key: value for key, value in result.items() if type(value) in (int, float)})
    return {}


def _train(record: RunRecord, _: str, result: Result, output: Location | None) -> Settings:
    assert output
    manifest = json.loads((output / MODEL.manifest).read())
    record.add_tags(**{key: manifest[key] for key in ("model_id", "dataset_id", "algorithm")})
    record.add_figures("train", {key: result.get(key) for key in ("steps", "kept_step", "steps_per_second")})
    curves: dict[str, list[tuple[int, float, float]]] = {}
    for entry in map(json.loads, (output / MODEL.files[0]).read().splitlines()):
        step, at = int(entry.pop("step")), entry.pop("time")
        for name, value in entry.items():
            curves.setdefault(name, []).append((step, at, value))
    for name, curve in curves.items():
        for step, at, value in curve[:: -1 - (len(curve) - 1) // _MOST_POINTS][::-1]:  # The last one stays.
            record.add_figures("train", {name: value}, step, at)
    return dict(manifest["config"], policy=manifest["policy"])


def _tune(record: RunRecord, stage: str, result: Result, output: Location | None) -> Settings:
    """The trials are one curve, by their number, and the rest is the winner's."""
    assert output
    for trial in result["trials"]:
        record.add_figures(stage, {"score": trial["score"]}, trial["number"])
    best = result["best"]
    record.add_figures(stage, {"best_trial": best["number"], "best_score": best["score"]})
    findings, page = TUNED_MODEL.files[-2:]
    record.add_json(findings, json.loads((output / findings).read()))
    record.add_page(page, (output / page).read())
    return _train(record, stage, result, output)


def _evaluate(record: RunRecord, stage: str, report: Result, output: Location | None) -> Settings:
    record.add_tags(**{key: report[key] for key in ("verdict", "model_id", "dataset_id", "caution")})
    record.add_tags(baseline=(report["difference"] or {}).get("baseline"))
    metrics = {name: {key: each[key] for key in _FINDINGS} for name, each in report["metrics"].items()}
    record.add_figures(stage, {key: report[key] for key in (*_FINDINGS, "episodes", "rows")})
    record.add_figures(stage, {"metrics": metrics})
    record.add_json(REPORT.manifest, report)
    if output:
        record.add_page(REPORT.files[0], (output / REPORT.files[0]).read())
    return dict(report["config"], gamma=report["gamma"], horizon=report["horizon"])


def _export(record: RunRecord, _: str, result: Result, __: Location | None) -> Settings:
    record.add_tags(model_id=result["model_id"], published=json.dumps(result["published"]))
    return {"policy": result.get("policy")}


def _monitor(record: RunRecord, stage: str, result: Result, output: Location | None) -> Settings:
    record.add_figures(stage, {"alerts": len(result["alerts"])})
    if output and "drift" in result:
        record.add_json(MONITORING.manifest, result)
        record.add_page(MONITORING.files[0], (output / MONITORING.files[0]).read())
    return {}


_STAGES: dict[str, Callable[[RunRecord, str, Result, Location | None], Settings]] = {
    "train": _train,
    "tune": _tune,
    "evaluate": _evaluate,
    "export": _export,
    "publish": _export,
    "monitor": _monitor,
}
