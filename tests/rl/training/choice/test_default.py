"""`train` without an algorithm, on logs whose best policy is known."""

import json
import os
import signal
from functools import partial

import numpy as np
import pytest

from timeloom.jobs.cli.main import execute
from timeloom.pipeline import UsageError
from timeloom.pipeline.formats.dataset import Actions
from timeloom.pipeline.formats.feature import Feature
from timeloom.rl import load_policy, train
from timeloom.rl.algorithms.effects.network import EffectNet
from timeloom.rl.algorithms.value.cql import DiscreteCQL

FAVOURITE = "the logger's favourite"
SIDES = [[-1.0], [1.0]]


def lopsided(pays, rows=4_000, seed=0, noise=0.5):
    """The logger takes action 0 in 80% of the rows. `pays(x, action)` is the mean reward."""
    random = np.random.default_rng(seed)
    x, action = random.choice([-1.0, 1.0], rows), 1 * (random.random(rows) < 0.2)
    reward = pays(x, action) + random.normal(0, noise, rows)
    probability = np.where(action, 0.2, 0.8)
    return {"state": x[:, None], "action": action, "reward": reward, "action_probability": probability}


def matching(x, action):
    return 1.0 * ((x > 0) == action)


def corridor(episodes=150, length=8):
    """A control task: action 1 climbs and 0 falls, and each step pays the height before it."""
    action = np.random.default_rng(0).integers(2, size=(episodes, length))
    after = (2 * action - 1).cumsum(1) / length
    before, step = after - (2 * action - 1) / length, np.tile(np.arange(length), episodes)
    return {
        "mdp_id": np.arange(len(step)) // length,
        "sequence_number": step,
        "terminal": step == length - 1,
        "state": np.column_stack([before.ravel(), step / length]),
        "next_state": np.column_stack([after.ravel(), (step + 1) / length]),
        "action": action.ravel(),
        "action_probability": np.full(len(step), 0.5),
        "reward": before.ravel(),
    }


@pytest.fixture
def with_select(two_splits):
    return partial(two_splits, split="select")


@pytest.fixture
def few_steps(monkeypatch):
    monkeypatch.setitem(DiscreteCQL.defaults, "steps", 400)


def actions(model, states=SIDES):
    return load_policy(model)(states).argmax(axis=1).tolist()


def test_it_finds_a_gain_and_says_why(with_select, tmp_path, capsys):
    data = with_select(lopsided(matching), lopsided(matching, seed=1))
    assert execute(["train", "--data", str(data), "--output", str(tmp_path / "m"), "--json"]) == 0
    choice = json.loads(capsys.readouterr().out)["choice"]
    assert (choice["chosen"], actions(tmp_path / "m")) == ("effect_trees", [0, 1])
    favourite, constant, trees = choice["candidates"]
    assert (favourite["name"], constant["name"][:6]) == (FAVOURITE, "always")
    assert trees["lower"] < 0.5 < trees["upper"] < 0.6  # The logger matches in half of its decisions.
    assert [favourite["agreement"], trees["agreement"]] == pytest.approx([0.8, 0.5], abs=0.03)
    assert execute(["train", "--data", str(data), "--output", str(tmp_path / "m"), "--overwrite"]) == 0
    assert "Kept effect_trees. On the select split, each other" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(3))
def test_noise_leaves_the_loggers_favourite(with_select, tmp_path, seed):
    logs = [lopsided(lambda x, _: x, seed=2 * seed + part) for part in range(2)]
    for log in logs:
        log["state"] = np.column_stack([log["state"], np.random.default_rng(seed).normal(size=(4_000, 4))])
    result = train(with_select(*logs), tmp_path / "m")
    assert (result["choice"]["chosen"], result["algorithm"]) == (FAVOURITE, "effect_trees")
    assert "nearest the logger" in result["choice"]["reason"]
    assert not any(actions(tmp_path / "m", logs[0]["state"]))


def test_the_select_split_can_refute_the_learner(with_select, tmp_path):
    """Action 1 is the better constant in both logs. In the second it is better everywhere."""
    first = lopsided(lambda x, action: action * (x + 0.5))
    result = train(with_select(first, lopsided(lambda _, action: action, seed=1)), tmp_path / "m")
    assert (result["choice"]["chosen"], actions(tmp_path / "m")) == ('always "1"', [1, 1])
    assert train(with_select(first, first), tmp_path / "n")["choice"]["chosen"] == "effect_trees"


def test_rare_clicks_under_a_lopsided_logger(make_dataset, tmp_path):
    """The arm that fits a segment is clicked in 4% of the rows, and the other in 3%."""
    random, rows = np.random.default_rng(0), 140_000
    x, action = random.choice([-1.0, 1.0], rows), 1 * (random.random(rows) < 0.1)
    log = {"state": x[:, None], "action": action, "action_probability": np.where(action, 0.1, 0.9)}
    clicks = 1.0 * (random.random(rows) < 0.03 + 0.01 * matching(x, action))
    choice = train(make_dataset(log | {"reward": clicks}), tmp_path / "m")["choice"]
    assert (actions(tmp_path / "m"), "select split is empty" in choice["reason"]) == ([0, 1], True)


