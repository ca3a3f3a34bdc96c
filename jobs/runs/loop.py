"""One turn of the daily loop: what is published, how it is monitored, and how it is replaced."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from timeloom import rl
from timeloom.jobs.runs.cache import Result
from timeloom.jobs.runs.config import RunConfig
from timeloom.jobs.runs.folders import RunFolders
from timeloom.jobs.runs.loop_settings import LoopSettings, shifted
from timeloom.jobs.runs.releases import Release, ReleaseManifest, Releases
from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.formats.dataset import DatasetManifest
from timeloom.pipeline.progress import log
from timeloom.pipeline.storage.artifacts import read_manifest
from timeloom.pipeline.storage.location import Location
from timeloom.pipeline.storage.locks import Confirm, locked
from timeloom.rl.cpe.policies.trained import saved_with_exploration
from timeloom.rl.models.files import SavedModel, load_model
from timeloom.rl.report.schema import Report
from timeloom.rl.serving.gate import pass_gate


@contextmanager
def taking_turn(config: RunConfig, folders: RunFolders) -> Iterator["Turn | None"]:
    """Lock the releases for the block, so that no two runs hold a model against the same one."""
    if not (config.loop and config.publish):
        yield None
        return
    releases = Releases(Location.of(config.releases), Location.of(config.publish.output))
    if releases.folder.is_file():
        raise UsageError(f"{releases.folder} is a file, and loop.releases must be a folder")
    with locked(releases.folder) as confirm:
        published = releases.published_id()
        release = releases.find(published) if published else None
        yield Turn(config, config.loop, folders, releases, published, release, confirm)


@dataclass(frozen=True)
class Turn:
    config: RunConfig
    settings: LoopSettings
    folders: RunFolders
    releases: Releases
    published: str | None
    """The `model_id` that was published when the run began."""
    release: Release | None
    confirm: Confirm

    def described(self) -> Result:
        return self.config.window | {
            "published_before": self.published,
            "releases": str(self.releases.folder),
        }

    def monitor(self) -> Result:
        """Hold the last days that only the published policy served against its release."""
        if not self.release:
            why = f"{self.releases.folder} has no release of {self.published}"
            return _unmonitored(why if self.published else "nothing is published yet", bool(self.published))
        settings = self.config.stage("monitor")
        last, release = self._last_day(), self.release.manifest
        trained_to, recent = release.learned_to, shifted(last, 1 - self.settings.monitor_days)
        if last <= trained_to:
            return _unmonitored(f"the published policy has learned from all the days up to {last}")
        served_from = max(
            shifted(release.to_ds, self.settings.switch_days + 1), settings.get("from_ds") or ""
        )
        if served_from <= last:
            settings["from_ds"] = max(served_from, recent)
        else:  # A feature that has just broken must not reach the next model either.
            settings |= {"from_ds": max(shifted(trained_to, 1), recent), "served": False}
        settings["report"] = self.release.report.url
        places = self.folders.dataset, self.release.model, self.folders.monitor
        return rl.monitor(*(each.url for each in places), overwrite=True, **settings)

    def lost_outcomes(self, joined: Result) -> list[str]:
        """The join's warnings of rewards that are 0 only because their outcomes are missing."""
        checks = {"missing_outcomes"} & set(self.settings.hold_on)
        return [each["message"] for each in joined["problems"] if each["check"] in checks]

    def holds(self, monitored: Result) -> bool:
        """Whether the alerts put the log itself in doubt, and with it any verdict on it."""
        return any(each["kind"] in self.settings.hold_on for each in monitored["alerts"])

    @property
    def report(self) -> Location:
        """The folder of the new model's report, once there is a model."""
        return self.release.report if self.release and self._is_retry else self.folders.report

    def evaluate(self, against: Callable[[str | None], Result]) -> Result:
        """The new model's report against the published one. A retry finds that they are the same."""
        if self._is_retry:
            log.info("Skipping evaluate: this model is the published one")
            return dict(json.loads((self.report / Report.file_name).read()), skipped=True)
        # The model's folder knows its training rows better than the file does.
        baseline = self.release.model if self.release else self.releases.policy
        return against(baseline.url if self.published else None)

    def publish(self, export: Callable[[Location, Location], Result]) -> Result:
        """Store the release, and then replace the published file with `export(model, report)`."""
        if self.release and self._is_retry:  # The file is the same, but a tracker may have missed it.
            return export(self.release.model, self.release.report) | {"release": str(self.release.folder)}
        saved, window = self._candidate(), self.config.window
        pass_gate(saved, self.folders.report, {})
        if self.release and window["to_ds"] < (newest := self.release.manifest.to_ds):
            self._refuse(saved, f"Its window ends on {window['to_ds']}, and the published one's on {newest}.")
        self.confirm()
        manifest = ReleaseManifest(
            model_id=saved.model_id, learned_to=self._last_day(), replaced=self.published, **window
        )
        with self.releases.adding(manifest, saved, self.folders.report) as release:
            if self.releases.published_id() != self.published:
                self._refuse(saved, f"{self.releases.policy} was replaced meanwhile. Run again.")
            return export(release.model, release.report) | {"release": str(release.folder)}

    def _last_day(self) -> str:
        days = read_manifest(self.folders.dataset, DatasetManifest).ds_range
        return days[1] if days else self.config.window["to_ds"]

    def _candidate(self) -> SavedModel:
        return saved_with_exploration(load_model(self.folders.model.url), self.config.exploration)

    @cached_property
    def _is_retry(self) -> bool:
        return self.release is not None and self._candidate().model_id == self.published

    def _refuse(self, saved: SavedModel, reason: str) -> None:
        raise rl.RefusedError(
            f"the model {saved.model_id} is refused, and nothing was published\n  {reason}",
            {"published": False, "model_id": saved.model_id, "reasons": [reason], "guardrails": []},
        )


def _unmonitored(why: str, is_unusual: bool = False) -> Result:
    (log.warning if is_unusual else log.info)("Nothing is monitored: %s", why)
    return {"alerts": [], "unmonitored": why}
