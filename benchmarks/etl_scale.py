"""How the time of `prepare` grows with a log's rows and features.

    python benchmarks/etl_scale.py [CASE ...] [--work DIR] [--json]

Each case runs in a new process with a 2 GB driver in local mode, and its time leaves out Spark's start.
With --work, a case that is already in that folder is not run again.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from timeloom.pipeline.spark import prepare, spark_session

STEPS = 20
VALUES_PER_FILE = 2_000_000


class Case(NamedTuple):
    rows: int
    features: int = 4
    long_episode: int = 0
    only_copy: bool = False
    """Read the log with Spark and write it back, in place of `prepare`."""


CASES = {
    "1M": Case(1_000_000),
    "10M": Case(10_000_000),
    "1M-skewed": Case(1_000_000, long_episode=100_000),
    "10M-skewed": Case(10_000_000, long_episode=1_000_000),
}
MOST_TIMES = {("10M", "1M"): 12, ("10M-skewed", "1M-skewed"): 12}
for rows, features in ((2_000_000, 4), (400_000, 100), (40_000, 1000)):
    wide, copy = f"{features}-features", f"{features}-features-copied"
    CASES |= {wide: Case(rows, features), copy: Case(rows, features, only_copy=True)}
    MOST_TIMES[wide, copy] = 5


def write_log(folder: Path, rows: int, features: int, long_episode: int = 0) -> None:
    """A shuffled log of 20-step episodes, and one of `long_episode` steps."""
    random = np.random.default_rng(0)
    folder.mkdir()
    for number, row in enumerate(
        np.array_split(random.permutation(rows), 1 + rows * features // VALUES_PER_FILE)
    ):
        size, is_long = len(row), row < long_episode
        state = pa.MapArray.from_arrays(
            np.arange(size + 1, dtype=np.int32) * features,
            np.tile(np.arange(features), size),
            random.normal(size=size * features),
        )
        columns = {
            "mdp_id": pa.array(np.where(is_long, 0, row // STEPS)).cast(pa.string()),
            "sequence_number": np.where(is_long, row, row % STEPS),
            "state_features": state,
            "action": pa.array(["email", "push", "none"]).take(random.integers(3, size=size)),
            "reward": random.random(size),
            "action_probability": np.full(size, 1 / 3),
        }
        pq.write_table(
            pa.table(columns), folder / f"{number:04d}.parquet", row_group_size=400_000 // features
        )


def clocks() -> np.ndarray:
    """Wall seconds, and the CPU seconds of this process, the JVM and its Python workers."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return np.array([time.perf_counter(), sum(sum(process.cpu_times()[:4]) for process in family)])


def timed(case: Case, log: Path) -> dict[str, float]:
    with spark_session(conf={"spark.driver.memory": "2g"}) as spark:
        start = clocks()
        if case.only_copy:
            spark.read.parquet(str(log)).write.parquet(str(log.with_name("copy")))
        else:
            result = prepare(log, log.with_name("dataset"))
            assert result["train_rows"] + result["select_rows"] + result["eval_rows"] == case.rows
        return dict(zip(("wall", "cpu"), (clocks() - start).round(1).tolist(), strict=True))


def measure(case: Case) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as fresh:
        log = Path(folder, "log")
        write_log(log, case.rows, case.features, case.long_episode)
        return fresh.apply(timed, (case, log))


def ratios(seconds: dict[str, dict[str, float]]) -> list[dict[str, object]]:
    results = []
    for (slow, quick), target in MOST_TIMES.items():
        if slow in seconds and quick in seconds:
            wall, cpu = (round(seconds[slow][key] / seconds[quick][key], 1) for key in ("wall", "cpu"))
            name = f"{slow} beside {quick}"
            results.append({"name": name, "value": wall, "cpu": cpu, "target": target, "met": wall <= target})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--work", type=Path)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")
    saved = arguments.work and arguments.work / "seconds.json"
    seconds = json.loads(saved.read_text()) if saved and saved.exists() else {}
    for name in arguments.cases or CASES:
        seconds[name] = seconds.get(name) or measure(CASES[name])
        if saved:
            saved.parent.mkdir(parents=True, exist_ok=True)
            saved.write_text(json.dumps(seconds))
    if arguments.json:
        print(json.dumps({"seconds": seconds, "results": ratios(seconds)}))
        return
    for name, taken in seconds.items():
        print(f"{name}: {taken['wall']} s, {taken['cpu']} s of CPU")
    for result in ratios(seconds):
        print("{name}: {value} times as long (at most {target}), {cpu} times the CPU".format(**result))


if __name__ == "__main__":
    main()
