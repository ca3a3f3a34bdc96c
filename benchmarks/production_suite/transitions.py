"""What a peer learns from, and how what it learned acts in a world."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq

from production_suite.cases import as_numbers
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.formats.feature import Feature
from timeloom.pipeline.worlds.world import Policy, World

Scores = Callable[[np.ndarray], np.ndarray]
"""From states, as `Transitions` holds them, to [rows, actions]. The highest allowed one is taken."""


@dataclass(frozen=True, eq=False)
class Transitions:
    """A dataset's train split, in the order of episodes and steps: a row's next state is in the next row."""

    features: tuple[Feature, ...]
    actions: tuple[str, ...]
    user: np.ndarray
    """Numbered from 0."""
    state: np.ndarray
    """[rows, features]. A text is its position among the feature's texts, and a missing value is NaN."""
    action: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray
    has_next: np.ndarray

    @classmethod
    def read(cls, folder: Path) -> "Transitions":
        manifest = Dataset.open(folder).manifest
        plain = ["action", "action_probability", "reward", "terminal", "has_next"]
        table = pq.read_table(folder / "train", columns=["mdp_id", "sequence_number", "state", *plain])
        table = table.sort_by([("mdp_id", "ascending"), ("sequence_number", "ascending")])
        user = pd.factorize(table["mdp_id"].to_numpy())[0]
        stored = pc.list_flatten(table["state"]).to_numpy().reshape(table.num_rows, -1)
        state = _with_positions(stored, manifest.features)
        columns = (table[name].to_numpy() for name in plain)
        return cls(manifest.features, manifest.actions.names, user, state, *columns)

    @property
    def is_whole(self) -> np.ndarray:
        """The rows of which the log tells what followed."""
        return self.terminal | self.has_next

    @property
    def texts(self) -> list[int]:
        """The columns of `state` that are categories."""
        return [column for column, feature in enumerate(self.features) if feature.categories]

    def greedy_policy(self, world: World, scores: Scores) -> Policy:
        order, names = world.action_indices(self.actions), np.array(self.actions, object)
        offsets = np.array([feature.offset for feature in self.features])

        def choose(frame: pd.DataFrame) -> np.ndarray:
            stored = (as_numbers(frame, self.features) - offsets).astype(np.float32)
            allowed = world.process.allowed[world.state_of(frame)][:, order]
            return names[np.where(allowed, scores(_with_positions(stored, self.features)), -np.inf).argmax(1)]

        return choose


def _with_positions(stored: np.ndarray, features: tuple[Feature, ...]) -> np.ndarray:
    state = stored.copy()
    for column, feature in enumerate(features):
        if feature.categories:
            codes = np.float32(np.array(sorted(feature.categories.values())) - feature.offset)
            state[:, column] = np.searchsorted(codes, stored[:, column])
    return state
