"""The built-in studies beside COBS: their truths, their relative MSE over many seeds, and the cost of a seed.

python benchmarks/study.py [--only graph4|graph16|gridworld] [--seeds 100] [--seed 0] [--json]
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from timeloom.jobs import study

Result = dict[str, Any]


@dataclass(frozen=True)
class Baseline:
    """COBS at commit bc76441, on one thread."""

    truth: float
    seconds: float
    seeds: int
    best: float
    hurt_by_defects: dict[str, float]


COBS = {
    "graph4": Baseline(-1.1644776, 7, 10, 0.025, {}),
    "graph16": Baseline(-4.1430342, 19, 10, 0.006, {"retrace.dm": 0.39, "tree_backup.dm": 0.47}),
    "gridworld": Baseline(0.3129585, 104, 5, 0.017, {"fqe.dm": 0.52}),
}
SPEED_UP = 50
FAR_BELOW = 10


def graph_floor(horizon: int, episodes: int = 256, gamma: float = 0.98) -> float:
    """The least relative MSE of an unbiased estimator on a built-in Graph (Jiang and Li 2016, theorem 3).

    That is the sum over steps of E[(target's visits / logger's)^2 Var(r + gamma V')], over the episodes.
    """
    actions = 0.2**2 / 0.8 + 0.8**2 / 0.2
    states = np.array([1] + [0.35**2 / 0.65 + 0.65**2 / 0.35] * (horizon - 2))
    stakes = gamma ** np.arange(horizon - 1)
    stakes[-1] *= 1 + gamma  # The last arrival is paid twice.
    truth = -0.3 * (gamma ** np.arange(horizon)).sum()
    return float(actions * (states * stakes**2).sum() * 0.75 / episodes / truth**2)


def at_most(name: str, value: float, target: float) -> Result:
    return {"name": name, "value": float(f"{value:.3g}"), "target": target, "met": value <= target}


def measure(name: str, seeds: int, seed: int) -> Iterator[Result]:
    cobs = COBS[name]
    with tempfile.TemporaryDirectory() as folder:
        study(name, folder, seeds=1, workers=1)  # Imports are not counted, as they are not for COBS.
        started = time.process_time()
        found = study(name, folder, seeds=seeds, seed=seed, workers=1, overwrite=True)
        seconds = (time.process_time() - started) / seeds
        rows = pd.read_parquet(Path(folder, "results")).query("estimator != 'on_policy'")
    is_true = abs(found["truth"] - cobs.truth) < 5e-8
    yield {"name": f"{name} truth", "value": round(found["truth"], 7), "target": cobs.truth, "met": is_true}
    yield at_most(f"{name} CPU seconds a seed", seconds, cobs.seconds / SPEED_UP)
    [cell] = found["cells"]
    best = next(estimator for estimator in cell["estimators"] if estimator != "on_policy")
    squared = (rows["estimate"] / found["truth"] - 1) ** 2
    in_blocks = squared.groupby([(rows["seed"] - seed) // cobs.seeds, rows["estimator"]]).mean()
    blocks = in_blocks.groupby(level=0).min()
    yield at_most(f"{name} best relative MSE", found["relative_mse"][best], cobs.best) | {
        "estimator": best,
        "stderr": round(cell["estimators"][best]["relative_mse_stderr"] or 0, 4),
        "unbiased_floor": round(graph_floor(cell["horizon"]), 4) if name.startswith("graph") else None,
        f"best_of_{cobs.seeds}_seeds_min_median_max": blocks.quantile([0, 0.5, 1]).round(4).tolist(),
    }
    for estimator, theirs in cobs.hurt_by_defects.items():
        yield at_most(f"{name} {estimator}", found["relative_mse"][estimator], round(theirs / FAR_BELOW, 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=COBS)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    names = [options.only] if options.only else COBS
    results = [row for name in names for row in measure(name, options.seeds, options.seed)]
    lines = (", ".join(f"{key}: {value}" for key, value in row.items()) for row in results)
    print(json.dumps({"results": results}) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
