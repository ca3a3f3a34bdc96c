"""From a command's flags to the public function that does its work."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from timeloom import jobs, pipeline, rl
from timeloom.jobs.cli.monitor import run_monitor
from timeloom.jobs.cli.summaries import Result
from timeloom.jobs.config.yaml_text import parse_assignments
from timeloom.jobs.stages.collect import collect_with_model, rollout_model
from timeloom.pipeline import spark
from timeloom.pipeline.errors import DataError, UsageError
from timeloom.pipeline.progress import log
from timeloom.pipeline.settings import merged

_PYTHON_ONLY = {"spark", "to", "on_metrics", "source"}
"""Parameters of the public functions that no flag is named after. `--set` must not reach them."""
_RENAMED = {"rollout": {"policy"}, "export-minari": {"timeline", "dataset_id"}}
"""The same for names that are a flag or a setting of some other command."""
_FLAGS_ONLY = {"overwrite", "resume", "update", "data", "output"}
"""Flags that `--set` may not give: no settings class checks them, and the text "no" would count as true."""
_ON_SPARK = {"spark_tasks", "master", "conf"}
_COLUMN_LISTS = ("features", "action_features", "metric_columns", "id_lists", "categorical")
_OF_A_JOIN = ("decisions", "outcomes", "snapshots", "key", "value", "event")
_NEVER_REPLACED = {"input", "model", "scores", *_OF_A_JOIN, *_COLUMN_LISTS}


def run_command(command: str, flags: dict[str, Any]) -> Result:
    """Merge a command's flags with its `--set` assignments, and call its function."""
    for name in flags.keys() & {"map", "conf"}:
        flags[name] = _pairs(name, flags[name])
    layers = parse_assignments(flags.pop("set", []))
    _check_repeats([*layers, flags])
    assigned = merged(*layers)
    for name in assigned.keys() & _FLAGS_ONLY:
        raise UsageError(f'"{name}" is not a setting. Give the flag --{name}, or leave it out.')
    values = merged(assigned, flags)
    for name in values.keys() & (_PYTHON_ONLY | _RENAMED.get(command, set())):
        raise UsageError(f'unknown setting "{name}"')
    return _COMMANDS[command](**values)


def _check_repeats(layers: list[dict[str, Any]]) -> None:
    """Warn of a setting that is given twice. For inputs and columns, which would be lost, it is an error."""
    seen: dict[str, Any] = {}
    for key, value in (pair for layer in layers for pair in _flat(layer)):
        if seen.get(key, value) not in (value, [value]) and str(seen[key]) != str(value):
            if key.rpartition(".")[2] in _NEVER_REPLACED:
                raise UsageError(
                    f'"{key}" is given twice. Give it once; several columns go in a list: [a,b].'
                )
            log.warning(
                '"%s" is given twice. A flag wins over --set, and a later --set over an earlier.', key
            )
        seen[key] = value


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _pairs(flag: str, words: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not key or not equals:
            # The rest of a Spark setting may be a secret.
            shown = re.sub(r"(?s)([^\w.-]).+", r"\1...", word) if flag == "conf" else word
            raise UsageError(f'--{flag} takes two parts with "=" between them, not "{shown}"')
        if pairs.setdefault(key.strip(), value) != value:
            raise UsageError(f'--{flag} gives "{key}" twice')
    return pairs


def _validate(input: str, **settings: Any) -> Result:
    result = spark.validate(input, **settings)
    if errors := [problem for problem in result["problems"] if problem["severity"] == "error"]:
        kinds = "one kind" if len(errors) == 1 else f"{len(errors)} kinds"
        raise DataError(f"the audit found {kinds} of fault", result)
    return result


def _features(input: str, output: str | None = None, **settings: Any) -> Result:
    if output is None and settings:
        raise UsageError(f"{', '.join(settings)} only applies with --output")
    written = {} if output is None else pipeline.write_reagent_file(input, output, **settings)
    return pipeline.describe_features(input) | written


def _is_on_spark(data: str | None, settings: dict[str, Any], advice: str) -> bool:
    on_spark = bool(settings.keys() & _ON_SPARK)
    if on_spark and (data is None or "spark_tasks" not in settings):
        raise UsageError(advice)
    return on_spark


def _train(data: str | None = None, env: str | None = None, **settings: Any) -> Result:
    on_spark = _is_on_spark(data, settings, "to train on Spark, give --data and --spark-tasks")
    if data is not None and env is None:
        return jobs.train_on_spark(data, **settings) if on_spark else rl.train(data, **settings)
    if env is not None and data is None:
        return rl.train_online(env, **settings)
    raise UsageError("train takes either --data, to learn from a dataset, or --env, to learn online")


def _evaluate(
    data: str | None = None, model: list[str] | None = None, scores: str | None = None, **settings: Any
) -> Result:
    on_spark = _is_on_spark(data, settings, "to evaluate on Spark, give --data, --model and --spark-tasks")
    if scores is not None and data is None and model is None:
        return rl.evaluate_scores(scores, **settings)
    if scores is not None or data is None or model is None:
        raise UsageError("evaluate takes either --data and --model, or --scores and --gamma")
    return (jobs.evaluate_on_spark if on_spark else rl.evaluate)(data, model, **settings)


_COMMANDS: dict[str, Callable[..., Result]] = {
    "run": lambda **values: jobs.run(**values),
    "collect": collect_with_model,
    "sample": lambda **values: pipeline.sample(**values),
    "join": lambda **values: spark.join(**values),
    "validate": _validate,
    "timeline": lambda input, **values: spark.timeline(input, **values),
    "prepare": lambda input, **values: spark.prepare(input, **values),
    "features": _features,
    "train": _train,
    "tune": lambda **values: jobs.tune(**values),
    "evaluate": _evaluate,
    "rollout": rollout_model,
    "export": lambda **values: rl.export(**values),
    "predict": lambda model, input, **values: jobs.predict(model, input, **values),
    "monitor": run_monitor,
    "redistribute": lambda model, input, **values: jobs.redistribute(model, input, **values),
    "study": lambda **values: jobs.study(**values),
    "import-minari": lambda **values: pipeline.import_minari(**values),
    "export-minari": lambda input, dataset, **values: pipeline.export_minari(input, dataset, **values),
    "scripts": lambda **_: {"folder": str(Path(__file__).resolve().parents[1])},
}