@pytest.mark.parametrize("better", [0, 1])
def test_a_close_randomised_test_gives_the_arm_that_led(with_select, tmp_path, better):
    """It leads by 1.1 standard errors, and the select split shows a draw."""
    action = np.arange(2_000) % 2
    log = {"state": np.ones((2_000, 1)), "action": action, "action_probability": np.full(2_000, 0.5)}
    logs = [log | {"reward": 1.0 * (np.arange(2_000) < 200 + lead * (action == better))} for lead in (30, 0)]
    train(with_select(*logs), tmp_path / "m")
    assert actions(tmp_path / "m", [[1.0]]) == [better]


def test_a_network_reads_categories_that_the_trees_lump_together(with_select, tmp_path, monkeypatch):
    monkeypatch.setitem(EffectNet.defaults, "steps", 400)
    city = np.arange(8_000) % 160
    best = city % 2
    action = best ^ (np.random.default_rng(0).random(8_000) < 0.1)
    log = {"state": 1.0 * city[:, None], "action": action, "reward": 1.0 * (action == best)}
    log["action_probability"] = np.where(action == best, 0.9, 0.1)
    feature = Feature(id=0, name="city", type="enum", codes=tuple(range(160)))
    train(with_select(log, log, features=[feature]), tmp_path / "m")
    assert actions(tmp_path / "m", log["state"][:160]) == best[:160].tolist()


def test_it_says_so_if_the_logger_knows_more_than_the_features(with_select, tmp_path):
    random = np.random.default_rng(0)
    best = random.integers(2, size=3_000)
    action = best ^ (random.random(3_000) < 0.1)
    log = {"state": np.ones((3_000, 1)), "action": action, "reward": 1.0 * (action == best)}
    log["action_probability"] = np.where(action == best, 0.9, 0.1)
    assert "clearly worse" in train(with_select(log, log), tmp_path / "m")["choice"]["reason"]


def test_a_boost_is_not_undone_by_the_select_split(with_select, tmp_path):
    data = with_select(lopsided(matching), lopsided(matching, seed=1))
    train(data, tmp_path / "m", reward_boost={"1": 3})
    assert actions(tmp_path / "m") == [1, 1]


def test_a_control_task_gets_cql_and_resumes_its_contest(make_dataset, tmp_path, few_steps):
    data = make_dataset(corridor(), splits=("train", "select"))
    whole = train(data, tmp_path / "whole")
    assert (whole["choice"]["chosen"], whole["steps"]) == ("cql", 400)
    assert actions(tmp_path / "whole", [[0, 0], [0.125, 0.375]]) == [1, 1]
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "m", on_metrics=lambda _: os.kill(os.getpid(), signal.SIGINT))
    resumed = train(data, tmp_path / "m", resume=True)
    assert (resumed["model_id"], resumed["choice"]) == (whole["model_id"], whole["choice"])
    assert train(data, tmp_path / "m", resume=True, steps=410)["choice"] is None


@pytest.mark.parametrize(
    ("kind", "settings", "algorithm"),
    [
        ("discrete", {"steps": 2}, "cql"),
        ("discrete", {"steps": 2, "narrow_weight": 0}, "cql"),
        ("discrete", {"caution": 2}, "effect_trees"),
        ("discrete", {"log_every": 5}, "effect_trees"),
        ("discrete", {"steps": 2, "units": 4}, "effect_net"),
        ("parametric", {"steps": 2}, "cql"),
        ("parametric", {"steps": 2, "maxq": False, "reward_network": True}, None),
        ("parametric", {}, "effect_trees"),
    ],
)
def test_settings_of_one_algorithm_select_it(random_logs, tmp_path, kind, settings, algorithm):
    result = train(random_logs[kind], tmp_path / "m", **settings)
    config = json.loads((tmp_path / "m/manifest.json").read_text())["config"]
    assert (algorithm in (None, result["algorithm"]), config | settings) == (True, config)


def test_a_misspelt_setting_is_named(random_logs, tmp_path):
    with pytest.raises(UsageError, match="cql_weight"):
        train(random_logs["discrete"], tmp_path / "m", cql_wieght=1)


def test_last_weeks_trees_can_be_resumed_and_be_a_warm_start(make_dataset, tmp_path, caplog):
    first = train(data := make_dataset(lopsided(matching)), tmp_path / "m")
    assert train(data, tmp_path / "m", resume=True, steps=500)["algorithm"] == first["algorithm"]
    assert actions(tmp_path / "m") == [0, 1]
    action = np.arange(900) % 3
    later = {"state": np.ones((900, 1)), "action": action, "reward": 1.0 * (action == 2)}
    data = make_dataset(later, actions=Actions(kind="discrete", names=("0", "1", "2")))
    train(data, tmp_path / "m", warm_start=tmp_path / "m", steps=500, overwrite=True)
    assert (actions(tmp_path / "m"), "fitted afresh" in caplog.text) == ([2, 2], True)
