"""How often the intervals and verdicts of `evaluate` on slates are right, over fresh logs.

Usage: python benchmarks/slate_cpe.py [--case NAME ...] [--seeds N]
"""

import argparse
import logging
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from timeloom.pipeline.formats.dataset import (
    SPLITS,
    Actions,
    DatasetManifest,
    Layout,
    Slates,
    SplitSize,
    SummaryStats,
    dataset_schema,
)
from timeloom.pipeline.formats.feature import Feature
from timeloom.pipeline.progress import log as progress_log
from timeloom.pipeline.storage.artifacts import drafting
from timeloom.rl import evaluate, train
from timeloom.rl.models.files import load_model
from timeloom.rl.slates.choosing import draw_slates

EPISODES, TRUTH_EPISODES, GAMMA = 2000, 200_000, 0.9
POLICIES = {"best": (1, 0.0), "exploring": (1, 0.5), "worst": (-1, 0.1)}
"""The sign of the rewards that each is trained on, and its epsilon."""


def by_position(shown: np.ndarray) -> np.ndarray:
    """The chance of a click is an item's one feature, over its position."""
    return shown / np.arange(1, shown.shape[1] + 1)


def repetitive(shown: np.ndarray) -> np.ndarray:
    """An item that is like the one before it is seldom clicked."""
    return by_position(shown) * (3 * np.abs(np.diff(shown, prepend=-1))).clip(max=1)


@dataclass(frozen=True)
class Case:
    size: int
    candidates: int
    clicks: Callable[[np.ndarray], np.ndarray] = by_position
    weigh: Callable[[np.ndarray], np.ndarray] = np.ones_like
    logs_weights: bool = False
    is_declared: bool = True
    steps: int = 1


CASES = {
    "uniform": Case(2, 5, is_declared=False),
    "many_slates": Case(3, 10),
    "logger_weights": Case(3, 6, weigh=lambda items: np.exp(-2 * items), logs_weights=True),
    "unknown_logger": Case(2, 5, weigh=lambda items: np.exp(3 * items)),
    "hidden_items": Case(
        2, 5, lambda shown: by_position(shown * (shown < 0.95)), lambda items: 1e-12 + (items < 0.95)
    ),
    "interacting": Case(2, 5, repetitive, is_declared=False),
    "falsely_declared": Case(3, 10, repetitive),
    "episodes": Case(2, 3, steps=2),
}


