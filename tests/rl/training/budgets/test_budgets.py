"""Small logs whose best policy within a limit is known."""

import json

import numpy as np
import pytest
import torch

from timeloom.jobs.cli.main import execute
from timeloom.pipeline import UsageError
from timeloom.rl import Predictor, RefusedError, UnmetConstraintsError, evaluate, export, load_policy, train
from timeloom.rl.algorithms.registry import check_settings
from timeloom.rl.models.files import load_model
from timeloom.rl.models.runtime import open_session
from timeloom.rl.serving.settings import ONNX
from timeloom.rl.serving.tracing import trace

USERS = np.linspace(0, 1, 1_001)[:, None]
QUICK = {"frontier_points": 0}
NAME = "<b>messages"


def campaign(seed, rows=4_000):
    """Message 1 earns x and message 2 half of that. Each counts as one."""
    random = np.random.default_rng(seed)
    x, action = random.random(rows), random.integers(0, 3, rows)
    return {
        "mdp_id": seed * rows + np.arange(rows),
        "state": x[:, None],
        "action": action,
        "action_probability": np.full(rows, 1 / 3),
        "reward": x * np.array([0, 1, 0.5])[action] + random.normal(0, 0.1, rows),
        "metrics": (action > 0)[:, None] * 1.0,
    }


def at_most(limit):
    return {NAME: {"at_most": limit}}


@pytest.fixture(scope="module")
def data(two_splits):
    return two_splits(campaign(0), campaign(1, 1_000) | {"mdp_id": -1 - np.arange(1_000)}, metrics=(NAME,))


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, train(data, folder, constraints=at_most(0.4))


@pytest.fixture
def rebudget(data, trained, tmp_path, monkeypatch):
    """Trains from the earlier model, and may fit no effects."""
    for module in ("boosted", "budgets.costs"):
        monkeypatch.delattr(f"timeloom.rl.training.{module}.improvements")

    def run(constraints, **settings):
        given = QUICK | {"warm_start": trained[0], "constraints": constraints} | settings
        result = train(data, tmp_path / "new", overwrite=True, **given)
        return result, load_policy(tmp_path / "new")(USERS)

    return run


def test_the_budget_goes_to_those_who_gain_most(trained):
    folder, result = trained
    [kept], [frontier] = result["constraints"], result["frontier"]
    chosen = load_policy(folder)(USERS).argmax(1)
    assert result["algorithm"] == "effect_trees"
    assert 0.3 < np.mean(chosen > 0) < 0.4
    assert set(chosen[:590]) == {0}
    assert set(chosen[710:]) == {1}
    assert (
        kept.items()
        >= {"metric": NAME, "rule": "at_most", "limit": 0.4, "met": True, "provable": True}.items()
    )
    assert kept["value"] == pytest.approx(np.mean(chosen > 0), abs=0.02)
    assert kept["price"] == pytest.approx(1 - kept["value"], abs=0.05)

    # Sending to the top share c earns c - c^2 / 2.
    cost, value = np.array([(each["cost"], each["value"]) for each in frontier["points"]]).T
    np.testing.assert_allclose(value, cost - cost**2 / 2, atol=0.02)
    assert (len(cost), cost[0], cost[-1]) == pytest.approx((6, 0, 1), abs=0.05)
    assert [each["cost"] for each in frontier["points"] if each["chosen"]] == [kept["value"]]
    assert frontier["logged"] == pytest.approx({"cost": 2 / 3, "value": 0.25}, abs=0.02)


def test_it_passes_as_a_guardrail_and_the_export_serves_it(data, trained, tmp_path):
    report = evaluate(
        data, trained[0], tmp_path / "report", guardrails=at_most(0.4), explain=False, fit_steps=50
    )
    assert [each["passed"] for each in report["guardrails"]] == [True]
    assert "Value against &lt;b&gt;messages" in (tmp_path / "report" / "report.html").read_text()
    export(trained[0], tmp_path / "policy.onnx")
    served = Predictor(tmp_path / "policy.onnx")
    assert [served.decide({"0": x}).action for x in (0.2, 0.5, 0.8)] == ["0", "0", "1"]


def test_another_exploration_must_show_that_it_keeps_the_limits(data, trained, tmp_path):
    """An epsilon of 0.5 takes the count from under 0.4 to about 0.5."""
    exploring = {"policy": {"epsilon": 0.5}}
    with pytest.raises(UsageError, match=r"may break its constraints.*--resume"):
        export(trained[0], tmp_path / "policy.onnx", **exploring)
    given = {"guardrails": {NAME: {"at_least": 0}}, "explain": False, "fit_steps": 50}
    report = evaluate(data, trained[0], tmp_path / "report", **given, **exploring)
    assert [each["passed"] for each in report["guardrails"]] == [True, False]
    assert (report["verdict"], report["caution"]) == ("better", None)
    with pytest.raises(RefusedError, match=r"must be at most 0\.4, but it is 0\.[45]"):
        export(trained[0], tmp_path / "policy.onnx", require=tmp_path / "report", **exploring)


