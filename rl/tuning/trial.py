"""One trial: trains in a scratch folder, stops early if it lags, and hands back its record and its model."""

import base64
import json
import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from timeloom.pipeline.errors import DataError, TimeloomError, UsageError, listing
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.progress import log
from timeloom.pipeline.redaction import redact
from timeloom.pipeline.settings import merged
from timeloom.rl.algorithms.registry import is_boosted, resolve_settings
from timeloom.rl.models.files import load_model
from timeloom.rl.training.train import train
from timeloom.rl.tuning.archives import pack
from timeloom.rl.tuning.records import DEFAULT, Trial
from timeloom.rl.tuning.scoring import Score, Yardstick
from timeloom.rl.tuning.space import Values, nested

STOPS = (0.25, 0.5)
"""The shares of its steps at which a network can be pruned."""


@dataclass(frozen=True)
class Problem:
    """What all trials share. It travels to the workers."""

    data: str
    shared: dict[str, Any]
    scratch: str | None = None
    """Where trials make their folders. By default the worker's own temporary folder."""

    def settings(self, values: Values) -> dict[str, Any]:
        """Those for `train`. A searched trial scores no checkpoints, unless it is to keep the best."""
        own = merged(self.shared, nested(values))
        return own if not values or own.get("keep") == "best" else {"cpe": False} | own

    def score(self, model: str) -> Score:
        dataset = Dataset.open(self.data)
        own = resolve_settings(self.shared, dataset.manifest.actions.kind)
        measure = yardstick(self.data, dataset.manifest.dataset_id, own.gamma, own.time_unit, own.seed)
        return measure(load_model(model).model)


@lru_cache(maxsize=1)
def yardstick(data: str, _dataset_id: str, gamma: float, time_unit: float | None, seed: int) -> Yardstick:
    """A worker fits the yardstick's models once for all its trials."""
    return Yardstick(Dataset.open(data), gamma, time_unit, seed)


def run_trial(problem: Problem, trial: Trial, bars: tuple[float | None, ...]) -> str:
    """The outcome, for `read_outcome`. `bars` are the scores to reach at the `STOPS`, if it prunes."""
    started, model = time.perf_counter(), b""
    with tempfile.TemporaryDirectory(prefix="timeloom-trial-", dir=problem.scratch) as folder:
        try:
            with quietly(logging.WARNING if trial.number == DEFAULT else logging.ERROR):
                trial = _trained(problem, trial, bars, folder)
            model = pack(folder) if trial.state == "complete" else b""
        except Exception as error:
            if trial.number == DEFAULT and isinstance(error, UsageError | DataError):
                raise  # The other trials have the same settings and data.
            trial = failed(trial, error)
    trial = trial.model_copy(update={"seconds": time.perf_counter() - started})
    return json.dumps([trial.model_dump_json(), base64.b64encode(model).decode()])


def read_outcome(outcome: str) -> tuple[Trial, bytes]:
    """The finished trial, and its packed model if it is complete."""
    record, model = json.loads(outcome)
    return Trial.model_validate_json(record), base64.b64decode(model)


def failed(trial: Trial, error: BaseException) -> Trial:
    text = str(error) if isinstance(error, TimeloomError) else f"{type(error).__name__}: {error}"
    state = "infeasible" if isinstance(error, TimeloomError) and "constraints" in error.result else "failed"
    return trial.model_copy(update={"state": state, "error": "\n".join(redact(text).splitlines()[:3])})


@contextmanager
def quietly(level: int) -> Iterator[None]:
    """For the block, drop what Timeloom logs below this level."""

    def is_kept(record: logging.LogRecord) -> bool:
        return record.levelno >= level

    log.addFilter(is_kept)
    try:
        yield
    finally:
        log.removeFilter(is_kept)


def _trained(problem: Problem, trial: Trial, bars: tuple[float | None, ...], folder: str) -> Trial:
    settings, scores = problem.settings(trial.settings), list[float | None]()
    if bars and trial.algorithm and not is_boosted(trial.algorithm):
        steps = resolve_settings(settings, Dataset.open(problem.data).manifest.actions.kind).steps
        settings["steps"] = steps  # Or a resumed run would end at its checkpoint's.
        for share, bar in zip(STOPS, bars, strict=True):
            shorter: dict[str, Any] = settings | {"steps": int(share * steps) or 1}
            train(problem.data, folder, resume=bool(scores), **shorter)
            scores.append(score := problem.score(folder).cautious)
            if score is not None and bar is not None and score < bar:
                ended = {"state": "pruned", "score": score, "interim_scores": tuple(scores)}
                return trial.model_copy(update=ended)
    result = train(problem.data, folder, resume=bool(scores), **settings)
    found = {"state": "complete", "algorithm": result["algorithm"], "result": result}
    if missed := [each["metric"] for each in result.get("constraints") or () if not each["met"]]:
        found |= {"state": "infeasible", "error": f"it misses the limit on {listing(missed)}"}
    return trial.model_copy(
        update=found | {"score": problem.score(folder).cautious, "interim_scores": tuple(scores)}
    )
