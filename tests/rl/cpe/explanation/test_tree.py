import numpy as np
import pandas as pd
import pytest

from timeloom.pipeline.formats.feature import Feature
from timeloom.rl.cpe.explanation.rules import holds, wording
from timeloom.rl.cpe.explanation.tree import MOST_SEGMENTS, TrainingEpisodes, grow_rules
from timeloom.rl.cpe.policies.frames import state_frame

COUNT = 4000
LANDS = ["de", "fr", "it", "new zealand", "pl", "se", "uk", "us"]
FEATURES = [
    Feature(id=0, name="price", type="untouched"),
    Feature(id=1, name="land", type="untouched", categories={name: at for at, name in enumerate(LANDS)}),
    Feature(id=2, name="days", type="untouched"),
    Feature(id=3, name="seen_at", type="untouched", offset=1.7e9),
]


def states(seed=0):
    random = np.random.default_rng(seed)
    days = np.where(random.random(COUNT) < 0.3, np.nan, random.integers(100, size=COUNT))
    columns = [random.integers(10, size=COUNT) / 10, random.integers(8, size=COUNT), days]
    return np.column_stack([*columns, random.uniform(0, 1e6, COUNT)]).astype(np.float32)


def rules(acts=lambda frame: 0, gain=lambda frame: 0, seed=0, judged=COUNT):
    first, ones = states(seed), np.ones(COUNT)
    frame, noise = state_frame(FEATURES, first), np.random.default_rng(seed + 99).normal(size=COUNT)
    actions = (ones * np.asarray(acts(frame)))[:, None]
    sample = TrainingEpisodes(first, ones, noise + np.asarray(gain(frame)), actions, ones)
    with np.errstate(all="ignore"):
        return {wording(rule, frame): rule for rule in grow_rules(FEATURES, sample, judged)}


@pytest.mark.parametrize(
    ("acts", "expected"),
    [
        (lambda x: x.price <= 0.3, {"price <= 0.3", "price > 0.3"}),
        (lambda x: x.seen_at > 1_700_400_000, {"seen_at <= 1700400000", "seen_at > 1700400000"}),
        (lambda x: x.days.isna(), {"days is missing", "days is not missing"}),
        (lambda x: x.days > 30, {"days > 30", "days <= 30 or days is missing"}),
        (lambda x: x.days <= 30, {"days <= 30", "days > 30 or days is missing"}),
        (lambda x: x.land == "new zealand", {'land = "new zealand"', 'land != "new zealand"'}),
        (
            lambda x: x.land.isin(["de", "pl", "uk"]),
            {"land in (de, pl, uk)", "land not in (de, pl, uk)"},
        ),
        (
            lambda x: x.price.between(0.3, 0.6),
            {"price <= 0.2", "price > 0.2 and price <= 0.6", "price > 0.6"},
        ),
        (
            lambda x: (x.price > 0.2) & (x.days > 60),
            {"days <= 60 or days is missing", "days > 60 and price <= 0.2", "days > 60 and price > 0.2"},
        ),
    ],
)
def test_a_policy_of_thresholds_is_read_back_exactly(acts, expected):
    assert set(rules(acts)) == expected


def test_categories_that_lose_are_listed_together():
    found = rules(gain=lambda x: np.where(x.land.isin(["fr", "se"]), -0.5, 0.5))
    assert set(found) == {"land in (fr, se)", "land not in (fr, se)"}


def test_noise_alone_is_seldom_split():
    assert sum(list(rules(seed=seed)) == ["all episodes"] for seed in range(10)) >= 9


def test_too_few_judged_episodes_are_not_split():
    assert list(rules(lambda x: x.price > 0.4, judged=100)) == ["all episodes"]


def test_rules_partition_even_states_that_training_never_showed():
    found = rules(lambda x: x.price + (x.land == "de") / 2 + x.days.fillna(50) / 100)
    strange = pd.DataFrame({"price": [np.nan, 9, -9], "land": ["xx", None, "de"], "days": [-1, 1e9, np.nan]})
    frame = pd.concat([state_frame(FEATURES, states(1)), strange])
    assert len(found) == MOST_SEGMENTS
    assert (sum(holds(rule, frame) for rule in found.values()) == 1).all()
