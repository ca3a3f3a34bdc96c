"""Logs of 100 features of ten kinds, whose rows come in users, and the faults that can be put into them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from cpe_suite.datasets import as_arrow
from scipy.special import ndtr

from timeloom.pipeline.features.identify import identify_feature
from timeloom.pipeline.features.settings import FeatureSettings
from timeloom.pipeline.formats.dataset import Actions, Layout, SummaryStats
from timeloom.pipeline.formats.feature import Feature
from timeloom.pipeline.formats.identifiers import feature_id
from timeloom.rl.monitoring.window import Sample
from timeloom.rl.task import Task

ROWS_OF_A_USER = 14
USERS = ("single", "even", "skewed")
"""One row each; 14 each; or 14 on average, log-normal with a sigma of 1.5."""
CORRELATIONS = (0.0, 0.6, 1.0)
"""Of the normal number behind a feature, between two rows of a user. At 1 it is fixed for the user."""

_ZIPF = np.cumsum(1 / np.arange(1, 2001))
KINDS = {
    "normal": lambda z: z,
    "log_normal": lambda z: np.exp(2 * z),
    "pareto": lambda z: ndtr(-z).clip(min=1e-12) ** -1.25,
    "share": ndtr,
    "count": lambda z: np.floor(np.exp(0.5 + 0.7 * z)),
    "mostly_zero": lambda z: np.where(z > 0.84, np.exp(3 * z), 0),
    "rare_flag": lambda z: z > 2.05,
    "half_missing": lambda z: np.where(z > 0, 50 + 10 * z, np.nan),
    "plan": lambda z: 1 + np.searchsorted([0.5, 0.8, 0.95], ndtr(z)),
    "city": lambda z: 1 + np.searchsorted(_ZIPF / _ZIPF[-1], ndtr(z)),
}
TEXTS = ("plan", "city")
FEATURES = [(f"{kind}_{at}", kind, CORRELATIONS[at % 3]) for kind in KINDS for at in range(10)]
ACTIONS = Actions(kind="discrete", names=("email", "none"))
_RENAMED = 5000


@dataclass
class Population:
    """The users of a log of `rows` rows."""

    rows: int
    users: str
    random: np.random.Generator

    def __post_init__(self) -> None:
        self._count = self.rows // (1 if self.users == "single" else ROWS_OF_A_USER)
        self._activity = self.random.standard_normal(self._count)
        sizes = np.exp(1.5 * self._activity * (self.users == "skewed"))
        self._ends = np.cumsum(sizes / sizes.sum() * self.rows)

    def sample(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The users and the features of so many random rows."""
        places = self.random.choice(self.rows, min(most, self.rows), replace=False)
        users, user = np.unique(self.user_of(places), return_inverse=True)
        return user, self.features(self.traits(users)[user])

    def user_of(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._ends, places + 0.5)

    def traits(self, users: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """One feature of each kind tells how active the user is, by a correlation of 0.8."""
        activity = self._activity[users, None]
        traits = self.random.standard_normal((len(activity), len(FEATURES)), np.float32)
        traits[:, 2::10] = 0.8 * activity + 0.6 * traits[:, 2::10]
        return traits

    def features(self, traits: np.ndarray) -> np.ndarray:
        share = np.array([correlation for *_, correlation in FEATURES], np.float32)
        z = np.sqrt(share) * traits + np.sqrt(1 - share) * self.random.standard_normal(
            traits.shape, np.float32
        )
        blocks = zip(KINDS.values(), np.split(z, len(KINDS), axis=1), strict=True)
        return np.hstack([np.asarray(shape(block), np.float32) for shape, block in blocks])


def broken(state: np.ndarray, fault: str, random: np.random.Generator) -> tuple[np.ndarray, list[int]]:
    """The fault in every feature that can have it, and which those are."""
    state, kinds = state.copy(), np.array([kind for _, kind, _ in FEATURES])
    if fault == "missing":
        state[random.random(state.shape) < 1 / 3] = np.nan
        return state, list(range(len(kinds)))
    if fault == "renamed":  # The commonest city has 12% of the rows, and the second plan 30%.
        for kind, code in (("city", 1), ("plan", 2)):
            state[(state == code) & (kinds == kind)] = _RENAMED
        return state, np.flatnonzero(np.isin(kinds, TEXTS)).tolist()
    numbers = np.flatnonzero(~np.isin(kinds, [*TEXTS, "rare_flag"]))
    state[:, numbers] *= random.choice([1e-3, 0.01, 1 / 60, 60, 100, 1e3], len(numbers))
    return state, numbers.tolist()


def layout_of(state: np.ndarray, identify: bool = False) -> Layout:
    """Only a model's features need their types identified: a later dataset's are never read."""
    features = []
    for (name, kind, _), values in zip(FEATURES, state.T, strict=True):
        present = values[~np.isnan(values)]
        texts = {f"{kind} {code:g}": float(code) for code in np.unique(present)} if kind in TEXTS else {}
        share, plain = (
            1 - len(present) / len(values),
            Feature(id=feature_id(name), name=name, type="untouched", categories=texts),
        )
        known = identify and identify_feature(
            plain.id, name, present, FeatureSettings(), categories=texts, missing_share=share
        )
        features.append(known or plain)
    return Layout(features=features, actions=ACTIONS)


def task_of(layout: Layout) -> Task:
    reward = SummaryStats(low=0, high=1, mean=0.5, stddev=0.5)
    return Task(features=layout.features, actions=ACTIONS, reward=reward, longest_episode=1)


def sample_of(user: np.ndarray, state: np.ndarray) -> Sample:
    """As `monitor` draws it from a dataset of single decisions."""
    columns = {"state": as_arrow(state, pa.list_(pa.float32())), "has_next": np.zeros(len(user), bool)}
    return Sample(pa.table(columns), user, np.ones(len(user)))
