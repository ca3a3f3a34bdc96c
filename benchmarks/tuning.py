"""`tune` against the default of `train`, by true values: python benchmarks/tuning.py --work DIR [--json].

A rerun with the same work folder goes on where it stopped. A mean loss on either kind of log exits with 1.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

from cpe_suite.cases import remembered
from cpe_suite.datasets import write_dataset
from cpe_suite.tasks import TASKS
from production_suite.cases import Bench, Log, model_policy
from scipy.stats import spearmanr

from timeloom.jobs import tune
from timeloom.pipeline import collect, rollout
from timeloom.pipeline.collection.envs.simulator import Simulator
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.worlds.truth import truth
from timeloom.rl import load_policy
from timeloom.rl.cpe.data.horizon import default_horizon
from timeloom.rl.tuning.archives import unpack
from timeloom.rl.tuning.records import Trial
from timeloom.rl.tuning.store import TrialStore

GAMMA, PENDULUM = 0.99, "Pendulum-v1"
_EPISODES, _TRUTH_ROWS = 200, 40_000


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    dataset: Callable[[Path], Path]
    value: Callable[[Path, Path], float]
    """The true discounted return of a model, given the dataset."""


def pendulum(log: str, rows: int, seed: int) -> Case:
    """A `random` log, or a `narrow` one: of a controller at half its torque, with a little noise."""

    def dataset(work: Path) -> Path:
        folder = work / "inputs" / name
        if not (folder / "manifest.json").exists():
            narrow = {"policy": lambda *seen: TASKS["pendulum"].controller(*seen) / 2, "noise": 0.15}
            timeline = collect(PENDULUM, rows, seed=seed, **(narrow if log == "narrow" else {}))
            with Simulator(PENDULUM) as simulator:
                write_dataset(timeline, simulator.environment, folder, distributions=False, successors=True)
        return folder

    def value(model: Path, _: Path) -> float:
        played = rollout(PENDULUM, load_policy(model), episodes=_EPISODES, gamma=GAMMA, seed=1_000)
        return played["mean_discounted_return"]

    return Case(name := f"pendulum-{log}-{rows}-{seed}", "control", dataset, value)


def world(family: str, seed: int, rows: int) -> Case:
    log = Log(family, seed, rows)

    def value(model: Path, data: Path) -> float:
        own, horizon = log.world(), default_horizon(Dataset.open(data), "eval", None).length
        return truth(own, model_policy(own, model), GAMMA, horizon, rows=_TRUTH_ROWS).value

    return Case(
        f"{family}-{rows}-{seed}", "world", lambda work: Bench(log, work / str(rows)).dataset(), value
    )


CASES = [
    *(pendulum(*log, seed) for seed in (0, 2, 4) for log in (("narrow", 20_000), ("random", 2_000))),
    *(
        world(family, seed, rows)
        for seed, rows in ((2, 30_000), (4, 100_000))
        for family in ("fatigue", "habit", "no_effect", "coupons")
    ),
]


def run(case: Case, work: Path, trials: int, steps: int | None, workers: int) -> dict:
    """Every complete trial's model is kept, so that the scores can be held against the truth."""
    data, folder, add = case.dataset(work), work / f"{case.name}-{trials}-{steps}", TrialStore.add
    budget = {"steps": steps} if steps else {}

    def keep(store: TrialStore, trial: Trial, model: bytes) -> None:
        if model:
            unpack(model, str(folder / str(trial.number)))
        add(store, trial, model)

    def search() -> dict:
        started = time.perf_counter()
        with patch.object(TrialStore, "add", keep):
            result = tune(data, folder / "model", trials=trials, workers=workers, overwrite=True, **budget)
        return result | {"seconds": None if result["resumed_trials"] else time.perf_counter() - started}

    result = remembered(folder / "search.json", search)
    scores = {x["number"]: x["score"] for x in result["trials"] if x["state"] == "complete" and x["score"]}
    values = {
        number: remembered(folder / f"truth-{number}.json", partial(case.value, folder / str(number), data))
        for number in scores
    }
    return {
        "log": case.name,
        "kind": case.kind,
        "default": values[0],
        "tuned": values[result["best"]["number"]],
        "best_score": values[max(scores, key=scores.get)],
        "best_trial": max(values.values()),
        "rank_correlation": float(spearmanr(list(scores.values()), list(values.values())).statistic),
        "complete": len(values),
        "kept": result["best"]["number"],
        "seconds": result["seconds"],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="keep finished work here, and reuse it")
    parser.add_argument("--match", default="", help="only the logs whose name has this pattern")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--steps", type=int, help="updates for every network, the default's too")
    parser.add_argument("--workers", type=int, default=1, help="up to 4 give the same search")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    if not (cases := [case for case in CASES if re.search(flags.match, case.name)]):
        parser.error(f'no log has "{flags.match}" in its name')
    with tempfile.TemporaryDirectory() as scratch:
        work = flags.work or Path(scratch)
        results = [run(case, work, flags.trials, flags.steps, flags.workers) for case in cases]
    gains = {
        kind: statistics.mean((x["tuned"] - x["default"]) / abs(x["default"]) for x in own)
        for kind in ("control", "world")
        if (own := [x for x in results if x["kind"] == kind])
    }
    if flags.json:
        print(json.dumps({"results": results, "mean_gain": gains}))
    else:
        for each in results:
            print(", ".join(f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in each.items()))
        print("Mean gain over the default:", ", ".join(f"{kind} {x:+.1%}" for kind, x in gains.items()))
    return int(any(gain < 0 for gain in gains.values()))


if __name__ == "__main__":
    sys.exit(main())
