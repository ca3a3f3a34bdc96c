"""The training runs behind the learning marks. Each is done once, and kept in a work folder."""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from timeloom.pipeline import collect, rollout
from timeloom.pipeline.storage.artifacts import content_id
from timeloom.rl import Policy, load_policy, train, train_online

_PLAY_SEED = 1_000


@dataclass(frozen=True)
class Logs:
    """Collected by `teacher` with this exploration, or at random."""

    env: str
    rows: int
    seed: int = 0
    teacher: "Run | None" = None
    exploration: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """Learns from `logs`, or else online, and then plays `episodes`."""

    env: str
    settings: dict[str, Any]
    logs: Logs | None = None
    episodes: int = 100
    horizon: int | None = None


class Workbench:
    def __init__(self, folder: Path, device: str, processes: int) -> None:
        self.folder, self.device, self.processes = folder, device, processes

    def complete(self, runs: list[Run]) -> None:
        logs = _distinct([run.logs for run in runs if run.logs])
        if teachers := [each.teacher for each in logs if each.teacher]:
            self.complete(teachers)
        self.prepare(logs)
        self._learn_all(runs)

    def prepare(self, logs: list[Logs]) -> None:
        if not (
            absent := [each for each in logs if not self._path(each, "dataset", "manifest.json").exists()]
        ):
            return
        from timeloom.pipeline.spark import prepare, spark_session

        with spark_session(brief=True):
            for each in absent:
                timeline = self._path(each, "timeline")
                collect(
                    each.env, each.rows, timeline, policy=self._logger(each), seed=each.seed, overwrite=True
                )
                prepare(timeline, self._path(each, "dataset"), seed=each.seed, overwrite=True)

    def mean_return(self, run: Run) -> float:
        return float(json.loads(self._path(run, "rollout.json").read_text())["mean_return"])

    def logged_return(self, logs: Logs) -> float:
        """Of the logging policy, from the start states that the learned ones get."""
        return float(rollout(logs.env, self._logger(logs), episodes=100, seed=_PLAY_SEED)["mean_return"])

    def _learn_all(self, runs: list[Run]) -> None:
        waiting = [run for run in _distinct(runs) if not self._path(run, "rollout.json").exists()]
        with ProcessPoolExecutor(self.processes, mp_context=get_context("spawn")) as pool:
            for line in pool.map(self._learn, waiting):
                print(line, file=sys.stderr, flush=True)

    def _learn(self, run: Run) -> str:
        model = self._path(run, "model")
        learn = (
            partial(train, self._path(run.logs, "dataset")) if run.logs else partial(train_online, run.env)
        )
        is_default = run.logs is not None and "algorithm" not in run.settings  # It chooses by CPE.
        trained = learn(model, overwrite=True, device=self.device, threads=1, cpe=is_default, **run.settings)
        (self._path(run, "result.json")).write_text(json.dumps(trained))
        played = rollout(
            run.env, load_policy(model), episodes=run.episodes, horizon=run.horizon, seed=_PLAY_SEED
        )
        self._path(run, "rollout.json").write_text(json.dumps(played))
        speed = f"{trained['steps']:,} steps at {trained['steps_per_second']:,.0f} a second"
        return f"{trained['algorithm']} on {run.env}, {speed}: {played['mean_return']:.2f}"

    def _logger(self, logs: Logs) -> Policy | None:
        return load_policy(self._path(logs.teacher, "model"), **logs.exploration) if logs.teacher else None

    def _path(self, work: Logs | Run, *parts: str) -> Path:
        return self.folder.joinpath(f"{type(work).__name__.lower()}-{content_id(repr(work))}", *parts)


def _distinct(items: list[Any]) -> list[Any]:
    return list({repr(item): item for item in items}.values())
