"""`run`: every stage, from one config."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

import gymnasium

from timeloom import jobs, pipeline, rl
from timeloom.jobs.config.inputs import named_inputs
from timeloom.jobs.runs.cache import Result, StageCache, fingerprint
from timeloom.jobs.runs.config import RunConfig, load_config
from timeloom.jobs.runs.folders import RunFolders
from timeloom.jobs.runs.joining import join_stage, with_joined_columns
from timeloom.jobs.runs.loop import Turn, taking_turn
from timeloom.jobs.runs.outputs import check_outputs
from timeloom.jobs.stages.collect import collect_with_model
from timeloom.jobs.stages.tune import read_space, tune
from timeloom.pipeline import spark
from timeloom.pipeline.errors import DataError, TimeloomError
from timeloom.pipeline.formats.dataset import Dataset, DatasetManifest
from timeloom.pipeline.formats.schema import TimelineManifest
from timeloom.pipeline.lakes.pins import pinned_versions
from timeloom.pipeline.progress import log
from timeloom.pipeline.storage.artifacts import read_manifest, reserved
from timeloom.pipeline.storage.kinds import RUN
from timeloom.pipeline.storage.location import Location, PathLike
from timeloom.rl.cpe.data_checks import check_actions
from timeloom.rl.cpe.policies.loading import form_of, is_stored
from timeloom.rl.cpe.settings import SparkScoringSettings
from timeloom.rl.models.files import ModelManifest
from timeloom.rl.monitoring.alerts import AlertError, raise_alerts
from timeloom.rl.report.schema import Report
from timeloom.rl.tracking.commands import record_settings, record_stage, tracked
from timeloom.rl.training.run_directory.checkpoints import CHECKPOINT, RUN_DIRECTORY, latest_checkpoint

Stage = Callable[[dict[str, Result]], Result]

_HELD = (
    "Nothing was trained on this log, and the published policy stays. If the change is meant, run with "
    "--set 'loop.hold_on=[]' until a model is published, or list the feature in monitor.ignore."
)


@tracked("run")
def run(
    config: PathLike | Mapping[str, Any], output: PathLike, *, overwrite: bool = False, **settings: Any
) -> dict[str, Result]:
    """Go from a log or an environment to a model and its report, and return each stage's result by name.

    `config` is a YAML file, a built-in name or a mapping; `settings` are laid over it. See `RunConfig`.
    A stage whose inputs provably did not change is skipped. Replacing any other's output needs `overwrite`.
    If a stage fails, the error's `result` has the results up to it. If `monitor` has alerts, that error is
    an `AlertError`.
    """
    checked, folder = load_config(config, settings), Location.of(output)
    record_settings(checked)
    folders, given = RunFolders.under(folder), checked.model_dump(exclude_unset=True)
    with reserved(folder, RUN.manifest, [checked.input, *named_inputs(given.get("join"))]):
        cache = StageCache(folder, overwrite)
        check_outputs(checked, folders)
        with taking_turn(checked, folders) as turn, pinned_versions():
            return _run_stages(_stages(checked, cache, folders, turn), folders, turn)


def _stages(config: RunConfig, cache: StageCache, folders: RunFolders, turn: Turn | None) -> dict[str, Stage]:
    """Each stage, in order, as a function of the earlier ones' results."""
    joined, timeline, dataset, monitor, model, report = folders
    evaluate, publish = partial(_evaluate, config, cache, dataset, model, report), partial(_publish, config)
    stages: dict[str, Stage] = {
        "loop": lambda _: turn.described() if turn else {},
        "collect": lambda _: _collect(config, cache, timeline),
        "join": lambda _: join_stage(config, cache, joined),
        "timeline": lambda _: _timeline(config, cache, folders),
        "prepare": lambda _: _prepare(config, cache, folders),
        "monitor": lambda _: turn.monitor() if turn else _monitor(config, dataset, monitor),
        "train": lambda _: _train(config, cache, dataset, model),
        "tune": lambda _: _tune(config, cache, dataset, model),
        "evaluate": lambda _: turn.evaluate(evaluate) if turn else evaluate(None),
        "rollout": lambda results: _rollout(config, model, results["evaluate"]),
        "publish": lambda _: turn.publish(publish) if turn else publish(model, report),
    }
    return {name: stage for name, stage in stages.items() if config.has_stage(name)}


