"""A model's folder while it trains: the claim on it, the checkpoint and curves, and the finished model."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.progress import log
from timeloom.pipeline.redaction import MASK
from timeloom.pipeline.settings import Settings
from timeloom.pipeline.storage.artifacts import check_output, confirm_claim, drafting, reserved
from timeloom.pipeline.storage.kinds import TUNING_FINDINGS
from timeloom.pipeline.storage.location import Location, PathLike, without_draft_suffix
from timeloom.pipeline.storage.overlap import ByManifest, below
from timeloom.pipeline.storage.ownership import check_free
from timeloom.rl.models.budget import Budget
from timeloom.rl.models.files import ModelManifest, publish_model
from timeloom.rl.monitoring.drift.reference import write_reference
from timeloom.rl.training.distributed import DistributedContext
from timeloom.rl.training.run_directory.checkpoints import (
    CHECKPOINT,
    RUN_DIRECTORY,
    Checkpoint,
    CheckpointRecord,
    is_checkpoint,
    latest_checkpoint,
    write_checkpoint,
)
from timeloom.rl.training.run_directory.metrics import CURVES, EVENTS, MetricsLogger
from timeloom.rl.training.sources.offline import DatasetSource
from timeloom.rl.training.sources.source import BatchSource
from timeloom.rl.training.update.learner import Learner

OnMetrics = Callable[[dict[str, float]], None]


_OWN_FILES = (CHECKPOINT, CURVES, EVENTS)


@contextmanager
def claimed_model(
    output: Location,
    overwrite: bool,
    resume: bool,
    context: DistributedContext,
    settings: Mapping[str, Any],
    data: PathLike | None = None,
) -> Iterator[Checkpoint | None]:
    """Check the output, be its only writer for the block, and find the checkpoint to go on from.

    Of several processes, rank 0 holds the lock for all.
    """
    if overwrite and resume:
        raise UsageError("--resume goes on from a checkpoint and --overwrite starts afresh: choose one")

    def reserve() -> None:
        inputs = _inputs(output, data, settings)
        stack.enter_context(reserved(output, ModelManifest.file_name, inputs))
        check_model_output(output, overwrite, resume)

    if context.any(context.run_on_main(lambda: output.url) != output.url):
        raise UsageError("the processes train one model together, so each must be given the same output")
    with ExitStack() as stack:
        context.run_on_main(reserve)
        checkpoint = latest_checkpoint(output) if resume else None
        digest = checkpoint[0].digest if checkpoint else None
        if context.any(context.run_on_main(lambda: digest) != digest):
            raise UsageError(f"the processes do not see the same checkpoint in {output}. They must share it.")
        if checkpoint:
            config = _with_secrets(checkpoint[0].config, settings)
            checkpoint = checkpoint[0].model_copy(update={"config": config}), checkpoint[1]
        elif resume and context.is_main:
            log.warning("%s has no checkpoint, so training starts from the beginning", output)
        yield checkpoint


def _inputs(output: Location, data: object, settings: Mapping[str, Any]) -> list[object]:
    """The paths that the output must not overlap. A model may replace its own `warm_start`."""
    earlier = settings.get("warm_start")
    is_itself = isinstance(earlier, str | os.PathLike) and below(output, earlier) == ()
    terms = settings.get("reward_models")
    terms = terms.values() if isinstance(terms, Mapping) else ()
    rewards = [dict(term).get("path") for term in terms if isinstance(term, Mapping | Settings)]
    return [ByManifest(data), None if is_itself else earlier, *rewards]


def check_model_output(output: Location, overwrite: bool, resume: bool) -> None:
    own = [f"{RUN_DIRECTORY}/{name}" for name in _own_files(output / RUN_DIRECTORY)]
    others = {f"{RUN_DIRECTORY}/{name}" for name in (output / RUN_DIRECTORY).files()} - set(own)
    others |= {RUN_DIRECTORY} if (output / RUN_DIRECTORY).is_file() else set()
    check_free(output, [f"{RUN_DIRECTORY}/{name}" for name in _OWN_FILES], others)
    is_unfinished = f"{RUN_DIRECTORY}/{CHECKPOINT}" in own
    if is_unfinished and not (overwrite or resume):
        raise UsageError(
            f"{output} holds unfinished training. Go on with --resume, or start afresh with --overwrite."
        )
    if resume and not is_unfinished and (output / TUNING_FINDINGS).exists():
        raise UsageError(
            f"{output} holds the result of a search, which training again would replace. Go on with tune "
            "--resume, build on the model with warm_start and another output, or use --overwrite instead."
        )
    goes_on = resume and (is_unfinished or (output / ModelManifest.file_name).exists())
    check_output(output, ModelManifest, overwrite or goes_on, own)


def _own_files(folder: Location) -> list[str]:
    """The files that training left in `folder`. The events file, which proves them ours, comes last."""
    sizes = {name: size for name, size in folder.files().items() if without_draft_suffix(name) in _OWN_FILES}
    if EVENTS in sizes or (CHECKPOINT in sizes and is_checkpoint(folder / CHECKPOINT)):
        return sorted(sizes)
    return [name for name in sizes if name not in _OWN_FILES or (name == CURVES and not sizes[name])]


def clear_run_directory(folder: Location) -> None:
    for name in _own_files(folder):
        (folder / name).remove()
    (folder / EVENTS).parent.remove_if_empty()
    folder.remove_if_empty()


def _with_secrets(stored: Any, given: Any, key: str = "") -> Any:
    """A checkpoint's settings, with the secrets that it left out taken from the `given` ones."""
    if isinstance(stored, dict):
        given = dict(given) if isinstance(given, Mapping | Settings) else {}
        return {name: _with_secrets(stored[name], given.get(name), f"{key}{name}.") for name in stored}
    if not key.startswith("online.") or MASK not in str(stored):
        return stored
    if given is None:
        raise UsageError(f'a checkpoint keeps no secret, so give the setting "{key[:-1]}" again to resume')
    return given


