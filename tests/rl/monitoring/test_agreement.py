"""Logged decisions against the model's. Those of `rule` are worked out by hand."""

import numpy as np
import pytest
from scipy.stats import truncnorm

from timeloom import rl
from timeloom.pipeline import DataError, UsageError
from timeloom.pipeline.formats.dataset import Actions, Slates
from timeloom.pipeline.formats.feature import Feature


def kinds(result):
    return [each["kind"] for each in result["alerts"]]


@pytest.mark.parametrize("epsilon", [0.3, 0.0, 0.05])
def test_what_the_model_served_agrees_at_any_epsilon_of_the_export(make_log, rule, epsilon):
    result = rl.monitor(make_log(*rule.draw(epsilon=epsilon)), rule.model)

    assert (result["alerts"], result["agreement"]["share"]) == ([], 1)
    assert result["agreement"]["policy"]["epsilon"] == epsilon
    assert result["agreement"]["expected_favourite_share"] == pytest.approx(1 - epsilon * 2 / 3)
    assert result["model_id"] == rl.load_policy(rule.model, epsilon=epsilon).model_id


def test_an_epsilon_that_is_given_is_not_overruled(make_log, rule):
    result = rl.monitor(make_log(*rule.draw(epsilon=0.05)), rule.model, policy={"epsilon": 0.3})
    assert (kinds(result), result["agreement"]["share"]) == (["skew"], 0)


def test_a_feature_that_serving_computes_otherwise_is_skew(make_log, rule):
    features, columns = rule.draw(epsilon=0, seen=lambda x: x - 0.2)
    result = rl.monitor(make_log(features, columns), rule.model)

    is_turned = (features["x"] > 0) & (features["x"] <= 0.2)
    assert kinds(result) == ["skew"]
    assert result["agreement"]["share"] == pytest.approx(1 - is_turned.mean())
    for example in result["agreement"]["examples"]:
        assert is_turned[int(example["mdp_id"])]
        assert example["detail"] == '"none" is logged with probability 1, and the model gives it 0'


def test_a_feature_that_serving_never_passes_is_named(make_log, rule):
    result = rl.monitor(make_log(*rule.draw(seen=np.zeros_like)), rule.model)
    assert result["agreement"]["served_as_missing"] == ["x"]
    assert "without x" in result["alerts"][0]["message"]


def test_actions_that_are_not_drawn_by_their_probabilities_are_skew(make_log, rule):
    features, columns = rule.draw(epsilon=0)
    result = rl.monitor(make_log(features, columns | {"action_probability": np.full(1500, 0.8)}), rule.model)
    assert (kinds(result), result["agreement"]["share"], result["agreement"]["favourite_share"]) == (
        ["skew"],
        1,
        1,
    )


def test_rounded_or_absent_probabilities_are_no_skew(make_log, rule):
    features, columns = rule.draw(epsilon=0.1)
    for probability in (columns["action_probability"].round(2), np.full(1500, np.nan)):
        data = make_log(features, columns | {"action_probability": probability})
        assert rl.monitor(data, rule.model, policy={"epsilon": 0.1})["alerts"] == []


def test_a_random_logger_is_not_the_model_at_an_epsilon_of_one(make_log, rule):
    data = make_log(*rule.draw(epsilon=1))
    assert kinds(rl.monitor(data, rule.model)) == ["skew"]
    assert rl.monitor(data, rule.model, served=False)["alerts"] == []


def test_actions_are_matched_by_name_and_barred_ones_are_left_out(make_log, rule):
    features, _ = rule.draw()
    may_email = np.arange(1500) % 3 > 0
    columns = {
        "allowed": np.column_stack([np.ones((1500, 2), bool), may_email]),
        "action": np.where(may_email & (features["x"] > 0), 2, 1),
        "action_probability": np.ones(1500),
    }
    result = rl.monitor(make_log(features, columns, names=("new", "none", "email")), rule.model)
    assert (result["alerts"], result["agreement"]["share"]) == ([], 1)


