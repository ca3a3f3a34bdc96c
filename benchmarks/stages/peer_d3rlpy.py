"""d3rlpy's side of train.py. It runs in d3rlpy's own environment, and answers each line of JSON with one."""

import json
import sys
import time
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import d3rlpy
import numpy as np
import torch

VERSION = "2.8.1"
CONFIGS = {
    "Double DQN": (d3rlpy.algos.DoubleDQNConfig, [""]),
    "discrete CQL": (d3rlpy.algos.DiscreteCQLConfig, [""]),
    "SAC": (d3rlpy.algos.SACConfig, ["actor_", "critic_"]),
    "IQL": (d3rlpy.algos.IQLConfig, ["actor_", "critic_", "value_"]),
}
"""With the prefixes of each one's networks."""


@cache
def dataset(kind: str, rows: int, features: int, actions: int, episode: int) -> d3rlpy.dataset.MDPDataset:
    random, is_discrete = np.random.default_rng(0), kind == "discrete"
    chosen = random.integers(actions, size=rows) if is_discrete else random.uniform(-1, 1, (rows, actions))
    return d3rlpy.dataset.MDPDataset(
        observations=random.uniform(-1, 1, (rows, features)).astype(np.float32),
        actions=chosen if is_discrete else chosen.astype(np.float32),
        rewards=random.random(rows, np.float32),
        terminals=(np.arange(1, rows + 1) % episode == 0).astype(np.float32),
    )


def seconds(name: str, hidden: list[int], batch: int, warm_up: int, steps: int, **data: Any) -> list[float]:
    """Wall and CPU time of `steps` updates in `fit`, with no progress bar and no files."""
    config, networks = CONFIGS[name]
    encoders = {f"{each}encoder_factory": d3rlpy.models.VectorEncoderFactory(hidden) for each in networks}
    clocks = []
    config(batch_size=batch, **encoders).create(device="cpu:0").fit(
        dataset(**data),
        n_steps=warm_up + steps,
        n_steps_per_epoch=warm_up + steps,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        callback=lambda *_: clocks.append((time.perf_counter(), time.process_time())),
    )
    return np.subtract(clocks[-1], clocks[warm_up - 1]).tolist()


def main() -> None:
    if d3rlpy.__version__ != VERSION:
        sys.exit(f"This is d3rlpy {d3rlpy.__version__}, not {VERSION}.")
    torch.set_num_threads(1)
    for line in sys.stdin:
        with redirect_stdout(None):  # d3rlpy logs there.
            answer = seconds(**json.loads(line))
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
