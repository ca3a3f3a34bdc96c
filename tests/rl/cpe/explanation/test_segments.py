"""`drivers` and `segments` through `evaluate`, on logs whose gains have closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from timeloom.pipeline.formats.dataset import Actions, Dataset
from timeloom.pipeline.formats.feature import Feature
from timeloom.rl import evaluate
from timeloom.rl.cpe.data.discounting import Discounting
from timeloom.rl.cpe.data.row_sets import EVAL
from timeloom.rl.cpe.explanation.rules import holds
from timeloom.rl.cpe.scoring.held_out import HeldOutSplit
from timeloom.rl.report.schema import Condition

SETTINGS = {"fit_steps": 5, "fit_width": 8, "gamma": 1}
ROWS, PLANS, YEAR = 3000, ["free", "basic", "plus"], 2000
LAYOUT = {
    "actions": Actions(kind="discrete", names=["none", "push"]),
    "features": [
        Feature(id=0, name="f_noise", type="untouched"),
        Feature(id=1, name="f_plan", type="untouched", categories={"free": 0, "basic": 1, "plus": 2}),
        Feature(id=2, name="f_year", type="untouched", offset=YEAR),
    ],
}


def trial(seed, effects=(-1, 1, 1), **more):
    """A fair coin sends a push, whose effect goes by the plan. The year is stored less 2000."""
    random = np.random.default_rng(seed)
    plan, action = random.integers(3, size=ROWS), random.integers(2, size=ROWS)
    state = np.column_stack([random.normal(size=ROWS), plan, random.integers(25, size=ROWS)])
    reward = 3 + action * np.take(effects, plan) + random.normal(size=ROWS)
    log = {"mdp_id": seed * ROWS + np.arange(ROWS), "state": state, "action": action, "reward": reward}
    return log | {"action_probability": np.full(ROWS, 0.5)} | more


def recent(frame):
    return np.where(frame["f_year"] > 2012, "push", "none")


def covers(interval, truth):
    return interval["lower"] <= truth <= interval["upper"]


def by_rule(report):
    return {each["rule"]: each for each in report["segments"]}


@pytest.fixture(scope="module")
def data(two_splits):
    return two_splits(trial(0), trial(1), **LAYOUT)


@pytest.fixture(scope="module")
def report(data):
    return evaluate(data, "constant:push", **SETTINGS)


def test_a_segment_that_loses_is_found_and_said_first(report):
    log, segments = trial(1), by_rule(report)
    is_free = log["state"][:, 1] == 0
    assert report["verdict"] == "better"
    assert {rule: each["verdict"] for rule, each in segments.items()} == {
        "f_plan = free": "worse",
        "f_plan != free": "better",
    }
    free = segments["f_plan = free"]
    assert covers(free["difference"], -0.5)
    assert covers(segments["f_plan != free"]["difference"], 0.5)
    assert free["share"] == pytest.approx(is_free.mean())
    assert free["baseline"] == pytest.approx(log["reward"][is_free].mean())
    assert free["logged_actions"]["push"] == pytest.approx(log["action"][is_free].mean())
    assert free["actions"] == {"none": 0, "push": 1}
    assert report["segment_warning"].startswith("The policy clearly loses where f_plan = free (")
    assert report["segment_warning"] in report["reasons"][:3]
    assert (report["drivers"], report["unexplained"]) == ([], {})


def test_intervals_allow_for_the_number_of_segments(report):
    """Within a segment, (ratio - 1) * noise has the variance 1, and the logged action's luck adds 1/4."""
    for each in report["segments"]:
        change, stderr = each["difference"], np.sqrt(1.25 / (each["share"] * ROWS))
        half_width = (change["upper"] - change["lower"]) / 2
        assert half_width == pytest.approx(norm.isf(0.025 / 2) * stderr, rel=0.1)
        assert sum(change["parts"].values()) == pytest.approx(half_width)


def test_explaining_changes_no_other_figure(data, report):
    plain = evaluate(data, "constant:push", explain=False, **SETTINGS)
    assert (plain["segments"], plain["unexplained"]["segments"]) == ([], "explain is false")
    assert plain["reasons"] == [each for each in report["reasons"] if each != report["segment_warning"]]
    differing = {key for key in report if report[key] != plain[key]}
    assert differing == {"segments", "segment_warning", "exploration", "unexplained", "reasons", "config"}


