"""Training speed on a GPU, with and without CUDA graphs: python benchmarks/gpu.py. It needs no Spark."""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from stages.inputs import write_dataset

from timeloom.rl import train

ROWS, FEATURES = 200_000, 32
TARGET = 5
CASES = [("dqn", "discrete"), ("cql", "discrete"), ("sac", "continuous"), ("iql", "continuous")]


def steps_per_second(data: Path, model: Path, algorithm: str, graphs: bool, bf16: bool = False) -> float:
    """The median of three stretches, after one that takes the start-up."""
    stretch, times = 1_000 if graphs else 200, []
    settings = {"batch_size": 1024, "network": {"hidden": [256, 256]}, "checkpoint_every": 10**6}
    settings |= {"algorithm": algorithm, "device": "cuda", "cuda_graphs": graphs, "steps": 4 * stretch}
    train(
        data,
        model,
        overwrite=True,
        bf16=bf16,
        log_every=stretch,
        on_metrics=lambda m: times.append(m["time"]),
        **settings,
    )
    return stretch / statistics.median(np.diff(times))


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: steps a second: plain, graph, bf16")
    gains = []
    with tempfile.TemporaryDirectory() as scratch:
        for kind in ("discrete", "continuous"):
            write_dataset(Path(scratch, kind), kind, ROWS, FEATURES)
        for algorithm, kind in CASES:
            plain, graphed, halved = (
                steps_per_second(Path(scratch, kind), Path(scratch, "model"), algorithm, *way)
                for way in ((False, False), (True, False), (True, True))
            )
            gains.append(graphed / plain)
            print(
                f"{algorithm:4} {plain:7,.0f} {graphed:7,.0f} {halved:7,.0f}  {gains[-1]:.1f} times",
                flush=True,
            )
    if min(gains) < TARGET:
        sys.exit(f"A graph is less than {TARGET} times as fast.")


if __name__ == "__main__":
    main()
