"""How the time of `prepare` grows with a log's rows, and with one very long episode.

    python benchmarks/etl_scale.py [CASE ...] [--work DIR] [--json]

Each case runs in a new process with a 2 GB driver in local mode, and its time leaves out Spark's start.
With --work, a case that is already in that folder is not run again. For features, see speed.py.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from stages.inputs import write_log
from stages.measuring import in_new_process, timed
from stages.prepare import prepare_all

from timeloom.pipeline.spark import spark_session

FEATURES = 4


class Case(NamedTuple):
    rows: int
    long_episode: int = 0


CASES = {
    "1M": Case(1_000_000),
    "10M": Case(10_000_000),
    "1M-skewed": Case(1_000_000, long_episode=100_000),
    "10M-skewed": Case(10_000_000, long_episode=1_000_000),
}
MOST_TIMES = {("10M", "1M"): 12, ("10M-skewed", "1M-skewed"): 12}


def time_prepare(log: Path) -> dict[str, float]:
    with spark_session(conf={"spark.driver.memory": "2g"}) as spark:
        seconds = timed(prepare_all, spark, log, log.with_name("dataset"))
    return {clock: round(value, 1) for clock, value in seconds._asdict().items()}


def measure(case: Case) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_log(log := Path(folder, "log"), case.rows, FEATURES, case.long_episode)
        return in_new_process(time_prepare, log)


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
