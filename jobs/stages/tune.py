"""`tune`: search algorithms and settings on the select split, and save the winner as `train` would."""

import difflib
import logging
import os
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from timeloom.jobs.config.inputs import named_inputs
from timeloom.jobs.config.yaml_text import read_yaml
from timeloom.pipeline.errors import DataError, TimeloomError, UsageError
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.progress import log, progress
from timeloom.pipeline.redaction import redact_settings
from timeloom.pipeline.settings import Settings, parse_settings
from timeloom.pipeline.storage.artifacts import content_id, read_manifest, reserved
from timeloom.pipeline.storage.kinds import TUNING_PAGE
from timeloom.pipeline.storage.location import Location, PathLike
from timeloom.pipeline.storage.overlap import ByManifest, below
from timeloom.rl.algorithms.registry import check_settings, resolve_settings
from timeloom.rl.models.files import ModelManifest
from timeloom.rl.tracking.commands import tracked, untracked
from timeloom.rl.tuning.archives import unpack
from timeloom.rl.tuning.output import open_search, publish
from timeloom.rl.tuning.records import DEFAULT, Findings, Trial
from timeloom.rl.tuning.sampling import importances
from timeloom.rl.tuning.scoring import Score
from timeloom.rl.tuning.search import search
from timeloom.rl.tuning.settings import TuneSettings
from timeloom.rl.tuning.space import Space, check_policy, check_space
from timeloom.rl.tuning.store import TrialStore
from timeloom.rl.tuning.trial import Problem, quietly, yardstick
from timeloom.rl.tuning.winner import choose
from timeloom.rl.tuning.workers import USUAL_WORKERS, Submit, local_pool, local_workers

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@tracked("tune")
def tune(
    data: PathLike,
    output: PathLike,
    *,
    spark: "SparkSession | None" = None,
    overwrite: bool = False,
    resume: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Search algorithms and settings on the select split, and save the winner as `train` would.

    See `TuneSettings`; other settings are those of `train`, for every trial. The result is the winner's from
    `train`, with `trials` and `best`. The same call goes on with a search that was stopped, and `resume` also
    with a finished one, up to more `trials`. With `spark` or a `master`, trials are Spark tasks.
    """
    given = {key: _plain(value) for key, value in settings.items()}
    chosen = parse_settings(TuneSettings, {k: given.pop(k) for k in TuneSettings.model_fields if k in given})
    dataset, folder = Dataset.open(data), Location.of(output)
    _check_shared(given)
    seed = resolve_settings(given, dataset.manifest.actions.kind).seed
    _check_select(dataset)
    space = Space.of(read_space(chosen.space), given, dataset.manifest)
    # As in `train`, a model may replace its own `warm_start`.
    models = [x for x in named_inputs(given) if x != given.get("warm_start") or below(folder, x) != ()]
    inputs = [ByManifest(data), *models, chosen.space if isinstance(chosen.space, str) else None]
    with reserved(folder, ModelManifest.file_name, inputs), tempfile.TemporaryDirectory() as scratch:
        search_id = _search_id(dataset, space, given, chosen.prune)
        store = open_search(folder, search_id, overwrite, resume)
        if resumed := len(store.trials):
            log.info("Resuming: %s trials are done", f"{resumed:,}")
        on_spark = bool(spark or chosen.master or chosen.conf)
        workers = min(chosen.workers or (USUAL_WORKERS if on_spark else local_workers()), chosen.trials)
        problem = Problem(_absolute(data), given, scratch)
        if on_spark:
            earlier = {"warm_start": _absolute(given["warm_start"])} if given.get("warm_start") else {}
            sent, pool = (
                replace(problem, shared=given | earlier, scratch=None),
                _on_spark(workers, chosen, spark),
            )
        else:
            sent, pool = problem, local_pool(workers)
        try:
            with pool as submit:
                plan = {"trials": chosen.trials, "workers": workers, "seed": seed}
                search(
                    sent,
                    space,
                    store,
                    lambda job: submit(partial(untracked, job)),
                    prune=chosen.prune,
                    **plan,
                )
            findings = _conclude(problem, space, store, search_id)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("the search was stopped. Give the same command again to go on.") from None
        except (UsageError, DataError):
            if not resumed and DEFAULT not in store.trials:  # So that corrected settings need no --overwrite.
                store.clear()
            raise
        finally:
            yardstick.cache_clear()
        publish(folder, store, findings)
    winner = findings.winner
    all_settings = redact_settings(problem.settings(winner.settings))
    return winner.result | {
        "trials": [_listed(each) for each in findings.trials],
        "best": _listed(winner) | {"reason": findings.reason, "train_settings": all_settings},
        "importance": [each.model_dump() for each in findings.importance],
        "resumed_trials": resumed,
        "page": str(folder / TUNING_PAGE),
    }


def check_search(chosen: TuneSettings, shared: Mapping[str, Any]) -> None:
    """Refuse a run's section that suits no kind of action, for when the dataset is not there yet."""
    _check_shared(shared, "tune.")
    check_settings(shared, "tune.")
    check_space(read_space(chosen.space), shared)


def read_space(space: str | dict[str, Any] | None) -> dict[str, Any] | None:
    """The user's space, from its file if it names one."""
    if not isinstance(space, str):
        return space
    if not (file := Location.of(space)).exists():
        raise UsageError(f"there is no space at {file}. Give a YAML file with each algorithm's settings.")
    return read_yaml(file)


def _plain(value: Any) -> Any:
    """Paths as text and settings as mappings, so that they can be stored and sent to workers."""
    if isinstance(value, Settings):
        return value.model_dump(mode="json", exclude_unset=True)
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_shared(shared: Mapping[str, Any], where: str = "") -> None:
    for key in shared:  # The settings of `train` would not suggest those of the search.
        for near in difflib.get_close_matches(key, TuneSettings.model_fields, n=1, cutoff=0.8):
            raise UsageError(f'unknown setting "{where}{key}". Did you mean "{near}"?')
    if "online" in shared:
        raise UsageError("the `online` settings apply to training in an environment, not from a dataset")
    if shared.get("algorithm"):
        check_policy(shared["algorithm"])
    if shared.get("reward_boost"):
        raise UsageError(
            "the select split knows no reward_boost, so a search would work against it. "
            "Add the boost to the log's reward, or use train."
        )


def _check_select(dataset: Dataset) -> None:
    if not dataset.manifest.splits["select"].rows:
        raise DataError(
            f"the select split of {dataset.folder} is empty, so no trial can be scored. "
            "Prepare the dataset again, with more episodes or another --select-fraction."
        )


def _search_id(dataset: Dataset, space: Space, shared: dict[str, Any], prune: bool) -> str:
    """A digest of all that decides a trial's result. Flags are text, so values are compared as parsed."""
    parsed = resolve_settings(shared, dataset.manifest.actions.kind).model_dump(mode="json")
    if earlier := parsed["warm_start"]:
        parsed["warm_start"] = read_manifest(earlier, ModelManifest).model_id
    places = {"device", "threads", "reader_threads"}
    kept = {key: parsed[key] for key in (shared.keys() | {"seed"}) - places}
    return content_id(version("timeloom"), dataset.manifest.dataset_id, space.described(), kept, prune)


def _absolute(place: PathLike) -> str:
    """A path that executors can use, since their working folder differs from the driver's."""
    location = Location.of(place)
    return location.path if location.is_local else os.fspath(place)


def _on_spark(
    workers: int, chosen: TuneSettings, spark: "SparkSession | None"
) -> AbstractContextManager[Submit]:
    from timeloom.pipeline.spark.session.task_pool import spark_pool

    return spark_pool(workers, chosen.master, chosen.conf, spark)


def _conclude(problem: Problem, space: Space, store: TrialStore, search_id: str) -> Findings:
    """Score the default and the finalists again, here and with the same resamples, and choose."""
    trials, contenders = [store.trials[number] for number in sorted(store.trials)], store.contenders()
    if trials[DEFAULT].state != "complete" and not contenders:
        store.clear()
        message = f"none of the {len(trials):,} trials gave a model. The default: {trials[DEFAULT].error}"
        raise TimeloomError(message, {"trials": [_listed(each) for each in trials]})
    scores: list[Score] = []

    def score(trial: Trial) -> Score:
        with tempfile.TemporaryDirectory(dir=problem.scratch) as folder, quietly(logging.WARNING):
            unpack(store.model(trial.number), folder)
            scores.append(problem.score(folder))
        advance(1)
        return scores[-1]

    with progress("Comparing the finalists with the default", len(contenders) + 1) as advance:
        best, reason, differences = choose(trials, contenders, score)
    return Findings(
        search_id=search_id,
        trials=[each.model_copy(update={"difference": differences.get(each.number)}) for each in trials],
        best=best,
        reason=reason,
        by_rollouts=any(each.by_rollouts for each in scores),
        importance=importances(space, trials),
        space=redact_settings(space.described()),
        shared=redact_settings(to_jsonable_python(problem.shared, fallback=str)),
    )


def _listed(trial: Trial) -> dict[str, Any]:
    return trial.model_dump(mode="json", exclude={"result"})
