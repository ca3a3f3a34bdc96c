"""`train` and `train_online`: from settings to a published model, starting afresh or from a checkpoint."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from timeloom.pipeline.artifacts import check_output, drafting, read_manifest
from timeloom.pipeline.collection.environments import EnvLike
from timeloom.pipeline.collection.simulator import Simulator
from timeloom.pipeline.dataset import Dataset
from timeloom.pipeline.errors import UsageError, listing
from timeloom.pipeline.progress import log
from timeloom.pipeline.schema import ActionKind, Environment
from timeloom.pipeline.settings import merged, parse_settings
from timeloom.pipeline.storage import Location, PathLike
from timeloom.rl.algorithms.registry import action_kinds, offline_default, resolve_settings
from timeloom.rl.model import Model
from timeloom.rl.model_files import ModelManifest, load_any_model, publish_model
from timeloom.rl.settings import RESUMABLE, OnlineSettings, TrainSettings
from timeloom.rl.training.checkpoints import (
    CHECKPOINT,
    WORKSHOP,
    Progress,
    latest_checkpoint,
    write_checkpoint,
)
from timeloom.rl.training.feed import Feed
from timeloom.rl.training.journal import Journal
from timeloom.rl.training.learner import TARGET, Learner
from timeloom.rl.training.loop import run_loop
from timeloom.rl.training.offline import DatasetFeed
from timeloom.rl.training.online import EnvironmentFeed
from timeloom.rl.training.torch_state import isolated_torch, pick_device
from timeloom.rl.training.watching import Watch

OnMetrics = Callable[[dict[str, float]], None]
Checkpoint = tuple[Progress, dict[str, Tensor]]

_ENDLESS_LIMIT = 10_000
"""Where training episodes are cut if the environment has no time limit."""
_WORK_FOR_THREADS = 2e7
"""Weights times rows in a batch, below which a second thread does not pay."""


def train(
    data: PathLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    resume: bool = False,
    on_metrics: OnMetrics | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Learn a policy from a dataset, and save it as a model. See `TrainSettings` and each algorithm's own.

    `on_metrics` receives the step, the losses and other statistics every `log_every` steps.
    """
    dataset, folder = Dataset.open(data), Location.of(output)
    checkpoint = _claim(folder, overwrite, resume)
    if "online" in settings:
        raise UsageError("the `online` settings apply to training in an environment, not from a dataset")
    if not (checkpoint or settings.get("algorithm")):
        settings["algorithm"] = offline_default(dataset.manifest)
    chosen = _settings(settings, checkpoint, dataset.manifest.actions.kind, online=False)
    return _train(DatasetFeed(dataset), folder, chosen, checkpoint, on_metrics)