def test_the_eval_split_does_not_choose_the_segments(two_splits):
    found = evaluate(two_splits(trial(0), trial(1, (1, 1, -1)), **LAYOUT), "constant:push", **SETTINGS)
    assert set(by_rule(found)) == {"f_plan = free", "f_plan != free"}
    assert covers(by_rule(found)["f_plan = free"]["difference"], 0.5)


def test_a_rule_is_read_back_in_the_users_units(two_splits):
    found = evaluate(two_splits(trial(0, (0, 0, 0)), trial(1, (0, 0, 0)), **LAYOUT), recent, **SETTINGS)
    assert {rule: each["actions"]["push"] for rule, each in by_rule(found).items()} == {
        "f_year <= 2012": 0,
        "f_year > 2012": 1,
    }
    assert found["segment_warning"] is None
    [driver] = found["drivers"]  # Another row's year lies on the other side with 2 * 12/25 * 13/25.
    assert driver == {"feature": "f_year", "importance": pytest.approx(0.4992, abs=0.03)}


def test_segments_are_measured_against_the_baseline(data):
    found = evaluate(data, "constant:push", baseline=recent, **SETTINGS)
    log = trial(1)["state"]
    frame = pd.DataFrame({"f_noise": log[:, 0], "f_plan": np.take(PLANS, log[:, 1].astype(int))})
    frame["f_year"] = log[:, 2] + YEAR
    gains = np.where(frame["f_plan"] == "free", -1, 1) * (frame["f_year"] <= 2012)
    members = [holds([Condition(**one) for one in each["conditions"]], frame) for each in found["segments"]]
    assert (np.sum(members, 0) == 1).all()
    assert "f_plan = free and f_year <= 2012" in by_rule(found)
    for each, own in zip(found["segments"], members, strict=True):
        assert each["difference"]["baseline"] == found["difference"]["baseline"] != "logged"
        assert each["difference"]["lower"] - 0.01 <= gains[own].mean() <= each["difference"]["upper"] + 0.01


def test_under_cross_fitting_one_half_chooses_and_the_other_judges(data):
    free = by_rule(evaluate(data, "constant:push", split="all", **SETTINGS))["f_plan = free"]
    assert covers(free["difference"], -0.5)
    assert free["difference"]["upper"] - free["difference"]["value"] > 2 * np.sqrt(1 / 1000)


def test_sample_weights_count_in_the_shares(two_splits):
    logs = [log | {"sample_weight": np.where(log["state"][:, 1] == 0, 4.0, 1)} for log in map(trial, (0, 1))]
    found = evaluate(two_splits(*logs, has_sample_weights=True, **LAYOUT), "constant:push", **SETTINGS)
    assert by_rule(found)["f_plan = free"]["share"] == pytest.approx(4 / 6, abs=0.02)


def test_without_true_probabilities_segments_describe_and_do_not_judge(two_splits):
    logs = [
        {key: value for key, value in trial(seed).items() if key != "action_probability"} for seed in (0, 1)
    ]
    found = evaluate(two_splits(*logs, **LAYOUT), "constant:push", **SETTINGS)
    assert {(each["difference"], each["verdict"]) for each in found["segments"]} == {(None, "inconclusive")}
    assert by_rule(found)["f_plan = free"]["reason"]


@pytest.mark.parametrize("left", [0, 5, 12])
def test_a_segment_that_the_eval_split_hardly_has_gets_no_estimate(two_splits, left):
    later = trial(1)
    kept = (later["state"][:, 1] > 0) | (np.cumsum(later["state"][:, 1] == 0) <= left)
    data = two_splits(trial(0), {name: column[kept] for name, column in later.items()}, **LAYOUT)
    found = evaluate(data, "constant:push", **SETTINGS)["segments"]
    free, others = sorted(found, key=lambda each: each["share"])
    assert (free["rule"], free["difference"], others["verdict"]) == ("f_plan = free", None, "better")
    assert free["share"] == pytest.approx(left / kept.sum())
    assert ("fewer than 10" if left < 10 else "too little of the log") in free["reason"]


