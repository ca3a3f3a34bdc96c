"""The size of an A/B test, the levels of exploration, and evaluating and exporting at another level."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from timeloom.jobs.cli.summaries import print_summary
from timeloom.pipeline import UsageError
from timeloom.rl import Predictor, RefusedError, evaluate, evaluate_scores, export, load_policy
from timeloom.rl.cpe.data.discounting import Discounting
from timeloom.rl.cpe.data.episodes import Episodes, Scores
from timeloom.rl.cpe.inference.experiment import size_experiment
from timeloom.rl.report.schema import Findings

SETTINGS = {"fit_steps": 5, "fit_width": 8}
ROWS = 3000
STDERRS = norm.isf(0.025) + norm.ppf(0.8)
SILENT = "The policy does not explore"


def trial(seed):
    """Of three equally likely arms, the one that the state names earns 1 more. The noise is 0.5."""
    random = np.random.default_rng(seed)
    state, action = random.integers(2, size=ROWS), random.integers(3, size=ROWS)
    log = {"state": state[:, None], "action": action, "reward": random.normal(action == state, 0.5)}
    return log | {"action_probability": np.full(ROWS, 1 / 3)}


def levels(report):
    return {each["epsilon"]: each for each in report["exploration"]["levels"]}


@pytest.fixture(scope="module")
def trained(two_splits, fit):
    data = two_splits(trial(0), trial(1))
    return data, fit(data, steps=100, cpe=False)


@pytest.fixture(scope="module")
def reports(trained, tmp_path_factory):
    """The folders and contents of the reports of the greedy model, and of it at an epsilon of 0.2."""
    folder = tmp_path_factory.mktemp("reports")
    changes = {"greedy": {}, "exploring": {"epsilon": 0.2}}
    return folder, *(
        evaluate(*trained, folder / name, policy=each, **SETTINGS) for name, each in changes.items()
    )


def test_a_random_action_costs_two_thirds_from_whichever_level_was_evaluated(reports):
    for report in reports[1:]:
        assert list(levels(report)) == [0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3]
        for epsilon, level in levels(report).items():
            assert level["cost"]["lower"] <= 2 / 3 * epsilon <= level["cost"]["upper"]
            assert level["cost"]["value"] == pytest.approx(2 / 3 * epsilon, rel=0.06)
            assert level["gain"] == pytest.approx(2 / 3 * (1 - epsilon), abs=0.04)


def test_what_the_next_log_detects_is_what_a_simulated_one_does(reports):
    random, epsilon, successors = np.random.default_rng(0), 0.1, []
    for _ in range(300):  # The error of a doubly robust difference. A tenth of the decisions change.
        is_taken = random.random(ROWS // 10) < epsilon / 3
        successors.append((is_taken / (epsilon / 3) - 1) @ random.normal(0, 0.5, ROWS // 10) / ROWS)
    found = levels(reports[1])
    assert found[epsilon]["detectable_gain"] == pytest.approx(STDERRS * np.std(successors), rel=0.15)
    assert found[0]["detectable_gain"] is None


def test_another_epsilon_is_another_model_with_its_own_report(trained, reports):
    _, greedy, exploring = reports
    assert exploring["model_id"] == load_policy(trained[1], epsilon=0.2).model_id != greedy["model_id"]
    assert exploring["difference"]["lower"] < 2 / 3 * 0.8 < exploring["difference"]["upper"] < 2 / 3
    assert [each["exploration"]["explores"] for each in (greedy, exploring)] == [False, True]
    assert greedy["reasons"][-1].startswith(SILENT)
    assert SILENT not in " ".join(exploring["reasons"])


def test_the_gate_holds_the_level_and_its_report_together(trained, reports, tmp_path, capsys):
    model, file, folder = trained[1], tmp_path / "policy.onnx", reports[0]
    with pytest.raises(RefusedError, match=r"Export with --set policy.epsilon=0.2, or evaluate with .*=0.0"):
        export(model, file, require=folder / "exploring")
    with pytest.raises(RefusedError, match=r"or evaluate with --set policy.epsilon=0.2"):
        export(model, file, require=folder / "greedy", policy={"epsilon": 0.2})

    result = export(model, file, require=folder / "exploring", policy={"epsilon": 0.2})

    predictor = Predictor(file, seed=0)
    assert (predictor.model_id, result["explores"], result["notes"]) == (reports[2]["model_id"], True, [])
    chances = predictor.decide({"0": 1}).log_row["action_probabilities"]
    assert chances == pytest.approx({"0": 0.2 / 3, "1": 0.8 + 0.2 / 3, "2": 0.2 / 3})
    served = evaluate(trained[0], file, **SETTINGS)
    assert served["exploration"]["epsilon"] == 0.2
    assert levels(served)[0.1]["cost"] == pytest.approx(levels(reports[2])[0.1]["cost"], rel=1e-3)

    print_summary("export", export(model, tmp_path / "greedy.pt2", require=folder / "greedy"))
    assert f"{SILENT}, so its log cannot evaluate any later policy" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "policy", "message"),
    [
        (None, {"noise": 0.1}, "explores with a softmax or epsilon, not with noise"),
        (None, {"epsilon": 2}, "policy.epsilon"),
        ("constant:1", {"epsilon": 0.1}, "constant:1 is not a model's folder"),
    ],
)
def test_exploration_that_cannot_apply_is_refused(trained, given, policy, message):
    with pytest.raises(UsageError, match=message):
        evaluate(trained[0], given or trained[1], policy=policy)


def conversions(**more):
    """A fair coin's arms convert at exactly 10% and 30%. The policy takes the second: 30% against 20%."""
    at = np.arange(2000)
    table = {"mdp_id": at, "sequence_number": 0, "reward": 1.0 * (at // 2 % 10 < 1 + 2 * (at % 2))}
    return pd.DataFrame(table | {"action_probability": 0.5, "target_probability": at % 2} | more)


def test_the_experiment_is_the_textbooks_for_two_proportions():
    report = evaluate_scores(conversions(), gamma=1)
    test, variance = report["experiment"], 0.3 * 0.7 + 0.2 * 0.8
    assert test["units_per_arm"] == pytest.approx(variance * (STDERRS / 0.1) ** 2, abs=2)
    lower = report["difference"]["lower"]
    assert test["units_per_arm_at_lower"] == pytest.approx(variance * (STDERRS / lower) ** 2, abs=2)
    assert (test["power"], report["segments"]) == (0.8, [])
    assert "score table" in report["unexplained"]["segments"]
    assert report["reasons"][-1].startswith(SILENT)


def test_copies_of_a_users_episode_spare_no_user():
    once = conversions(unit=np.arange(2000))
    twice = pd.concat([once, once.assign(mdp_id=once["mdp_id"] + 2000)])
    sizes = [evaluate_scores(each, gamma=1)["experiment"]["units_per_arm"] for each in (once, twice)]
    assert sizes[0] == sizes[1]


def test_whole_episodes_stand_in_for_cut_off_ones():
    """Half earn 0 and end at once. Half earn 2 at a second step, which the log shows for 1 in 4 of them."""
    kind = np.arange(800) % 8
    lengths, is_cut = np.where(kind == 7, 2, 1), (kind >= 4) & (kind < 7)
    first = lengths.cumsum() - lengths
    elapsed = np.arange(lengths.sum()) - np.repeat(first, lengths)
    episodes = Episodes(Discounting(1, 2), first, np.arange(800), ~is_cut, 1.0 * elapsed)
    value = {"value": 0.1, "lower": -1, "upper": 1}
    found = Findings(estimates={}, headline=value | {"estimator": "drl"}, difference=value)
    sized = size_experiment(Scores(episodes, 2.0 * elapsed), found, None)
    assert sized.units_per_arm == pytest.approx(2 * np.var([0, 2]) * (STDERRS / 0.1) ** 2, abs=2)


def test_a_loss_needs_no_experiment():
    report = evaluate_scores(conversions(target_probability=1 - np.arange(2000) % 2), gamma=1)
    assert report["experiment"] == {"units_per_arm": None, "units_per_arm_at_lower": None, "power": 0.8}