class RunDirectory:
    """Writes a run's metrics and checkpoints, and publishes its model.

    If training fails before its first checkpoint, nothing is left behind.
    """

    def __init__(
        self,
        output: Location,
        learner: Learner,
        source: BatchSource,
        resumed: CheckpointRecord | None,
        on_metrics: OnMetrics | None,
    ) -> None:
        self._output, self._folder = output, output / RUN_DIRECTORY
        self._learner, self._source, self._on_metrics = learner, source, on_metrics
        if resumed is None:
            clear_run_directory(self._folder)
        try:
            self._metrics = MetricsLogger(self._folder, list(resumed.entries) if resumed else [])
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not (self._folder / CHECKPOINT).exists():
            confirm_claim()
            clear_run_directory(self._folder)

    def record(self, statistics: dict[str, float]) -> None:
        self._report(self._metrics.record(self._learner.step, statistics))

    def save(self, is_candidate: bool) -> None:
        confirm_claim()
        write_checkpoint(self._folder, self._learner, self._source.id, self._metrics.entries, is_candidate)
        self._metrics.save()

    def replace(self, learner: Learner, curves: list[dict[str, float]]) -> None:
        """Take a learner that was fitted elsewhere, with the statistics of each of its steps."""
        self._learner, self._metrics = learner, MetricsLogger(self._folder, [])
        for step, statistics in enumerate(curves, 1):
            self._report(self._metrics.record(step, statistics))

    def publish(
        self, evaluate_at_end: Callable[[], dict[str, float]], budget: Budget | None
    ) -> dict[str, Any]:
        learner, source = self._learner, self._source
        with drafting(self._output, ModelManifest, overwrite=True) as draft:
            write_checkpoint(draft.folder, learner, source.id, self._metrics.entries)
            # After the checkpoint, so that it has no effect on a resumed run.
            if closing := evaluate_at_end():
                self.record(closing)
            self._metrics.save(draft.folder)
            kept = learner.finish()
            dataset_id = source.id if isinstance(source, DatasetSource) else None
            if isinstance(source, DatasetSource) and learner.model.algorithm.is_policy:
                write_reference(draft.folder, source.dataset, learner.model.task)
            manifest = publish_model(draft, learner.model, steps=kept, dataset_id=dataset_id, budget=budget)
        clear_run_directory(self._folder)
        return {
            "kept_step": kept,
            "algorithm": manifest.algorithm,
            "model_id": manifest.model_id,
            "metrics": self._metrics.latest(),
            **(budget or Budget(constraints=[], frontier=[])).model_dump(mode="json"),
        }

    def _report(self, entry: dict[str, float]) -> None:
        if self._on_metrics:
            self._on_metrics(dict(entry))