def _run_stages(stages: dict[str, Stage], folders: RunFolders, turn: Turn | None) -> dict[str, Result]:
    results: dict[str, Result] = {}
    outputs = dict.fromkeys(("train", "tune"), folders.model) | {"monitor": folders.monitor}
    outputs["evaluate"] = folders.report
    for name, stage in stages.items():
        try:
            results[name] = stage(results)
            if name == "evaluate" and turn:
                outputs[name] = turn.report
        except TimeloomError as error:
            results[name] = error.result | {"error": str(error)}
            error.result = results
            if isinstance(error, rl.RefusedError):  # An alert is the more urgent news.
                _raise_alerts(results, f"Besides, {error}")
            raise
        finally:
            if name in results:
                record_stage(name, results[name], outputs.get(name), f"{name}.")
        if name == "join" and turn and (lost := turn.lost_outcomes(results[name])):
            raise AlertError("\n".join([*lost, _HELD]), results)
        if name == "monitor" and turn and turn.holds(results[name]):
            _raise_alerts(results, _HELD)
    _raise_alerts(results)
    return results


def _raise_alerts(results: dict[str, Result], *further: str) -> None:
    try:
        if "monitor" in results:
            raise_alerts(results["monitor"])
    except AlertError as error:
        raise AlertError("\n".join([str(error), *further]), results) from None


def _collect(config: RunConfig, cache: StageCache, output: Location) -> Result:
    settings = config.stage("collect")
    entry = getattr(gymnasium.registry.get(settings["env"]), "entry_point", None)
    # Only the code of Gymnasium's own environments is pinned down by a version.
    code = version("gymnasium") if str(entry).startswith("gymnasium.") else None
    inputs = [settings, code, fingerprint(settings.get("policy"))]

    def work(_: bool) -> Result:
        return collect_with_model(output=output.url, overwrite=True, **settings)

    return cache.stage("collect", output, TimelineManifest, inputs, work)


def _timeline(config: RunConfig, cache: StageCache, folders: RunFolders) -> Result:
    source, settings, digest = _log(config, "timeline", folders)

    def work(_: bool) -> Result:
        return spark.timeline(source, folders.timeline.url, overwrite=True, **settings)

    return cache.stage("timeline", folders.timeline, TimelineManifest, [settings, digest], work)


def _prepare(config: RunConfig, cache: StageCache, folders: RunFolders) -> Result:
    output, features = folders.dataset, config.prepare.normalization
    if config.collect or config.timeline:
        source, settings = folders.timeline.url, config.stage("prepare")
        digest = fingerprint(source)
    else:
        source, settings, digest = _log(config, "prepare", folders)

    def work(_: bool) -> Result:
        has_dates = bool(settings.get("from_ds") or settings.get("to_ds"))
        return spark.prepare(source, output.url, overwrite=True, update=has_dates, **settings)

    files = (features.reagent_file, features.reagent_action_file)
    inputs = [settings, digest, *(fingerprint(file, output.parent) for file in files)]
    result = cache.stage("prepare", output, DatasetManifest, inputs, work)
    if config.has_stage("evaluate"):  # Now, rather than after the training.
        check_actions(Dataset.open(output.url), config.evaluate.max_actions, "evaluate.max_actions")
    return result


def _log(config: RunConfig, reader: str, folders: RunFolders) -> tuple[str, dict[str, Any], str | None]:
    """The log, the settings of its `reader`, and its digest. A loop reads too little of it to hash it all."""
    source, settings = config.input or folders.log.url, config.stage(reader)
    if config.join:
        settings = with_joined_columns(settings, config, folders.log)
    digest = None if config.loop else fingerprint(source, folders.log.parent, settings.get("options"))
    return source, settings, digest


def _monitor(config: RunConfig, dataset: Location, output: Location) -> Result:
    settings = config.stage("monitor")
    return rl.monitor(dataset.url, settings.pop("model"), output.url, overwrite=True, **settings)