def test_an_action_that_is_no_longer_offered_is_no_skew(make_log, rule):
    features, _ = rule.draw()
    explores = np.arange(1500) % 20 < 3
    columns = {
        "action": (features["x"] <= 0) ^ explores,
        "action_probability": np.where(explores, 0.15, 0.85),
    }
    result = rl.monitor(
        make_log(features, columns | {"action": columns["action"] * 1}, names=("email", "none")), rule.model
    )
    assert result["alerts"] == []
    assert result["notes"] == ["The log never names the model's action push, which is taken as not offered."]


def mixed(rule, is_other, epsilon=1.0, seen=np.negative):
    (features, ours), (_, theirs) = rule.draw(), rule.draw(epsilon=epsilon, seen=seen)
    columns = {name: np.where(is_other, theirs[name], ours[name]) for name in ours}
    return features, columns | {"unit": (np.arange(1500) // 5).astype(str)}


IS_HELD_OUT = np.arange(1500) // 5 % 4 == 0


def test_a_held_out_group_is_no_skew_if_it_is_marked_or_its_probabilities_show_it(make_log, rule):
    features, columns = mixed(rule, IS_HELD_OUT, epsilon=0.3)  # Its probabilities are the model's two.
    marked = make_log(features | {"arm": np.where(IS_HELD_OUT, "old", "new")}, columns)
    by_name = make_log(features, columns | {"metrics": IS_HELD_OUT[:, None] * 1.0}, metrics=["holdout"])
    unmarked = make_log(*mixed(rule, IS_HELD_OUT))

    assert kinds(rl.monitor(marked, rule.model)) == ["skew"]
    for data, settings in ((marked, {"holdout": "arm=old"}), (by_name, {}), (unmarked, {})):
        result = rl.monitor(data, rule.model, **settings)
        assert (result["alerts"], result["agreement"]["share"], result["agreement"]["rows"]) == ([], 1, 1125)
        assert result["realised"]["holdout"]["episodes"] == 375
    for setting, message in {
        "arn": 'no metric or feature "arn". Did you mean "arm"',
        "arm": "is text, .* Its values are new, old",
        "x=high": '"x" is a number',
        "x": "marks every row",
    }.items():
        with pytest.raises(UsageError, match=message):
            rl.monitor(marked, rule.model, holdout=setting)


def test_a_fallback_within_users_or_false_probabilities_are_no_held_out_group(make_log, rule):
    features, columns = mixed(rule, np.zeros(1500, bool))
    columns["action_probability"][IS_HELD_OUT] = 1
    for data in (make_log(*mixed(rule, np.arange(1500) % 7 == 0)), make_log(features, columns)):
        assert kinds(rl.monitor(data, rule.model)) == ["skew"]


def test_the_days_of_an_earlier_policy_are_skew_until_they_are_left_out(make_log, rule):
    day = np.arange(1500) // 500 + 1
    features, columns = mixed(rule, day == 1)
    data = make_log(features, columns | {"ds": [f"2026-03-0{each}" for each in day]}, groups=[400, 700, 400])

    whole, later = rl.monitor(data, rule.model), rl.monitor(data, rule.model, from_ds="2026-03-02")

    assert whole["agreement"]["by_day"] == {"2026-03-01": 0, "2026-03-02": 1, "2026-03-03": 1}
    assert "That is on 2026-03-01" in whole["alerts"][0]["message"]
    assert (later["alerts"], later["rows"], later["ds_range"]) == ([], 1000, ["2026-03-02", "2026-03-03"])
    with pytest.raises(DataError, match=r"no row .* lies within from_ds and to_ds"):
        rl.monitor(data, rule.model, to_ds="2026-02-28")


ENTRIES = [Feature(id=at, name=name, type="untouched") for at, name in enumerate(("price", "size"))]
SOFTMAX = {"kind": "softmax", "temperature": 0.3}


def test_parametric_actions_with_equal_candidates_and_their_entries_in_another_order(make_log, make_model):
    random = np.random.default_rng(0)
    features, candidates = {"x": random.normal(size=300)}, random.normal(size=(300, 4, 2)).astype(np.float32)
    candidates[::2, 1] = candidates[::2, 0]

    def log(chosen, order=np.s_[:], **columns):
        columns |= {
            "candidates": candidates[..., order].reshape(300, -1),
            "action": candidates[np.arange(300), chosen, order],
        }
        return make_log(features, columns, actions=Actions(kind="parametric", features=ENTRIES[order]))

    model = make_model(log(0), algorithm="parametric_dqn", policy=SOFTMAX)
    shares = rl.load_policy(model, epsilon=0.2)(features["x"][:, None], candidates=candidates)
    chosen = (shares.cumsum(1) > random.random((300, 1))).argmax(1)
    probability = (shares * (candidates == candidates[np.arange(300), chosen, None]).all(-1)).sum(1)

    result = rl.monitor(log(chosen, np.s_[::-1], action_probability=probability), model)
    assert (result["alerts"], result["agreement"]["share"], result["agreement"]["policy"]["epsilon"]) == (
        [],
        1,
        0.2,
    )
    assert kinds(rl.monitor(log(chosen - 1, action_probability=probability), model)) == ["skew"]


@pytest.mark.parametrize("noise", [0, 0.25])
def test_continuous_actions(make_log, make_model, noise):
    features = {"x": np.random.default_rng(0).normal(size=300)}
    actions = Actions(
        kind="continuous", features=[Feature(id=0, name="bid", type="continuous_action", low=2, high=10)]
    )
    model = make_model(
        make_log(features, {"action": np.full((300, 1), 3.0)}, actions=actions),
        algorithm="td3",
        policy={"noise": 0.1},
    )
    centre, scale = rl.load_policy(model)(features["x"][:, None])[:, 0], 4 * (noise or 1)
    bell = truncnorm((2 - centre) / scale, (10 - centre) / scale, centre, scale)
    bid = bell.rvs(random_state=0) if noise else centre
    density = {"action_probability": bell.pdf(bid)} if noise else {}

    result = rl.monitor(make_log(features, {"action": bid[:, None]} | density, actions=actions), model)
    assert (result["alerts"], result["agreement"]["share"], result["agreement"]["policy"]["noise"]) == (
        [],
        1,
        noise,
    )
    moved = make_log(features, {"action": bid[:, None] + 0.3} | density, actions=actions)
    assert kinds(rl.monitor(moved, model, policy={"noise": noise})) == ["skew"]


@pytest.mark.parametrize(("algorithm", "policy"), [("slateq", {}), ("seq2slate", SOFTMAX)])
def test_slates(make_log, make_model, algorithm, policy):
    random = np.random.default_rng(0)
    features, candidates = {"x": random.normal(size=300)}, random.normal(size=(300, 4, 2)).astype(np.float32)
    actions = Actions(
        kind="slate", features=ENTRIES, slates=Slates(size=2, most_candidates=4, columns=["position_rewards"])
    )

    def log(slates, features=features, **columns):
        columns |= {
            "action": slates,
            "candidates": candidates.reshape(300, -1),
            "position_rewards": np.ones((300, 2)),
        }
        return make_log(features, columns, actions=actions)

    small = {"width": 4, "layers": 1} if algorithm == "seq2slate" else {}
    model = make_model(log([[0, 1]] * 300), algorithm=algorithm, policy=policy, **small)
    slates, probability = rl.load_policy(model, epsilon=0.2).slates(
        features["x"][:, None], candidates, seed=0
    )

    result = rl.monitor(log(slates, action_probability=probability), model)
    assert (result["alerts"], result["agreement"]["share"], result["agreement"]["policy"]["epsilon"]) == (
        [],
        1,
        0.2,
    )
    broken = rl.monitor(
        log(slates[:, ::-1], {"x": 100 * features["x"]}, action_probability=probability), model
    )
    assert kinds(broken) == ["skew", "drift"]
    assert 0 < broken["drift"][0]["importance"] <= 1