def play(case: Case, rows: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Candidates, the logger's weights, and its order of all of them."""
    items = random.random((rows, case.candidates), np.float32)
    weights = case.weigh(items.astype(np.float64))
    return items, weights, np.argsort(-np.log(weights) - random.gumbel(size=items.shape), axis=1)


def split_columns(case: Case, random: np.random.Generator, sign: int) -> dict[str, np.ndarray]:
    row = np.arange(EPISODES * case.steps)
    items, weights, order = play(case, len(row), random)
    slate, ranked, step = order[:, : case.size], np.take_along_axis(weights, order, 1), row % case.steps
    earned = sign * (random.random(slate.shape) < case.clicks(np.take_along_axis(items, slate, 1)))
    seen = {
        "state": step[:, None],
        "action": slate,
        "candidates": items,
        "candidate_values": np.ones_like(items),
    }
    return {
        **seen,
        **{f"next_{name}": np.roll(column, -1, 0) for name, column in seen.items()},
        **dict.fromkeys(("mdp_id", "unit", "ds"), (row // case.steps).astype(str)),
        **dict.fromkeys(("sequence_number", "time_since_first"), step),
        **{"sequence_number_ordinal": step + 1, "time_diff": 1 + 0 * row, "truncated": row < 0},
        **{"terminal": step == case.steps - 1, "has_next": step < case.steps - 1},
        **{"reward": earned.sum(1), "position_rewards": earned, "clicks": earned != 0, "best_slate": slate},
        "action_probability": (ranked / ranked[:, ::-1].cumsum(1)[:, ::-1])[:, : case.size].prod(1),
        "logger_weights": weights,
    }


def write_dataset(case: Case, folder: Path, seed: int, sign: int = 1) -> Path:
    """As `prepare` would, but without starting Spark."""
    logged = ("position_rewards", *["logger_weights"] * case.logs_weights)
    slates = Slates(size=case.size, most_candidates=case.candidates, columns=logged)
    feature = [Feature(id=0, name="0", type="untouched", high=1)]
    layout = Layout(
        features=feature, actions=Actions(kind="slate", features=feature, slates=slates), masked=False
    )
    size = SplitSize(
        rows=EPISODES * case.steps, episodes=EPISODES, terminal_rows=EPISODES, longest_episode=case.steps
    )
    with drafting(folder, DatasetManifest, overwrite=True) as draft:
        for index, split in enumerate(SPLITS):
            columns = split_columns(case, np.random.default_rng([seed, index]), sign)
            table = {
                each.name: pa.array(columns[each.name].tolist()).cast(each.type)
                for each in dataset_schema(layout)
            }
            with (draft.folder / f"{split}/part.parquet").create() as file:
                pq.write_table(pa.table(table), file)
        reward = columns["reward"]
        spread = SummaryStats(low=reward.min(), high=reward.max(), mean=reward.mean(), stddev=reward.std())
        facts = {"splits": dict.fromkeys(SPLITS, size), "reward": spread, "has_probabilities": True}
        draft.publish(DatasetManifest(**dict(layout), **facts, dataset_id=str(seed)))
    return folder


def step_values(case: Case, model: Path | None) -> np.ndarray:
    """The true reward at each step of an episode, of a model or of the logger."""
    random, found = np.random.default_rng(0), []
    for step in range(case.steps):
        items, _, order = play(case, TRUTH_EPISODES, random)
        slate = order[:, : case.size]
        if model:
            policy, allowed = load_model(model).model, torch.ones(items.shape, dtype=torch.bool)
            state = torch.full((len(items), 1), float(step))
            scorer = policy.slate_scorer(state, allowed, torch.from_numpy(items)[..., None])
            uniform = torch.from_numpy(random.random(slate.shape))
            slate = draw_slates(scorer, allowed, policy.settings.policy, uniform)[0].numpy()
        found.append(case.clicks(np.take_along_axis(items, slate, 1)).sum(1).mean())
    return np.array(found)


def run_case(case: Case, seeds: int, work: Path) -> Counter:
    """Each log judges one of the policies, in turn. They are trained on rewards that add over positions."""
    models, counts, discounts = [], Counter(), GAMMA ** np.arange(case.steps)
    settings = {
        "algorithm": "slateq",
        "steps": 200,
        "average_steps": 1,
        "learning_rate": 0.01,
        "gamma": GAMMA,
    }
    for name, (sign, epsilon) in POLICIES.items():
        data = write_dataset(Case(case.size, case.candidates), work / "data", seeds, sign)
        train(
            data,
            work / name,
            overwrite=True,
            policy={"epsilon": epsilon},
            network={"hidden": [8]},
            **settings,
        )
        models.append((work / name, step_values(case, work / name)))
    logged = step_values(case, None) @ discounts
    for seed in range(seeds):
        (model, truth), data = models[seed % len(models)], write_dataset(case, work / "data", seed)
        # The log is new to the model, which cannot know that: it has no provenance.
        trusted = {"trust_holdout": True, "trust_additivity": case.is_declared}
        report = evaluate(data, model, fit_steps=200, fit_width=32, seed=seed, **trusted)
        value = truth @ discounts
        intervals = [
            ("headline", report["headline"], value),
            ("difference", report["difference"], value - logged),
        ]
        for name, found in report["estimates"].items():
            if found["reliable"] and name.startswith("step_"):
                intervals.append((name, found, truth.mean()))
        for name, found, wanted in intervals:
            counts[name] += bool(found)
            counts[name, "held"] += bool(found and found["lower"] <= wanted <= found["upper"])
        counts["verdict"] += report["verdict"] != "inconclusive"
        counts["verdict", "held"] += report["verdict"] == ("better" if value > logged else "worse")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=60)
    chosen, wrong = parser.parse_args(), 0
    progress_log.setLevel(logging.WARNING)
    for name in chosen.case:
        with tempfile.TemporaryDirectory() as work:
            counts = run_case(CASES[name], chosen.seeds, Path(work))
        cells = (f"{key} {counts[key, 'held']} of {counts[key]}" for key in counts if isinstance(key, str))
        print(f"{name}: {', '.join(cells)}", flush=True)
        if name != "falsely_declared":
            wrong += counts["verdict"] - counts["verdict", "held"]
    sys.exit(wrong > 0.02 * chosen.seeds * len(chosen.case))


if __name__ == "__main__":
    main()
