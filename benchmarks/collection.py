"""The rate of `collect` beside a bare loop, its peak memory at ten times the rows, and the cost of a sample.

python benchmarks/collection.py [--only rate|memory|replay] [--repeats 3] [--json]
"""

import argparse
import json
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import gymnasium
from gymnasium.envs.registration import find_highest_version

from timeloom.pipeline.collection.collecting import collect
from timeloom.pipeline.collection.filling import fill_buffer
from timeloom.pipeline.replay.buffer import ReplayBuffer
from timeloom.pipeline.replay.prioritized import PrioritizedReplayBuffer

Result = dict[str, Any]

# For each environment, the rows to collect and the least share of the bare loop's rate.
RATES = {
    "CartPole-v1": (500_000, 4.0),
    "Pendulum-v1": (40_000, 0.6),
    "Acrobot-v1": (30_000, 0.6),
    "FrozenLake-v1": (50_000, 0.6),
    "Blackjack-v1": (20_000, 0.6),
    f"Taxi-v{find_highest_version(None, 'Taxi')}": (30_000, 0.6),
}
BARE_STEPS = 20_000
MEMORY_ROWS = 500_000


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def bare_loop(env: gymnasium.Env[Any, Any]) -> None:
    env.reset(seed=0)
    for _ in range(BARE_STEPS):
        _, _, terminal, truncated, _ = env.step(env.action_space.sample())
        if terminal or truncated:
            env.reset()


def to_parquet(name: str, rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        collect(name, rows, folder)


def rate(repeats: int) -> Iterator[Result]:
    for name, (rows, target) in RATES.items():
        work = (partial(bare_loop, gymnasium.make(name)), partial(to_parquet, name, rows))
        pairs = [(BARE_STEPS / seconds(work[0]), rows / seconds(work[1])) for _ in range(repeats)]
        bare, ours = (statistics.median(rates) for rates in zip(*pairs, strict=True))
        result = {"name": f"{name} rate over bare loop", "value": round(ours / bare, 2), "target": target}
        yield result | {"met": ours >= target * bare, "rows_per_second": round(ours), "bare": round(bare)}


def peak_mib(rows: int) -> int:
    to_parquet("CartPole-v1", rows)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def memory(_: int) -> Iterator[Result]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        small, large = fresh.map(peak_mib, [MEMORY_ROWS, 10 * MEMORY_ROWS])
    result = {"name": "peak memory at ten times the rows", "value": round(large / small, 2), "target": 1.2}
    yield result | {"met": large <= 1.2 * small, "mib": [small, large]}


def replay(repeats: int) -> Iterator[Result]:
    for kind, steps in [(ReplayBuffer, 1), (ReplayBuffer, 3), (PrioritizedReplayBuffer, 1)]:
        buffer = fill_buffer("CartPole-v1", 100_000, kind(110_000, multi_steps=steps))
        each = statistics.median(seconds(partial(buffer.sample, 512)) for _ in range(500 * repeats))
        yield {
            "name": f"{kind.__name__}, {steps}-step: microseconds for 512 rows",
            "value": round(each * 1e6),
        }


def main() -> None:
    groups = {"memory": memory, "rate": rate, "replay": replay}  # A child starts from its parent's peak.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=groups)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = [
        row for name in groups if options.only in (None, name) for row in groups[name](options.repeats)
    ]
    lines = (", ".join(f"{key}: {value}" for key, value in row.items()) for row in results)
    print(json.dumps({"results": results}) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
