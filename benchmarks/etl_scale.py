"""How the time of `prepare` grows with a log's rows and features.

    python benchmarks/etl_scale.py [--only rows|skew|copy] [--json]

Each figure comes from a new process with a 2 GB driver in local mode, and leaves out Spark's start.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from timeloom.pipeline.spark import prepare, spark_session

STEPS = 20
VALUES_PER_FILE = 2_000_000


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


def timed(job: str, log: Path, rows: int) -> float:
    with spark_session(conf={"spark.driver.memory": "2g"}) as spark:
        start = time.perf_counter()
        if job == "copy":
            spark.read.parquet(str(log)).write.parquet(str(log.with_name("copy")))
        else:
            result = prepare(log, log.with_name("dataset"))
            assert result["train_rows"] + result["select_rows"] + result["eval_rows"] == rows
        return round(time.perf_counter() - start, 1)


def seconds(jobs: list[str], rows: int, features: int = 4, long_episode: int = 0) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        write_log(log, rows, features, long_episode)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
            return [fresh.apply(timed, (job, log, rows)) for job in jobs]


def compared(name: str, slow: float, quick: float, target: float) -> dict[str, object]:
    ratio = round(slow / quick, 1)
    return {"name": name, "value": ratio, "target": target, "met": ratio <= target, "seconds": [slow, quick]}


def measure(groups: list[str]) -> list[dict[str, object]]:
    results = []
    for group, share in (("rows", 0), ("skew", 0.1)):
        if group in groups:
            sizes = (1_000_000, 10_000_000)
            small, large = (seconds(["prepare"], rows, long_episode=int(rows * share))[0] for rows in sizes)
            results.append(compared(f"10M rows beside 1M, {share:.0%} in one episode", large, small, 12))
    for rows, features in ((2_000_000, 4), (400_000, 100), (40_000, 1000)) if "copy" in groups else ():
        prepared, copied = seconds(["prepare", "copy"], rows, features)
        results.append(compared(f"{rows:,} rows of {features:,} features beside a copy", prepared, copied, 5))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["rows", "skew", "copy"], action="append")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    results = measure(arguments.only or ["rows", "skew", "copy"])
    if arguments.json:
        print(json.dumps({"results": results}))
        return
    for result in results:
        print("{name}: {value} times as long (at most {target}); seconds {seconds}".format(**result))


if __name__ == "__main__":
    main()
