"""`run`: every stage, from one config."""

from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

import gymnasium

from timeloom import pipeline, rl
from timeloom.jobs.config.inputs import named_inputs
from timeloom.jobs.runs.cache import Result, StageCache, fingerprint
from timeloom.jobs.runs.config import RunConfig, load_config
from timeloom.jobs.stages.collect import collect_with_model
from timeloom.jobs.stages.tune import read_space, tune
from timeloom.pipeline import spark
from timeloom.pipeline.errors import DataError, TimeloomError, UsageError
from timeloom.pipeline.formats.dataset import DatasetManifest
from timeloom.pipeline.formats.schema import TimelineManifest
from timeloom.pipeline.progress import log
from timeloom.pipeline.storage.artifacts import Manifest, check_output, read_manifest, reserved
from timeloom.pipeline.storage.kinds import RUN, RUN_FOLDERS
from timeloom.pipeline.storage.location import Location, PathLike
from timeloom.pipeline.storage.overlap import below, check_apart
from timeloom.rl.cpe.policies.loading import form_of, is_stored
from timeloom.rl.models.files import ModelManifest
from timeloom.rl.report.schema import Report
from timeloom.rl.tracking.commands import record_settings, record_stage, tracked
from timeloom.rl.training.run_directory.checkpoints import CHECKPOINT, RUN_DIRECTORY, latest_checkpoint
from timeloom.rl.training.run_directory.directory import check_model_output


@tracked("run")
def run(
    config: PathLike | Mapping[str, Any], output: PathLike, *, overwrite: bool = False, **settings: Any
) -> dict[str, Result]:
    """Go from a log or an environment to a model and its report, and return each stage's result by name.

    `config` is a YAML file, a built-in name or a mapping; `settings` are laid over it. See `RunConfig`.
    A stage whose inputs provably did not change is skipped. Replacing any other's output needs `overwrite`.
    If a stage fails, the error's `result` has the results up to it.
    """
    checked, folder = load_config(config, settings), Location.of(output)
    record_settings(checked)
    with reserved(folder, RUN.manifest, [checked.input]):
        cache = StageCache(folder, overwrite)
        _check_outputs(checked, folder)
        return _run_stages(checked, cache, folder)


def _check_outputs(config: RunConfig, folder: Location) -> None:
    """Refuse at the start what a later stage would refuse to write."""
    timeline, dataset, model, report = (folder / name for name in RUN_FOLDERS)
    makes_timeline = bool(config.collect or config.timeline)
    outputs: list[tuple[Location, type[Manifest]]] = [(dataset, DatasetManifest)]
    outputs += [(model, ModelManifest)] if (makes_model := not config.evaluate.model) else []
    outputs += [(timeline, TimelineManifest)] if makes_timeline else []
    outputs += [(report, Report)] if config.has_stage("evaluate") else []
    given = config.model_dump(exclude_unset=True)
    baselines = named_inputs(given, ("baseline",))
    if makes_model and any(below(each, model) == () for each in baselines):
        raise UsageError(
            f"the baseline {model} is the model that this run replaces. Copy it elsewhere and give the copy, "
            "or give the run another output."
        )
    for output, manifest in outputs:
        # The run's previous model may collect and be the warm start: it is read before it is replaced.
        inputs = [each for each in named_inputs(given) if below(each, model) != () or each == config.input]
        check_apart(output, inputs, manifest.file_name)
        if manifest is ModelManifest:
            check_model_output(output, overwrite=True, resume=False)
        else:
            check_output(output, manifest, overwrite=True)
    if config.publish:
        check_apart(config.publish.output, named_inputs(given))


def _run_stages(config: RunConfig, cache: StageCache, folder: Location) -> dict[str, Result]:
    timeline, dataset, model, report = (folder / name for name in RUN_FOLDERS)
    results: dict[str, Result] = {}
    source = timeline.url if config.collect or config.timeline else str(config.input)
    stages: dict[str, Callable[[], Result]] = {
        "collect": lambda: _collect(config, cache, timeline),
        "timeline": lambda: _timeline(config, cache, timeline),
        "prepare": lambda: _prepare(config, cache, source, dataset),
        "train": lambda: _train(config, cache, dataset, model),
        "tune": lambda: _tune(config, cache, dataset, model),
        "evaluate": lambda: _evaluate(config, cache, dataset, model, report),
        "rollout": lambda: _rollout(config, model, results["evaluate"]),
        "publish": lambda: _publish(config, model, report),
    }
    outputs = {"train": model, "tune": model, "evaluate": report}
    for name in filter(config.has_stage, stages):
        try:
            results[name] = stages[name]()
        except TimeloomError as error:
            results[name] = error.result | {"error": str(error)}
            error.result = results
            raise
        finally:
            if name in results:
                record_stage(name, results[name], outputs.get(name), f"{name}.")
    return results


def _collect(config: RunConfig, cache: StageCache, output: Location) -> Result:
    settings = config.stage("collect")
    entry = getattr(gymnasium.registry.get(settings["env"]), "entry_point", None)
    # Only the code of Gymnasium's own environments is pinned down by a version.
    code = version("gymnasium") if str(entry).startswith("gymnasium.") else None
    inputs = [settings, code, fingerprint(settings.get("policy"))]

    def work(_: bool) -> Result:
        return collect_with_model(output=output.url, overwrite=True, **settings)

    return cache.stage("collect", output, TimelineManifest, inputs, work)


def _timeline(config: RunConfig, cache: StageCache, output: Location) -> Result:
    settings, source = config.stage("timeline"), str(config.input)

    def work(_: bool) -> Result:
        return spark.timeline(source, output.url, overwrite=True, **settings)

    inputs = [settings, fingerprint(source, output.parent)]
    return cache.stage("timeline", output, TimelineManifest, inputs, work)


def _prepare(config: RunConfig, cache: StageCache, source: str, output: Location) -> Result:
    settings, features = config.stage("prepare"), config.prepare.normalization
    files = (source, features.reagent_file, features.reagent_action_file)

    def work(_: bool) -> Result:
        return spark.prepare(source, output.url, overwrite=True, **settings)

    inputs = [settings, *(fingerprint(file, output.parent) for file in files)]
    return cache.stage("prepare", output, DatasetManifest, inputs, work)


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
    config: RunConfig, cache: StageCache, dataset: Location, model: Location, output: Location
) -> Result:
    settings = config.stage("evaluate")
    given = settings.pop("model", None) or model.url
    policies = [*([given] if isinstance(given, str) else given), config.evaluate.baseline]
    dataset_id = read_manifest(dataset, DatasetManifest).dataset_id
    inputs = [settings, dataset_id, *map(_policy_digest, policies)]

    def work(_: bool) -> Result:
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