def test_a_list_of_ids_can_drive_the_choice(make_dataset, fit):
    log = trial(0)
    ids = np.random.default_rng(0).integers(1, 3, (ROWS, 1))
    log |= {"id_counts": np.ones((ROWS, 1), int), "ids": ids, "id_scores": np.ones((ROWS, 1))}
    log["reward"] = log["action"] * (np.where(ids[:, 0] == 1, 2.0, -2) + (log["state"][:, 1] == 0) * 1.5)
    seen = Feature(id=3, name="seen", type="id_list", vocabulary=(1, 2), list_length=1, embedding_size=4)
    features = [*LAYOUT["features"], seen]
    data = make_dataset(log, splits=("train", "eval"), actions=LAYOUT["actions"], features=features)
    found = evaluate(data, fit(data, steps=100, cpe=False), **SETTINGS)
    assert found["drivers"][0] == {"feature": "seen", "importance": pytest.approx(0.5, abs=0.06)}
    assert sum(each["share"] for each in found["segments"]) == pytest.approx(1)


def test_first_states_are_those_of_the_rows_that_are_kept(make_dataset):
    at = np.random.default_rng(0).permutation(12)
    log = {"mdp_id": at // 3, "sequence_number": at % 3, "terminal": at % 3 == 2, "reward": at}
    log |= {"state": np.column_stack([-at, at]), "action": at % 2}
    data = Dataset.open(make_dataset(log, splits=("eval",), groups=[5, 3, 4]))
    held_out = HeldOutSplit(data, EVAL, Discounting(1), kept=at // 3 != 1)
    assert held_out.first_states([1]).tolist() == [[0], [6], [9]]


def test_a_function_that_refuses_mixed_rows_still_gets_its_verdict(two_splits):
    def strict(frame):
        if (frame["0"] != frame["1"]).any():
            raise ValueError("they must agree")
        return np.ones(len(frame), int)

    logs = [log | {"state": log["state"][:, [1, 1]]} for log in map(trial, (0, 1))]
    found = evaluate(two_splits(*logs), strict, **SETTINGS)
    assert (found["verdict"], found["drivers"], len(found["segments"])) == ("better", [], 2)
    assert "they must agree" in found["unexplained"]["drivers"]


def test_a_segment_by_a_changing_feature_gets_its_own_later_gains(two_splits):
    """Half of the users start awake. A message wakes the others, and each awake day earns 1.

    Always sending gains nothing on the former. The logger sends in half of the days, so on the latter it
    gains 1/2 + 1/4 + 1/8.
    """
    days, users = 4, 1500

    def log(seed):
        random = np.random.default_rng(seed)
        action, at_first = random.integers(2, size=(users, days)), random.integers(2, size=(users, 1))
        awake = np.maximum.accumulate(np.hstack([at_first, action]), 1)
        day = np.tile(np.arange(days), users)
        return {
            **{
                "mdp_id": np.repeat(np.arange(users), days),
                "sequence_number": day,
                "terminal": day == days - 1,
            },
            **{"state": awake[:, :-1].reshape(-1, 1), "next_state": awake[:, 1:].reshape(-1, 1)},
            **{"action": action.ravel(), "next_action": np.roll(action.ravel(), -1)},
            "action_probability": np.full(len(day), 0.5),
            "reward": awake[:, :-1].ravel() + random.normal(0, 1.5, len(day)),
        }

    features = [Feature(id=0, name="f_awake", type="binary")]
    found = evaluate(two_splits(log(0), log(1), features=features), "constant:1", **SETTINGS)
    segments = by_rule(found)
    assert found["headline"]["estimator"] == "drl"
    assert {rule: each["verdict"] for rule, each in segments.items()} == {
        "f_awake = 0": "better",
        "f_awake = 1": "inconclusive",
    }
    assert covers(segments["f_awake = 0"]["difference"], 7 / 8)
    assert covers(segments["f_awake = 1"]["difference"], 0)
    assert segments["f_awake = 0"]["difference"]["parts"]["fit"] > 0