@pytest.mark.parametrize("rules", [{"at_most": 0.4}, {"at_least": 0.2, "at_most": 0.4}])
def test_equal_users_share_a_budget_by_chance(make_dataset, tmp_path, rules):
    """A message earns 1, and 2 for half of the users. So 80% of those get one, and none of the others."""
    random = np.random.default_rng(0)
    kind, action = random.integers(2, size=(2, 2_000))
    log = {"state": 1.0 * kind[:, None], "action": action, "action_probability": np.full(2_000, 0.5)}
    log |= {"reward": action * (1 + kind) + random.normal(0, 0.1, 2_000), "metrics": 1.0 * action[:, None]}
    data = make_dataset(log, metrics=(NAME,))
    train(data, tmp_path, constraints={NAME: rules}, constraint_margin=0, **QUICK)
    assert load_policy(tmp_path)(np.array([[0.0], [1.0]]))[:, 1] == pytest.approx([0, 0.8], abs=0.05)


def test_a_margin_that_costs_the_whole_gain_is_given_up(two_splits, tmp_path):
    """Half of the messages draw a complaint, and 60 rows are to judge that. The logger earns 0.25."""
    logs = [campaign(seed, rows) for seed, rows in ((0, 4_000), (1, 60))]
    for log in logs:
        log["metrics"] = log["metrics"] * np.random.default_rng(2).integers(2, size=(len(log["action"]), 1))
    data = two_splits(logs[0], logs[1] | {"mdp_id": -1 - np.arange(60)}, metrics=(NAME,))
    [kept] = train(data, tmp_path, constraints={NAME: {"max_rise": "5%"}}, **QUICK)["constraints"]
    assert (kept["met"], kept["provable"]) == (True, False)
    assert float(kept["nearest"].removesuffix("%")) > 20
    assert 0.55 < load_policy(tmp_path)(USERS)[:, 1:].sum(1).mean() <= 0.7


def test_a_share_is_at_most_1(rebudget):
    with pytest.raises(UsageError, match=r"10% is 0\.1"):
        rebudget({"share:1": {"at_most": 10}})


def test_a_new_budget_holds_with_exploration_and_fits_nothing(rebudget, trained):
    result, chances = rebudget(at_most(0.4), policy={"epsilon": 0.3}, constraint_margin=0)
    assert chances[:, 1:].sum(1).mean() == pytest.approx(0.4, abs=0.02)
    assert result["model_id"] != trained[1]["model_id"]


def test_a_limit_that_does_not_bind_changes_nothing(data, rebudget, tmp_path, monkeypatch):
    result, chances = rebudget(at_most(2))
    monkeypatch.undo()
    assert train(data, tmp_path / "free", algorithm="effect_trees")["constraints"] == []
    np.testing.assert_array_equal(chances, load_policy(tmp_path / "free")(USERS))
    assert result["constraints"][0]["price"] == 0


def test_a_share_and_a_metric_are_limited_at_once(rebudget):
    """Message 1 gains most over message 2 for the top users, so they keep it."""
    _, chances = rebudget({NAME: {"max_rise": "-10%"}, "share:1": {"at_most": 0.2}}, constraint_margin=0)
    assert chances.mean(0) == pytest.approx([0.4, 0.2, 0.4], abs=0.03)
    assert chances[[200, 600, 950]].argmax(1).tolist() == [0, 2, 1]
    _, chances = rebudget({"share:0": {"at_least": 0.5}, "share:1": {"at_most": 0}})
    assert chances.mean(0) == pytest.approx([0.52, 0, 0.48], abs=0.025)
    assert not chances[:, 1].any()


def test_an_impossible_limit_is_refused_with_the_nearest(rebudget, tmp_path):
    """Exploring in 30% of the decisions sends 0.2 messages by itself."""
    exploring = {"policy": {"epsilon": 0.3}}
    with pytest.raises(
        UnmetConstraintsError, match=r"(?s)nearest that can be met is 0\.2.*explore less"
    ) as caught:
        rebudget(at_most(0.1), **exploring)
    [unmet] = caught.value.result["constraints"]
    assert not unmet["met"]
    assert not (tmp_path / "new").exists()
    result, chances = rebudget(at_most(unmet["nearest"]), **exploring)
    assert 0.2 - 1e-6 <= chances[:, 1:].sum(1).mean() <= unmet["nearest"] < 0.23
    [kept] = result["constraints"]
    assert (kept["met"], kept["provable"]) == (True, False)
    assert kept["nearest"] > unmet["nearest"]


def test_of_limits_that_conflict_the_later_gives_way(rebudget):
    with pytest.raises(UnmetConstraintsError) as caught:
        rebudget(at_most(0.3) | {"share:1": {"at_least": 0.6}}, constraint_margin=0)
    first, second = caught.value.result["constraints"]
    assert (first["met"], second["met"]) == (True, False)
    assert second["nearest"] == pytest.approx(0.3, abs=0.03)


