"""`join` on 10 million decisions beside the range join that people write in SQL, and with one very busy key.

    python benchmarks/join.py [CASE ...] [--work DIR] [--scale 1] [--json]

A case is a shape of tables and a method, such as `feed:join` or `feed:sql`. Each runs in a new process on a
local Spark, from Parquet to Parquet, and its time leaves out Spark's start. With --work, tables and cases
that are already in that folder are not made again. A target must hold by the clock and by CPU time.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import SparkSession
from stages.measuring import in_new_process, timed

from timeloom.pipeline.spark import join, spark_session

DAYS, DECISIONS, OUTCOMES, FEATURES = 30, 10_000_000, 2_000_000, 4
DAY, START = 86_400_000_000, np.datetime64("2026-03-01", "us")


class Shape(NamedTuple):
    decisions_a_day: int
    """For each user, on average. Every user also has one snapshot a day."""
    busiest_share: float = 0.0


SHAPES = {"daily": Shape(1), "feed": Shape(10), "ads": Shape(30), "hot": Shape(10, busiest_share=0.1)}
CASES = [
    f"{shape}:{method}" for shape in SHAPES for method in ("join", "sql") if (shape, method) != ("hot", "sql")
]
LEAST_TIMES = {(f"{shape}:sql", f"{shape}:join"): 2 for shape in ("daily", "feed", "ads")}
MOST_TIMES = {("hot:join", "feed:join"): 1.2}

CONF = {"spark.sql.shuffle.partitions": 200, "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS"}
"""Spark's own number of partitions, and the same output from both methods."""

SQL = """
WITH pairs AS (
    SELECT d.decision_id, o.amount,
           row_number() OVER (PARTITION BY o.order_id ORDER BY d.at DESC) AS place
    FROM outcomes o JOIN decisions d
      ON o.user_id = d.user_id AND o.at BETWEEN d.at AND d.at + INTERVAL 2 DAYS
), rewards AS (
    SELECT decision_id, sum(amount) AS amount FROM pairs WHERE place = 1 GROUP BY decision_id
), featured AS (
    SELECT d.*, s.f_0, s.f_1, s.f_2, s.f_3,
           row_number() OVER (PARTITION BY d.decision_id ORDER BY s.at DESC) AS place
    FROM decisions d LEFT JOIN snapshots s
      ON s.user_id = d.user_id AND s.at BETWEEN d.at - INTERVAL 3 DAYS AND d.at
    WHERE d.at + INTERVAL 2 DAYS <= (SELECT max(at) FROM outcomes)
)
SELECT decision_id, user_id, at, action, probability, coalesce(amount, 0) AS amount, f_0, f_1, f_2, f_3
FROM featured LEFT JOIN rewards USING (decision_id)
WHERE place = 1
"""


def write_tables(folder: Path, shape: Shape, scale: float) -> None:
    """One file a day for each table, in order of time."""
    rng = np.random.default_rng(0)
    decisions, outcomes = (round(count * scale / DAYS) for count in (DECISIONS, OUTCOMES))
    users = decisions // shape.decisions_a_day

    def events(count: int, day: int) -> dict[str, Any]:
        user = np.where(rng.random(count) < shape.busiest_share, 0, rng.integers(0, users, count))
        times = day * DAY + np.sort(rng.choice(DAY, count, replace=False))
        return {"user_id": user, "at": pa.array(START + times, pa.timestamp("us", "UTC"))}

    for day in range(DAYS):
        midnights = pa.array(np.full(users, START + day * DAY), pa.timestamp("us", "UTC"))
        tables = {
            "decisions": {"decision_id": day * decisions + np.arange(decisions)}
            | events(decisions, day)
            | {
                "action": rng.choice(["email", "push", "none"], decisions),
                "probability": rng.random(decisions),
            },
            "outcomes": {"order_id": day * outcomes + np.arange(outcomes)}
            | events(outcomes, day)
            | {"amount": rng.integers(1, 100, outcomes).astype(float)},
            "snapshots": {"user_id": rng.permutation(users), "at": midnights}
            | {f"f_{number}": rng.integers(0, 1000, users).astype(float) for number in range(FEATURES)},
        }
        for name, columns in tables.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table(columns), folder / name / f"{day:02d}.parquet")
    (folder / "complete").touch()


def with_join(spark: SparkSession, tables: Path, output: Path) -> None:
    outcomes = {"input": tables / "outcomes", "value": "amount", "window": "2d"}
    snapshots = {"input": tables / "snapshots", "time": "at", "max_age": "3d", "day": "start"}
    join(
        tables / "decisions",
        output,
        spark=spark,
        key="user_id",
        time="at",
        outcomes=outcomes,
        snapshots=snapshots,
    )


def with_sql(spark: SparkSession, tables: Path, output: Path) -> None:
    for name in ("decisions", "outcomes", "snapshots"):
        spark.read.parquet(str(tables / name)).createOrReplaceTempView(name)
    spark.sql(SQL).write.parquet(str(output))


def measure(tables: Path, method: str) -> dict[str, Any]:
    """The times, and a checksum of which decision got which reward and features."""
    with tempfile.TemporaryDirectory(dir=tables) as folder:
        output = Path(folder, "log")
        with spark_session(conf=CONF) as spark:
            seconds = timed(with_join if method == "join" else with_sql, spark, tables, output)
        log = pq.read_table(output, columns=["decision_id", "amount", "f_0"])
    weights = log["decision_id"].to_numpy() % 1009 + 1
    sums = [float(weights @ pc.fill_null(log[name], -1).to_numpy()) for name in ("amount", "f_0")]
    return {clock: round(value, 1) for clock, value in seconds._asdict().items()} | {
        "checksum": [len(log), *sums]
    }


def ratios(found: dict[str, dict[str, Any]]) -> list[dict[str, object]]:
    results = []
    for pair, target in (LEAST_TIMES | MOST_TIMES).items():
        if set(pair) <= found.keys():
            slow, quick = (found[name] for name in pair)
            wall, cpu = (round(slow[key] / quick[key], 2) for key in ("wall", "cpu"))
            is_least = pair in LEAST_TIMES
            if is_least and slow["checksum"] != quick["checksum"]:
                raise SystemExit(f"{pair[0]} and {pair[1]} wrote different logs")
            results.append(
                {"name": " beside ".join(pair), "value": wall, "cpu": cpu}
                | {"target": f"at {'least' if is_least else 'most'} {target}"}
                | {"met": min(wall, cpu) >= target if is_least else max(wall, cpu) <= target}
            )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--work", type=Path)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="a share of the rows; each needs its own --work"
    )
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        work = (arguments.work or Path(scratch)).resolve()
        saved = work / "seconds.json"
        found = json.loads(saved.read_text()) if saved.exists() else {}
        for case in (each for each in arguments.cases or CASES if each not in found):
            shape, method = case.split(":")
            if not (work / shape / "complete").exists():
                write_tables(work / shape, SHAPES[shape], arguments.scale)
            found[case] = in_new_process(measure, work / shape, method)
            saved.write_text(json.dumps(found))
    if arguments.json:
        print(json.dumps({"seconds": found, "results": ratios(found)}))
        return
    for name, taken in found.items():
        print(f"{name}: {taken['wall']} s, {taken['cpu']} s of CPU")
    for result in ratios(found):
        print("{name}: {value} times as long ({target}), {cpu} times the CPU".format(**result))


if __name__ == "__main__":
    main()
