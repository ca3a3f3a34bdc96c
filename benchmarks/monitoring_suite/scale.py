"""The whole command on a week that is written out: its time, its memory and its alerts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from cpe_suite.datasets import as_arrow, summary

from monitoring_suite import logs
from monitoring_suite.worlds import save_untrained
from timeloom.pipeline.formats.dataset import SPLITS, DatasetManifest, SplitSize, dataset_schema
from timeloom.pipeline.storage.artifacts import drafting

_GROUP_ROWS = 10_000


def write_week(rows: int, random: np.random.Generator, folder: Path) -> Path:
    """Single decisions of users with 14 each, shuffled, all in the train split."""
    population = logs.Population(rows, "even", random)
    traits, order = population.traits(), random.permutation(rows)
    layout = logs.layout_of(population.sample(50_000)[1], identify=True)
    every = {f"city {code}": float(code) for code in range(1, 2001)}
    features = [
        each.model_copy(update={"categories": every}) if "city" in each.name else each
        for each in layout.features
    ]
    schema = dataset_schema(layout := layout.model_copy(update={"features": tuple(features)}))
    with drafting(folder, DatasetManifest, overwrite=True) as draft:
        with (
            (draft.folder / "train/part.parquet").create() as file,
            pq.ParquetWriter(file, schema, use_dictionary=False) as writer,
        ):
            for places in np.split(order, rows // _GROUP_ROWS):
                user, zeros = population.user_of(places), np.zeros(len(places), np.int64)
                columns = dict.fromkeys(schema.names, zeros) | {
                    "mdp_id": places,
                    "unit": user,
                    "ds": pa.array(f"2026-03-0{day}" for day in range(1, 8)).take(places % 7),
                    "state": population.features(traits[user]),
                    "next_state": np.zeros(
                        (len(places), 1)
                    ),  # Never read, and as large as the rest together.
                    "action_probability": zeros + 1,
                    "reward": random.integers(0, 2, len(places)),
                    "terminal": zeros + 1,
                }
                writer.write_table(
                    pa.table({each.name: as_arrow(columns[each.name], each.type) for each in schema})
                )
        sizes = {
            split: SplitSize(
                rows=(own := rows * (split == "train")), episodes=own, terminal_rows=own, longest_episode=1
            )
            for split in SPLITS
        }
        facts = {"splits": sizes, "reward": summary(np.arange(2)), "has_probabilities": True}
        draft.publish(DatasetManifest(**dict(layout), **facts, dataset_id=folder.name))
    return folder


def run_scale(rows: int, random: np.random.Generator, scratch: Path) -> dict:
    model = save_untrained(write_week(100_000, random, scratch / "before"), scratch / "model")
    flags = [
        "--data",
        write_week(rows, random, scratch / "after"),
        "--model",
        model,
        "--output",
        scratch / "out",
    ]
    process = subprocess.Popen(
        [sys.executable, "-m", "timeloom.jobs", "monitor", *flags, "--overwrite"], stdout=subprocess.DEVNULL
    )
    usage = os.wait4(process.pid, 0)[2]
    found = json.loads((scratch / "out/monitor.json").read_text())
    assert found["rows"] == rows
    return {
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss / 1024,
        "drift": len(found["drift"]),
    }