def train_online(
    env: EnvLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    resume: bool = False,
    on_metrics: OnMetrics | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """As `train`, but the policy learns from its own play in a Gym environment."""
    folder = Location.of(output)
    checkpoint = _claim(folder, overwrite, resume)
    given = merged(checkpoint[0].config if checkpoint else {}, settings)
    own = given.get("online")  # Anything but a mapping is refused below, with the other settings.
    online = parse_settings(
        OnlineSettings, dict(own) if isinstance(own, Mapping | OnlineSettings) else {}, "online."
    )
    with Simulator(env, env_args=online.env_args) as probe:
        kind = _online_kind(probe.environment, given.get("algorithm"))
    chosen = _settings(settings, checkpoint, kind, online=True)
    with Simulator(
        env,
        seed=[chosen.seed, checkpoint[0].step if checkpoint else 0],
        env_args=online.env_args,
        longest=online.time_limit,
        endless_limit=_ENDLESS_LIMIT,
    ) as simulator:
        return _train(EnvironmentFeed(simulator, kind, chosen), folder, chosen, checkpoint, on_metrics)


def _online_kind(environment: Environment, algorithm: object) -> ActionKind:
    if not environment.action_count:
        return "continuous"
    return "parametric" if algorithm and action_kinds(algorithm) == ["parametric"] else "discrete"


def _claim(output: Location, overwrite: bool, resume: bool) -> Checkpoint | None:
    """Make sure that the output may be written, and find the checkpoint to go on from."""
    if overwrite and resume:
        raise UsageError("--resume goes on from a checkpoint and --overwrite starts afresh: choose one")
    if resume and (checkpoint := latest_checkpoint(output)):
        return checkpoint
    if not (output / WORKSHOP / CHECKPOINT).exists():
        (output / WORKSHOP).remove()
    elif not overwrite:
        raise UsageError(
            f"{output} holds unfinished training. Go on with --resume, or start afresh with --overwrite."
        )
    check_output(output, ModelManifest, overwrite)
    if resume:
        log.warning("%s has no checkpoint, so training starts from the beginning", output)
    return None


def _settings(
    given: Mapping[str, Any], checkpoint: Checkpoint | None, kind: ActionKind, online: bool
) -> TrainSettings:
    if isinstance(earlier := given.get("warm_start"), os.PathLike):
        given = {**given, "warm_start": (earlier := os.fspath(earlier))}
    if checkpoint is None:
        if earlier and isinstance(earlier, str):  # Its weights mean nothing with another activation.
            given = merged({"network": read_manifest(earlier, ModelManifest).config["network"]}, given)
        return resolve_settings(given, kind, online=online)
    progress = checkpoint[0]
    before = resolve_settings(progress.config, progress.task.actions.kind)
    if given.get("algorithm") not in (None, before.algorithm):
        raise UsageError(f"the checkpoint is of {before.algorithm}, so --resume cannot change the algorithm")
    settings = resolve_settings(merged(progress.config, given, {"algorithm": before.algorithm}), kind)
    if changed := [key for key, value in settings if key not in RESUMABLE and value != getattr(before, key)]:
        raise UsageError(f"--resume cannot change {listing(changed)}. To build on a model, set warm_start.")
    if settings.steps < progress.step:
        raise UsageError(
            f"the checkpoint is at step {progress.step:,}, past the {settings.steps:,} asked for"
        )
    return settings


def _train(
    feed: Feed,
    output: Location,
    settings: TrainSettings,
    checkpoint: Checkpoint | None,
    on_metrics: OnMetrics | None,
) -> dict[str, Any]:
    device = pick_device(settings.device)
    with isolated_torch(settings.seed, settings.threads, device):
        learner = _learner(feed, settings, checkpoint, device)
        model, first_step = learner.model, learner.step
        with torch.random.fork_rng(devices=[]):
            model.algorithm.start_training(device)
        weights = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        if settings.threads is None and weights * settings.batch_size < _WORK_FOR_THREADS:
            torch.set_num_threads(1)
        dataset = feed.dataset if isinstance(feed, DatasetFeed) else None
        watch = Watch(learner, dataset)
        with _workshop(output, keep=checkpoint is not None) as workshop:
            journal = Journal(workshop, list(checkpoint[0].entries) if checkpoint else [])

            def record(statistics: dict[str, float]) -> None:
                entry = journal.record(learner.step, statistics)
                if on_metrics:
                    on_metrics(dict(entry))

            def save() -> None:
                write_checkpoint(workshop, learner, feed.source, journal.entries)
                journal.save()

            started = time.perf_counter()
            if not run_loop(learner, feed, watch, record, save):
                raise KeyboardInterrupt(
                    f"training was stopped at step {learner.step:,}. Go on with --resume."
                )
            if not learner.step:
                raise UsageError("online.episodes ended before the first update, so no model was saved")
            seconds = time.perf_counter() - started - watch.seconds
            with drafting(output, ModelManifest, overwrite=True) as draft:
                write_checkpoint(draft.folder, learner, feed.source, journal.entries)
                # After the checkpoint, so that it leaves no mark on a resume.
                if closing := watch.last_look():
                    record(closing)
                journal.save(draft.folder)
                kept = learner.finish()
                manifest = publish_model(
                    draft, model, steps=kept, dataset_id=feed.source if dataset else None
                )
            workshop.remove()
    return {
        "steps": learner.step,
        "steps_per_second": (learner.step - first_step) / seconds,
        "kept_step": kept,
        "algorithm": settings.algorithm,
        "model_id": manifest.model_id,
        "device": device.type,
        "metrics": journal.latest(),
    }


def _learner(
    feed: Feed, settings: TrainSettings, checkpoint: Checkpoint | None, device: torch.device
) -> Learner:
    if checkpoint:
        progress, state = checkpoint
        if progress.source != feed.source:
            raise UsageError(
                f"the checkpoint did not learn from {feed.description}. To build on it, set warm_start."
            )
        learner = Learner(Model(progress.task, settings).to(device))
        learner.restore(progress.step, state)
        return learner
    if settings.warm_start:
        return Learner(_warm_model(feed, settings, settings.warm_start).to(device))
    model = Model(feed.task().for_network(settings.network), settings)
    if isinstance(feed, DatasetFeed):
        model.algorithm.survey(feed.dataset)
    return Learner(model.to(device))


def _warm_model(feed: Feed, settings: TrainSettings, place: str) -> Model:
    """The earlier model's weights, with the feature statistics and the reward scale that they assume."""
    earlier, task = load_any_model(place).model, feed.task()
    earlier.task.check_fits(task, feed.description)
    inputs = {name: getattr(earlier.task, name) for name in ("features", "actions", "image_shape")}
    scale = {"reward_scale": settings.reward_scale or earlier.algorithm.reward_scale}
    model = Model(task.model_copy(update=inputs), settings.model_copy(update=scale))
    if not (shared := [name for name in model.networks if name in earlier.networks]):
        raise UsageError(f"{settings.algorithm} has no network in common with the model at {place}")
    for name in shared:
        try:
            model.networks[name].load_state_dict(earlier.networks[name].state_dict())
        except RuntimeError:
            raise UsageError(
                f'the network "{name}" of the model at {place} has another shape. '
                "Use its algorithm's settings, and leave `network` as it is."
            ) from None
        if (target := TARGET + name) in model.networks and target not in shared:
            model.networks[target].load_state_dict(model.networks[name].state_dict())
    return model


@contextmanager
def _workshop(output: Location, keep: bool) -> Iterator[Location]:
    """If training fails before its first checkpoint, nothing of it stays."""
    workshop, is_new = output / WORKSHOP, not output.exists()
    if not keep:
        workshop.remove()
    try:
        yield workshop
    finally:
        if not (workshop / CHECKPOINT).exists():
            workshop.remove()
            if is_new:
                output.remove_if_empty()
