"""`run`: every stage, from one config."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import gymnasium

from timeloom import rl
from timeloom.jobs.playing import collect_with_model, rollout_model
from timeloom.jobs.run_config import RunConfig, load_config
from timeloom.jobs.run_ledger import Ledger, Result, fingerprint
from timeloom.pipeline import spark
from timeloom.pipeline.artifacts import read_manifest
from timeloom.pipeline.dataset import DatasetManifest
from timeloom.pipeline.schema import TimelineManifest
from timeloom.pipeline.storage import Location, PathLike
from timeloom.rl.cpe.report import Report
from timeloom.rl.model_files import ModelManifest
from timeloom.rl.training.checkpoints import CHECKPOINT, WORKSHOP


def run(
    config: PathLike | Mapping[str, Any], output: PathLike, *, overwrite: bool = False, **settings: Any
) -> dict[str, Result]:
    """Go from a log or an environment to a model and its report, and return each stage's result by name.

    `config` is a YAML file, a built-in name or a mapping; `settings` are laid over it. See `RunConfig`.
    A stage whose inputs provably did not change is skipped. Replacing any other's output needs `overwrite`.
    """
    chosen, folder = load_config(config, settings), Location.of(output)
    ledger = Ledger(folder, overwrite)
    timeline, dataset, model, report = (folder / name for name in ("timeline", "dataset", "model", "report"))
    results: dict[str, Result] = {}
    if chosen.collect:
        results["collect"] = _collect(chosen, ledger, timeline)
    elif chosen.timeline:
        results["timeline"] = _timeline(chosen, ledger, timeline)
    results["prepare"] = _prepare(chosen, ledger, timeline.url if results else str(chosen.input), dataset)
    results["train"] = _train(chosen, ledger, dataset, model)
    results["evaluate"] = _evaluate(chosen, ledger, dataset, model, report)
    if chosen.rollout:
        results["rollout"] = _rollout(chosen, model, results["evaluate"])
    if chosen.publish:
        gate = {"require": report.url, "guardrails": {}, "overwrite": True}  # The report has the guardrails.
        try:
            results["publish"] = rl.export(model.url, **chosen.publish.model_dump(exclude_unset=True) | gate)
        except rl.RefusedError as error:
            error.result = results | {"publish": error.result}
            raise
    return results


def _collect(config: RunConfig, ledger: Ledger, output: Location) -> Result:
    settings = config.stage("collect")
    entry = getattr(gymnasium.registry.get(settings["env"]), "entry_point", None)
    # Only the code of Gymnasium's own environments is pinned down by a version.
    code = version("gymnasium") if str(entry).startswith("gymnasium.") else None
    inputs = [settings, code, fingerprint(settings.get("policy"))]

    def work(_: bool) -> Result:
        return collect_with_model(output=output.url, overwrite=True, **settings)

    return ledger.stage("collect", output, TimelineManifest, inputs, work)


def _timeline(config: RunConfig, ledger: Ledger, output: Location) -> Result:
    settings, source = config.stage("timeline"), str(config.input)

    def work(_: bool) -> Result:
        return spark.timeline(source, output.url, overwrite=True, **settings)

    return ledger.stage("timeline", output, TimelineManifest, [settings, fingerprint(source)], work)


def _prepare(config: RunConfig, ledger: Ledger, source: str, output: Location) -> Result:
    settings, features = config.stage("prepare"), config.prepare.normalization
    files = (source, features.reagent_file, features.reagent_action_file)

    def work(_: bool) -> Result:
        return spark.prepare(source, output.url, overwrite=True, **settings)

    return ledger.stage("prepare", output, DatasetManifest, [settings, *map(fingerprint, files)], work)


def _train(config: RunConfig, ledger: Ledger, dataset: Location, output: Location) -> Result:
    settings = config.stage("train")
    code = None if settings.get("network", {}).get("module") else version("torch")
    dataset_id = read_manifest(dataset, DatasetManifest).dataset_id
    inputs = [settings, code, dataset_id, fingerprint(settings.get("warm_start"))]

    def work(was_interrupted: bool) -> Result:
        resume = was_interrupted and (output / WORKSHOP / CHECKPOINT).exists()
        return rl.train(dataset.url, output.url, overwrite=not resume, resume=resume, **settings)

    return ledger.stage("train", output, ModelManifest, inputs, work)


def _evaluate(
    config: RunConfig, ledger: Ledger, dataset: Location, model: Location, output: Location
) -> Result:
    settings = config.stage("evaluate")
    baseline = None if config.evaluate.baseline == "logged" else config.evaluate.baseline
    inputs = [
        settings,
        read_manifest(dataset, DatasetManifest).dataset_id,
        *map(fingerprint, (model, baseline)),
    ]

    def work(_: bool) -> Result:
        return rl.evaluate(dataset.url, model.url, output.url, overwrite=True, **settings)

    return ledger.stage("evaluate", output, Report, inputs, work)


def _rollout(config: RunConfig, model: Location, report: Result) -> Result:
    """By default it measures what the report estimates."""
    same = {key: report[key] for key in ("gamma", "horizon", "time_unit")}
    if config.collect and config.rollout and config.rollout.env in (None, config.collect.env):
        same |= {"env": config.collect.env, "env_args": config.collect.env_args}
    given = {key: value for key, value in config.stage("rollout").items() if value is not None}
    return rollout_model(model=model.url, **same | given)
