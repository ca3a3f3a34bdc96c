"""Training speed on a GPU, with and without CUDA graphs: python benchmarks/gpu.py. It needs no Spark."""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from timeloom.pipeline.artifacts import drafting
from timeloom.pipeline.dataset import (
    SPLITS,
    Actions,
    DatasetManifest,
    Layout,
    SplitSize,
    Spread,
    dataset_schema,
)
from timeloom.pipeline.features.feature import Feature
from timeloom.rl import train

ROWS, FEATURES, ACTIONS = 200_000, 32, 4
TARGET = 5
CASES = [("dqn", "discrete"), ("cql", "discrete"), ("sac", "continuous"), ("iql", "continuous")]


def write_noise(folder: Path, kind: str) -> None:
    """A dataset of random numbers: speed does not depend on what they are."""
    random = np.random.default_rng(0)
    vector = [Feature(id=i, name=str(i), type="continuous_action", low=-1, high=1) for i in range(ACTIONS)]
    choices = {"names": [str(i) for i in range(ACTIONS)]} if kind == "discrete" else {"features": vector}
    features = [Feature(id=i, name=str(i), type="continuous") for i in range(FEATURES)]
    layout = Layout(features=features, actions=Actions(kind=kind, **choices))

    def column(field: pa.Field) -> pa.Array:
        if not pa.types.is_list(field.type):
            return pa.array(random.integers(2, size=ROWS)).cast(field.type)
        width = FEATURES if field.name.endswith("state") else ACTIONS
        return pa.FixedSizeListArray.from_arrays(random.uniform(-1, 1, ROWS * width), width).cast(field.type)

    empty = SplitSize(rows=0, episodes=0, terminal_rows=0, longest_episode=0)
    splits = dict.fromkeys(SPLITS, empty) | {"train": empty.model_copy(update={"rows": ROWS})}
    reward = Spread(low=0, high=1, mean=0.5, stddev=0.5)
    with drafting(folder, DatasetManifest, overwrite=False) as draft:
        with (draft.folder / "train/part.parquet").create() as file:
            pq.write_table(pa.table({field.name: column(field) for field in dataset_schema(layout)}), file)
        draft.publish(
            DatasetManifest(
                **dict(layout), dataset_id=kind, splits=splits, reward=reward, has_probabilities=False
            )
        )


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
            write_noise(Path(scratch, kind), kind)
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
