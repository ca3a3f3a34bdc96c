"""Parametric, continuous and slate policies whose best choice turns round with the second feature."""

import numpy as np
import pytest

from timeloom.pipeline.formats.dataset import Actions, Slates
from timeloom.pipeline.formats.feature import Feature
from timeloom.rl import evaluate

ROWS = 1200
SETTINGS = {"fit_steps": 100, "fit_width": 16}
SMALL = {"steps": 120, "cpe": False, "network": {"hidden": [16]}}
BOTH = ("train", "eval")


def users(random):
    """Their states, and +1 or -1 for whether they like more or less."""
    state = np.column_stack([random.normal(size=ROWS), random.integers(2, size=ROWS)])
    return state, 2 * state[:, 1] - 1


def check(report, high, gain):
    """No segment mixes the two kinds of user. Only the second gets the action `high`, and both `gain`."""
    kinds = [each["rule"].split(" and ")[0] for each in report["segments"]]
    assert report["drivers"][0]["feature"] == "1"
    assert set(kinds) == {"1 = 0", "1 = 1"}
    for kind, each in zip(kinds, report["segments"], strict=True):
        assert each["actions"][high] == pytest.approx(float(kind == "1 = 1"), abs=0.1)
        assert each["difference"]["value"] == pytest.approx(gain, rel=0.2)
        assert each["verdict"] == "better"
    assert report["experiment"]["units_per_arm"] > 1


def test_parametric(make_dataset, fit):
    random = np.random.default_rng(0)
    (state, taste), size = users(random), random.choice([-1.0, 1], ROWS)
    log = {"state": state, "candidates": [[-1.0, 1]] * ROWS, "action": size[:, None]}
    log |= {"reward": random.normal(taste * size, 0.3), "action_probability": np.full(ROWS, 0.5)}
    data = make_dataset(log, splits=BOTH)
    report = evaluate(data, fit(data, algorithm="parametric_dqn", **SMALL), **SETTINGS)
    check(report, "0: 0.5 to 1", 1)
    assert [each["feature"] for each in report["action_drivers"]] == ["0"]
    assert report["exploration"]["levels"][-1]["cost"]["value"] == pytest.approx(0.3, rel=0.1)


def test_continuous(make_dataset, fit):
    random = np.random.default_rng(0)
    (state, taste), dial = users(random), random.uniform(-1, 1, ROWS)
    log = {"state": state, "action": dial[:, None], "reward": random.normal(taste * dial, 0.3)}
    data = make_dataset(log | {"action_probability": np.full(ROWS, 0.5)}, splits=BOTH)
    model = fit(data, algorithm="td3", **SMALL)
    report = evaluate(data, model, policy={"noise": 0.2}, **SETTINGS)
    check(report, "0: 0.5 to 1", 1 - 0.2 * np.sqrt(2 / np.pi))
    assert report["exploration"] == {"explores": True, "epsilon": None, "levels": []}
    assert "policy.noise" in report["unexplained"]["exploration"]


def test_slates(make_dataset, fit):
    random = np.random.default_rng(0)
    (state, taste), shown = users(random), random.integers(2, size=ROWS)
    reward = random.normal(taste * (2 * shown - 1), 0.3)
    log = {"state": state, "candidates": [[0.0, 1]] * ROWS, "action": shown[:, None], "reward": reward}
    log |= {"position_rewards": reward[:, None], "action_probability": np.full(ROWS, 0.5)}
    slates = Slates(size=1, most_candidates=2, columns={"position_rewards"})
    size = Feature(id=0, name="size", type="untouched", high=1)
    data = make_dataset(log, actions=Actions(kind="slate", features=[size], slates=slates), splits=BOTH)
    report = evaluate(data, fit(data, algorithm="slateq", **SMALL), **SETTINGS)
    check(report, "size: 0.75 to 1", 1)
    assert report["action_drivers"][0]["feature"] == "size"
    assert report["exploration"] == {"explores": False, "epsilon": 0, "levels": []}