def test_resume_adds_changes_and_drops_a_budget(data, tmp_path, capsys):
    def command(*settings):
        flags = [each for setting in settings for each in ("--set", setting)]
        status = execute(["train", "--data", str(data), "--output", str(tmp_path), "--resume", *flags])
        return status, load_policy(tmp_path)(USERS)[:, 1:].sum(1).mean()

    train(data, tmp_path, algorithm="effect_trees")
    key = f"constraints.{NAME}"
    status, sent = command(f"{key}.at_most=0.5", "constraint_margin=0", "frontier_points=2")
    assert (status, sent) == (0, pytest.approx(0.5, abs=0.02))
    assert f"{NAME}.at_most" in capsys.readouterr().out
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert command(f"{key}.at_most=-1") == (2, sent)
    assert "nearest that can be met" in capsys.readouterr().err
    assert json.loads((tmp_path / "manifest.json").read_text()) == manifest
    assert command(f"{key}=null")[1] > 0.95


def test_costs_count_the_states_that_the_policy_leads_to(make_dataset, tmp_path):
    """A door, which the logger opens for 30%, earns 1. Only behind it does a message earn anything."""
    random, rows = np.random.default_rng(0), 8_000
    step, x = np.arange(rows) % 2, random.random(rows)
    action = 1 * (random.random(rows) < 0.3)
    place = step * (1 + np.roll(action, 1))
    state = np.column_stack([place, x])
    log = {
        **{"mdp_id": np.arange(rows) // 2, "sequence_number": step, "terminal": step == 1},
        **{"state": state, "next_state": np.roll(state, -1, axis=0), "action": action},
        "action_probability": np.where(action, 0.3, 0.7),
        "reward": action * np.choose(place, [1, -1, x]) + random.normal(0, 0.05, rows),
        "metrics": 1.0 * (step * action)[:, None],
    }
    data = make_dataset(log, metrics=(NAME,))
    train(data, tmp_path, constraints=at_most(0.5), gamma=1, **QUICK)
    opens, sends = (load_policy(tmp_path)(np.insert(USERS, 0, at, axis=1))[:, 1].mean() for at in (0, 2))
    assert opens == 1
    assert 0.38 < sends <= 0.5


def test_candidates_are_priced_and_exported(make_dataset, tmp_path):
    """Each offer earns the root of its price. Within a mean of 0.3, the best is the one nearest to that."""
    random, rows = np.random.default_rng(0), 4_000
    offered = (random.permuted(np.tile([0.1, 0.3, 0.9], (rows, 1)), axis=1)[..., None]).astype("f4")
    price = offered[:, 0]
    log = {"state": random.random((rows, 1)), "action": price, "candidates": offered[..., 0]}
    log |= {"reward": np.sqrt(price[:, 0]) + random.normal(0, 0.05, rows), "metrics": price}
    data = make_dataset(log | {"action_probability": np.full(rows, 1 / 3)}, metrics=("spend",))
    train(data, tmp_path, constraints={"spend": {"at_most": 0.33}}, **QUICK)
    inputs = {
        "features": log["state"].astype("f4"),
        "candidates": offered,
        "allowed": np.ones((rows, 3), bool),
    }
    scores = open_session(trace(load_model(tmp_path)).as_bytes(ONNX), "the export").run(["scores"], inputs)[0]
    assert 0.299 < offered[np.arange(rows), scores.argmax(1)].mean() <= 0.33
    expected = load_model(tmp_path).model.scores(
        *(torch.tensor(inputs[k]) for k in ("features", "allowed", "candidates"))
    )
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    with pytest.raises(UsageError, match="candidates have no names"):
        train(data, tmp_path, overwrite=True, constraints={"share:a": {"at_most": 0.1}})


def test_trees_of_other_data_are_fitted_afresh(make_dataset, trained, tmp_path, caplog):
    """The log is tiny, and has no probabilities."""
    log = campaign(2, 12)
    del log["action_probability"]
    data = make_dataset(log, metrics=(NAME,))
    result = train(data, tmp_path, warm_start=trained[0], constraints=at_most(50))
    assert "learned from another dataset" in caplog.text
    assert (result["metrics"]["rows"], result["constraints"][0]["met"]) == (12, True)


def test_a_run_config_takes_them_for_trees_only():
    check_settings({"constraints": at_most(1)}, "train.")
    with pytest.raises(UsageError, match="train: dqn takes no constraints"):
        check_settings({"constraints": at_most(1), "algorithm": "dqn"}, "train.")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "cql"}, "cql takes no constraints. Only effect_trees"),
        ({"improvements": 0}, "constraints need learned effects"),
        ({"constraints": {"messages": {"at_most": 1}}}, f'Did you mean "{NAME}"'),
        ({"constraints": {"1": {"at_most": 1}}}, 'Did you mean "share:1"'),
        ({"constraints": {NAME: {"atmost": 1}}}, 'Did you mean "at_most"'),
    ],
)
def test_mistakes_are_named(data, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        train(data, tmp_path / "model", **{"constraints": at_most(1)} | settings)
    assert not (tmp_path / "model").exists()