def _train(config: RunConfig, cache: StageCache, dataset: Location, output: Location) -> Result:
    settings = config.stage("train")
    inputs, checkpoint = _training_inputs(settings, dataset), output / RUN_DIRECTORY / CHECKPOINT

    def work(was_interrupted: bool) -> Result:
        resume = was_interrupted and checkpoint.exists() and _can_resume(output)
        try:
            return rl.train(dataset.url, output.url, overwrite=not resume, resume=resume, **settings)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("training was stopped. Give the same command again to go on.") from None

    return cache.stage("train", output, ModelManifest, inputs, work, checkpoint)


def _tune(config: RunConfig, cache: StageCache, dataset: Location, output: Location) -> Result:
    settings = config.stage("tune")
    space = read_space(settings.get("space"))
    deciding = {key: settings[key] for key in settings.keys() - {"workers", "master", "conf"}}
    has_own_code = any(word in str(space) for word in ("module", "reward_function", "reward_models"))
    inputs = [*_training_inputs(deciding, dataset), None if has_own_code else space or {}]

    def work(_: bool) -> Result:  # It keeps the trials of an interrupted search.
        return tune(dataset.url, output.url, overwrite=True, **settings)

    return cache.stage("tune", output, ModelManifest, inputs, work)


def _training_inputs(settings: dict[str, Any], dataset: Location) -> list[Any]:
    named = (settings.get("network", {}).get("module"), settings.get("reward_function"))
    # No version pins down the user's own code.
    code = None if any(name and not name.startswith("timeloom.") for name in named) else version("torch")
    dataset_id = read_manifest(dataset, DatasetManifest).dataset_id
    inputs = [settings, code, dataset_id, fingerprint(settings.get("warm_start"))]
    inputs += [fingerprint(term["path"]) for _, term in sorted(settings.get("reward_models", {}).items())]
    return inputs


def _can_resume(model: Location) -> bool:
    try:
        return latest_checkpoint(model) is not None
    except DataError:
        log.warning("The checkpoint in %s cannot be read, so training starts from the beginning", model)
        return False


def _evaluate(
    config: RunConfig,
    cache: StageCache,
    dataset: Location,
    model: Location,
    output: Location,
    published: str | None,
) -> Result:
    settings = config.stage("evaluate")
    if published:
        settings["baseline"] = published
    given = settings.pop("model", None) or model.url
    policies = [*([given] if isinstance(given, str) else given), published or config.evaluate.baseline]
    dataset_id = read_manifest(dataset, DatasetManifest).dataset_id
    where = {key: settings.pop(key) for key in SparkScoringSettings.model_fields if key in settings}
    inputs = [settings, dataset_id, *map(_policy_digest, policies)]

    def work(_: bool) -> Result:
        if config.evaluate.spark_tasks:
            return jobs.evaluate_on_spark(dataset.url, given, output.url, overwrite=True, **where, **settings)
        return rl.evaluate(dataset.url, given, output.url, overwrite=True, **settings)

    return cache.stage("evaluate", output, Report, inputs, work)


def _policy_digest(policy: str) -> str | None:
    """None for a function: no version pins down the user's own code."""
    if policy == "logged":
        return ""
    if is_stored(policy):
        return fingerprint(policy)
    return policy if form_of(policy) == "constant" else None


def _rollout(config: RunConfig, model: Location, report: Result) -> Result:
    """Measure the model's true value, by default with the report's discount, horizon and time unit."""
    same = {key: report[key] for key in ("gamma", "horizon", "time_unit")}
    if config.collect and config.rollout and config.rollout.env in (None, config.collect.env):
        same |= {"env": config.collect.env, "env_args": config.collect.env_args}
    given = {key: value for key, value in config.stage("rollout").items() if value is not None}
    return pipeline.rollout(policy=rl.load_policy(model.url, **config.exploration), **same | given)


def _publish(config: RunConfig, model: Location, report: Location) -> Result:
    assert config.publish
    settings = config.publish.model_dump(exclude_unset=True)
    settings["policy"] = config.exploration
    settings.update(require=report.url, guardrails={}, overwrite=True)  # The report has the guardrails.
    return rl.export(model.url, **settings)
