"""The benchmark's logs and cases. What is made for them is kept in a work folder.

`inputs/` holds datasets, models and truths, which no change to `evaluate` outdates.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pandas as pd
from cpe_suite.cases import remembered

from production_suite.datasets import prepare_log, write_log
from production_suite.icu_sepsis import icu_sepsis
from production_suite.policies import constant_action, untrained_policies
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.formats.feature import Feature
from timeloom.pipeline.worlds.families import make_world
from timeloom.pipeline.worlds.truth import Truth, truth
from timeloom.pipeline.worlds.world import Policy, World
from timeloom.rl import load_policy, train
from timeloom.rl.models.files import load_model

HELD_OUT_FAMILIES = ("churn", "revenue", "icu_sepsis")
PARTS = ("development", "held_out")
POLICIES = ("trained", "logger", "no_exploration", "leans_better", "leans_worse", "best", "constant", "rule")

_TRAINING = {"steps": 1_000, "cpe": False}


@dataclass(frozen=True)
class Log:
    """One log of one world."""

    family: str
    seed: int
    rows: int = 100_000
    features: int | None = None
    """By default, as the seed draws it."""
    through_spark: bool = False
    with_metrics: bool = False
    """They cost time, and only the reward is graded. A log that goes through Spark has them anyway."""

    @property
    def name(self) -> str:
        return f"{self.family}-{self.seed}"

    @property
    def part(self) -> str:
        return "held_out" if self.family in HELD_OUT_FAMILIES or self.seed % 2 else "development"

    def world(self) -> World:
        if self.family == "icu_sepsis":
            return icu_sepsis(self.seed)
        return make_world(self.family, self.seed, features=self.features)


_BY_FAMILY = (
    (Log("fatigue", 0, 150_000), Log("fatigue", 1), Log("fatigue", 2), Log("fatigue", 3, 300_000)),
    (Log("churn", 1, through_spark=True), Log("churn", 3, 150_000), Log("churn", 5)),
    (Log("no_effect", 1), Log("no_effect", 0), Log("no_effect", 3), Log("no_effect", 4)),
    (Log("habit", 2, 180_000), Log("habit", 1, 120_000), Log("habit", 6, 120_000), Log("habit", 3, 180_000)),
    (Log("revenue", 1, 200_000), Log("revenue", 3, through_spark=True), Log("revenue", 5)),
    (
        Log("hidden_fatigue", 1),
        Log("hidden_fatigue", 0, through_spark=True),
        Log("hidden_fatigue", 3, 200_000),
        Log("hidden_fatigue", 4, 150_000),
    ),
    (Log("near_best", 1, 150_000), Log("near_best", 0, 150_000), Log("near_best", 3, features=200)),
    (Log("coupons", 0, 150_000), Log("coupons", 1, through_spark=True), Log("coupons", 3, 200_000)),
    (Log("icu_sepsis", 1), Log("icu_sepsis", 3, 150_000)),
)
LOGS = tuple(log for turn in zip_longest(*_BY_FAMILY) for log in turn if log)
"""The families take turns, so that a run that is stopped early covers them all."""

FAMILIES = tuple(logs[0].family for logs in _BY_FAMILY)
_SIZES = (180_000, 200_000, 240_000, 270_000, 300_000)
LEARNING_LOGS = tuple(
    Log(family, seed, _SIZES[(seed // 2 + place) % len(_SIZES)])
    for seed in (1, 3, 5, 7, 9, 0, 2, 4, 6, 8)
    for place, family in enumerate(FAMILIES)
    if seed % 2 or family not in HELD_OUT_FAMILIES
)
"""In each part, a family has one log of each size."""

TIMED = Log("fatigue", 4, 200_000, features=40, with_metrics=True)


@dataclass(frozen=True)
class Bench:
    """All that belongs to one log."""

    log: Log
    work: Path

    @cached_property
    def world(self) -> World:
        return self.log.world()

    @property
    def folder(self) -> Path:
        return self.work / "inputs" / self.log.name

    def dataset(self) -> Path:
        folder, log = self.folder / "dataset", self.log
        if not (folder / "manifest.json").exists():
            write = prepare_log if log.through_spark else partial(write_log, with_metrics=log.with_metrics)
            write(self.world, log.rows, log.seed, folder)
        return folder

    def model(self) -> Path:
        """CQL, which stays near the logger, for half of the seeds. DQN, which does not, for the others."""
        folder, algorithm = self.folder / "trained", ("cql", "dqn")[self.log.seed // 2 % 2]
        if not (folder / "manifest.json").exists():
            train(self.dataset(), folder, overwrite=True, algorithm=algorithm, **_TRAINING)
        return folder

    def policy(self, name: str) -> Policy:
        """As a callable on raw features."""
        return model_policy(self.world, self.model()) if name == "trained" else self._untrained[name]

    def argument(self, name: str) -> Path | str | Policy:
        """What `evaluate` is given."""
        if name == "constant":
            return f"constant:{constant_action(self.world, self.log.seed)}"
        return self.model() if name == "trained" else self.policy(name)

    def truth(self, name: str, gamma: float, horizon: int | None) -> Truth:
        file = self.folder / "truths" / f"{name}-{gamma}-{horizon}.json"
        return Truth(**remembered(file, lambda: asdict(truth(self.world, self.policy(name), gamma, horizon))))

    def episodes(self, split: str = "eval") -> int:
        sizes = Dataset.open(self.dataset()).manifest.splits
        return sum(size.episodes for name, size in sizes.items() if split in (name, "all"))

    @cached_property
    def _untrained(self) -> dict[str, Policy]:
        return untrained_policies(self.world, self.log.seed)


def model_policy(world: World, folder: Path) -> Policy:
    """A model that was trained on a world's log, as a callable that `truth` takes."""
    policy, features = load_policy(folder), load_model(folder).model.task.features
    order = world.action_indices(policy.action_names)

    def probabilities(frame: pd.DataFrame) -> pd.DataFrame:
        allowed = world.process.allowed[world.state_of(frame)][:, order]
        return pd.DataFrame(policy(as_numbers(frame, features), allowed), columns=policy.action_names)

    return probabilities


def as_numbers(frame: pd.DataFrame, features: Sequence[Feature]) -> np.ndarray:
    """Raw features as [rows, features], with each text as its code."""
    columns = [frame[f.name].map(f.categories) if f.categories else frame[f.name] for f in features]
    return np.column_stack(columns)
