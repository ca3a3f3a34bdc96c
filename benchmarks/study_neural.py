"""Each neural method on graph4 with ample data: the worst relative error of each of its estimates.

python benchmarks/study_neural.py [--models linear mlp conv] [--methods M ...] [--episodes N] [--seeds N]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from timeloom.jobs import study

MODELS = ("linear", "mlp", "conv")
TARGET = 0.1


def as_image(features: np.ndarray) -> np.ndarray:
    """A row of two pixels for each layer of the Graph."""
    return features.reshape(len(features), -1, 2)


def measure(model: str, **settings: object) -> str:
    images = "__main__:as_image" if model == "conv" else False
    with tempfile.TemporaryDirectory() as folder:
        study("graph4", folder, model=model, images=images, workers=1, **settings)
        rows = pd.read_parquet(Path(folder, "results")).dropna(subset="model")
    errors = (rows["estimate"] / rows["truth"] - 1).abs().fillna(np.inf)
    names = rows["estimator"].str.partition(".")
    worst = errors.groupby([names[0], names[2].replace("", "dm")]).max().unstack()
    worst["met"] = errors.groupby(names[0]).max() <= TARGET
    worst["CPU seconds"] = rows["seconds"].groupby(names[0]).mean().round(1)
    return worst.rename_axis(index=None, columns=model).round(3).to_string(na_rep="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--methods", nargs="+", default=["all"])
    parser.add_argument("--episodes", type=int, default=400_000)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    settings = vars(parser.parse_args())
    for model in settings.pop("models"):
        print(measure(model, **settings), flush=True)


if __name__ == "__main__":
    main()
