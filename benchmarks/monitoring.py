"""How often `monitor` raises a false alarm, how often it names a fault, and what it costs.

Usage: python benchmarks/monitoring.py [--json] [--first-seed N] [--logs N] [--only PART ...] [--work DIR]

With --work it resumes where it was stopped. Empty that folder after changing the code.
"""

import argparse
import json
import logging
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from monitoring_suite.features import FAULTS, run_weeks
from monitoring_suite.logs import USERS
from monitoring_suite.scale import run_scale
from monitoring_suite.worlds import FAMILIES, run_world

MOST_FALSE_ALARMS = 1 / 20
SIZES = {
    "small": {(1_000, 1_000): 6, (100_000, 1_000): 10},
    "large": {(1_000, 10_000_000): 2, (100_000, 10_000_000): 2},
}
"""By the rows in training and in a week, the weeks that each training log is held against."""
PARTS = (*SIZES, "worlds", "scale")


def cases(part: str, seeds: range, scratch: Path) -> Iterator[tuple[str, int, Callable[[], dict]]]:
    def random(name: str, seed: int) -> np.random.Generator:
        return np.random.default_rng([seed, zlib.crc32(name.encode())])

    for (before, rows), weeks in SIZES.get(part, {}).items():
        for users in USERS:
            name = f"{before:,} then {rows:,} rows, {users}"
            yield from (
                (name, seed, partial(run_weeks, before, rows, users, weeks, random(name, seed)))
                for seed in seeds
            )
    for family in FAMILIES if part == "worlds" else ():
        yield from ((family, seed, partial(run_world, family, seed, scratch)) for seed in seeds)
    for rows in (2_500_000, 10_000_000) if part == "scale" else ():
        yield f"{rows:,} rows", seeds[0], partial(run_scale, rows, random(part, seeds[0]), scratch)


def summarise(part: str, runs: list[dict]) -> dict:
    if part == "scale":
        return runs[0]
    if part == "worlds":
        counts = {key: sum(bool(run[key]) for run in runs) for key in ("alerts", "expected", "covered")}
        return {"weeks": len(runs), **counts, "messages": [each for run in runs for each in run["alerts"]]}
    found = {}
    for form in ("statistics", "manifest"):
        weeks = [week for run in runs for week in run["false"][form]]
        found[form] = {"weeks": len(weeks), "false_alarms": sum(map(bool, weeks))}
        for fault in FAULTS:
            missed = Counter(name.rpartition("_")[0] for run in runs for name in run[fault][form])
            total = sum(run[fault]["cases"] for run in runs)
            found[form][fault] = {"named": total - missed.total(), "of": total, "missed": dict(missed)}
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--logs", type=int, default=2, help="training logs, or worlds, in each case")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--work", type=Path)
    options, results = parser.parse_args(), {}
    logging.getLogger("timeloom").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        (work := options.work or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for part in options.only:
            runs: dict[str, list[dict]] = {}
            for name, seed, run in cases(
                part, range(options.first_seed, options.first_seed + options.logs), Path(scratch)
            ):
                if not (file := work / f"{name} {seed}.json").exists():
                    file.write_text(json.dumps(run()))
                runs.setdefault(name, []).append(json.loads(file.read_text()))
            results[part] = {name: summarise(part, each) for name, each in runs.items()}
    for part in () if options.json else results.values():
        for name, found in part.items():
            print(name, *(f"  {key}: {value}" for key, value in found.items()), sep="\n")
    if options.json:
        print(json.dumps(results))
    pooled = ([each["statistics"] for each in results[part].values()] for part in SIZES if part in results)
    rates = [sum(x["false_alarms"] for x in each) / sum(x["weeks"] for x in each) for each in pooled]
    return int(max(rates, default=0) > MOST_FALSE_ALARMS)


if __name__ == "__main__":
    sys.exit(main())
