"""A model's folder while it trains: the claim on it, the checkpoint and curves, and the finished model."""

from collections.abc import Callable
from typing import Any, Self

from timeloom.pipeline.artifacts import check_output, drafting
from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.progress import log
from timeloom.pipeline.storage import Location
from timeloom.rl.model_files import ModelManifest, publish_model
from timeloom.rl.training.checkpoints import (
    CHECKPOINT,
    WORKSHOP,
    Checkpoint,
    Progress,
    latest_checkpoint,
    write_checkpoint,
)
from timeloom.rl.training.feed import Feed
from timeloom.rl.training.journal import Journal
from timeloom.rl.training.learner import Learner
from timeloom.rl.training.offline import DatasetFeed
from timeloom.rl.training.team import Team
from timeloom.rl.training.watching import Watch

OnMetrics = Callable[[dict[str, float]], None]


def claim(output: Location, overwrite: bool, resume: bool, team: Team) -> Checkpoint | None:
    """Make sure that the output may be written, and find the checkpoint to go on from."""
    if overwrite and resume:
        raise UsageError("--resume goes on from a checkpoint and --overwrite starts afresh: choose one")
    checkpoint = latest_checkpoint(output) if resume else None
    digest = checkpoint[0].digest if checkpoint else None
    if team.any(team.from_leader(lambda: digest) != digest):
        raise UsageError(f"the processes do not see the same checkpoint in {output}. They must share it.")
    if checkpoint is None:
        team.from_leader(lambda: _start_afresh(output, overwrite, resume))
    return checkpoint


def _start_afresh(output: Location, overwrite: bool, resume: bool) -> None:
    if not (output / WORKSHOP / CHECKPOINT).exists():
        (output / WORKSHOP).remove()
    elif not overwrite:
        raise UsageError(
            f"{output} holds unfinished training. Go on with --resume, or start afresh with --overwrite."
        )
    check_output(output, ModelManifest, overwrite)
    if resume:
        log.warning("%s has no checkpoint, so training starts from the beginning", output)


class Workshop:
    """If training fails before its first checkpoint, nothing of it stays."""

    def __init__(
        self,
        output: Location,
        learner: Learner,
        feed: Feed,
        resumed: Progress | None,
        on_metrics: OnMetrics | None,
    ) -> None:
        self._output, self._folder, self._is_new = output, output / WORKSHOP, not output.exists()
        self._learner, self._feed, self._on_metrics = learner, feed, on_metrics
        if resumed is None:
            self._folder.remove()
        try:
            self._journal = Journal(self._folder, list(resumed.entries) if resumed else [])
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not (self._folder / CHECKPOINT).exists():
            self._folder.remove()
            if self._is_new:
                self._output.remove_if_empty()

    def record(self, statistics: dict[str, float]) -> None:
        entry = self._journal.record(self._learner.step, statistics)
        if self._on_metrics:
            self._on_metrics(dict(entry))

    def save(self) -> None:
        write_checkpoint(self._folder, self._learner, self._feed.source, self._journal.entries)
        self._journal.save()

    def publish(self, watch: Watch) -> dict[str, Any]:
        learner, feed = self._learner, self._feed
        with drafting(self._output, ModelManifest, overwrite=True) as draft:
            write_checkpoint(draft.folder, learner, feed.source, self._journal.entries)
            if closing := watch.last_look():  # After the checkpoint, so that it leaves no mark on a resume.
                self.record(closing)
            self._journal.save(draft.folder)
            kept = learner.finish()
            dataset_id = feed.source if isinstance(feed, DatasetFeed) else None
            manifest = publish_model(draft, learner.model, steps=kept, dataset_id=dataset_id)
        self._folder.remove()
        return {
            "kept_step": kept,
            "algorithm": manifest.algorithm,
            "model_id": manifest.model_id,
            "metrics": self._journal.latest(),
        }
