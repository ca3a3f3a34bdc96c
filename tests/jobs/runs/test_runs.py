import json
import os
import signal
from pathlib import Path

import pytest

from timeloom.jobs import run
from timeloom.jobs.cli.summaries import print_summary
from timeloom.jobs.runs import runner as runs
from timeloom.jobs.runs.cache import fingerprint
from timeloom.jobs.runs.config import load_config
from timeloom.pipeline import TimeloomError, UsageError
from timeloom.rl import RewardModel, load_policy
from timeloom.rl.training.update.learner import Learner

CONFIG = """
collect: {env: CartPole-v1, rows: 1500}
train: {steps: 30}
evaluate: {fit_steps: 30, horizon: 5}
rollout:
"""


def skipped(results):
    return [stage for stage, result in results.items() if result.get("skipped")]


def test_every_stage_runs_and_a_rerun_does_only_what_changed(timeloom, spark):
    Path("c.yaml").write_text(CONFIG)
    first = timeloom("run c.yaml --output out --json").json
    assert list(first) == ["collect", "prepare", "train", "evaluate", "rollout"]
    assert sum(first["prepare"][f"{part}_rows"] for part in ("train", "select", "eval")) == 1500
    assert json.loads(Path("out/report/report.json").read_text())["model_id"] == first["train"]["model_id"]
    # No policy drops the pole within five steps.
    assert first["rollout"]["mean_discounted_return"] == pytest.approx((1 - 0.99**5) / 0.01)
    assert first["evaluate"]["estimates"]["logged"]["value"] == pytest.approx((1 - 0.99**5) / 0.01)

    again = timeloom("run c.yaml --output out")
    assert again.out.count("skipped") == 4
    assert "New policy, true value" in again.out
    refused = timeloom("run c.yaml --output out --set train.steps=31")
    assert refused.status == 2
    assert "the inputs of train changed" in refused.err
    changed = timeloom("run c.yaml --output out --set train.steps=31 --overwrite --json").json
    assert (skipped(changed), changed["train"]["steps"]) == (["collect", "prepare"], 31)

    next(Path("out/model").glob("weights*")).unlink()
    assert "train" not in skipped(run("c.yaml", "out", overwrite=True, train={"steps": 31}))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"input": "a", "trian": {}}, 'unknown setting "trian". Did you mean "train"'),
        ({"input": "a", "train": {"stpes": 1}}, 'unknown setting "train.stpes". Did you mean "steps"'),
        (
            {"input": "a", "train": {"algorithm": "dqn", "cql_weight": 1}},
            'unknown setting "train.cql_weight"',
        ),
        ({"input": "a", "prepare": {"normalization": {"clips": 1}}}, 'Did you mean "clip"'),
        ({"input": "a", "train": {"steps": True}}, "true and false are not allowed"),
        (
            {"collect": {"env": "CartPole-v1", "rows": "many"}},
            '"collect.rows": input should be a valid integer',
        ),
        ({"collect": {"rows": 5}}, '"collect.env" is required'),
        ({"input": "a", "train": {"online": {"prefill": 9}}}, "a run learns from its dataset"),
        ({"input": "a", "train": {"algorithm": "reward"}, "evaluate": None}, "out the section `evaluate`"),
        ({"input": "a", "train": {"algorithm": "mdn_rnn"}, "publish": {"output": "p.onnx"}}, "no policy"),
        ({}, "either `input`"),
    ],
)
def test_a_wrong_config_stops_before_any_stage(config, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run(config, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_run_of_a_model_that_is_no_policy_ends_with_its_training(timeloom, make_dataset, monkeypatch):
    def prepare(_, output, **__):
        rows = {"state": [[0], [0]], "action": [0, 1], "reward": [3.0, 7]}
        make_dataset(rows, folder=output, splits=("train", "select"))
        return {"rows": 2}

    monkeypatch.setattr(runs.spark, "prepare", prepare)
    Path("c.yaml").write_text("input: c.yaml\ntrain: {algorithm: reward, steps: 100, average_steps: 1}")
    done = timeloom("run c.yaml --output out --json")
    assert (done.status, list(done.json)) == (0, ["prepare", "train"])
    assert RewardModel("out/model")([[0], [0]], [0, 1]) == pytest.approx([3, 7], abs=0.2)


def test_more_actions_than_can_be_evaluated_stop_a_run_before_it_trains(make_dataset, monkeypatch, tmp_path):
    def prepare(_, output, **__):
        make_dataset({"state": [[0], [0]], "action": [0, 2000], "reward": [3.0, 7]}, folder=output)
        return {"rows": 2}

    monkeypatch.setattr(runs.spark, "prepare", prepare)
    with pytest.raises(UsageError, match=r"the limit is 2,000: .* --set evaluate\.max_actions=2001\."):
        run({"input": __file__}, tmp_path / "out")
    assert not (tmp_path / "out/model").exists()


def test_the_guardrails_of_publishing_go_into_the_report():
    limits = {"guardrails": {"cost": {"max_rise": "1%"}}}
    config = {"input": "a", "publish": {"output": "p.onnx", **limits}}
    assert load_config(config, {}).stage("evaluate") == {"seed": 0, **limits}
    with pytest.raises(UsageError, match="give the `guardrails` once"):
        load_config(config, {"evaluate": limits})


def test_a_run_evaluates_rolls_out_and_publishes_at_one_level_of_exploration(
    make_dataset, monkeypatch, tmp_path
):
    def prepare(_, output, **__):
        log = {"state": [[0]] * 200, "action": [0, 1] * 100, "reward": [0.0, 1] * 100}
        make_dataset(log | {"action_probability": [0.5] * 200}, folder=output, splits=("train", "eval"))
        return {"rows": 200}

    monkeypatch.setattr(runs.spark, "prepare", prepare)
    monkeypatch.setattr(runs.pipeline, "rollout", lambda policy, **_: {"model_id": policy.model_id})
    (log := tmp_path / "log.csv").write_text("")
    config = {
        "input": str(log),
        "train": {"algorithm": "dqn", "steps": 60, "learning_rate": 0.01, "keep": "last"},
    }
    config |= {"evaluate": {"fit_steps": 4}, "rollout": {"env": "CartPole-v1"}}
    config["publish"] = {"output": str(tmp_path / "policy.pt2"), "policy": {"epsilon": 0.2}}

    results = run(config, tmp_path / "out")

    assert results["evaluate"]["headline"]["value"] == pytest.approx(0.9, abs=0.01)
    ids = {results[stage]["model_id"] for stage in ("evaluate", "rollout", "publish")}
    assert (
        ids == {load_policy(tmp_path / "out/model", epsilon=0.2).model_id} != {results["train"]["model_id"]}
    )
    moved = config | {"publish": {"output": "p.onnx"}, "evaluate": {"policy": {"epsilon": 0.2}}}
    assert load_config(moved, {}).exploration == {"epsilon": 0.2}
    with pytest.raises(UsageError, match="give `policy` once"):
        load_config(config, {"evaluate": {"policy": {"epsilon": 0.1}}})


def test_a_fingerprint_follows_content_and_admits_ignorance(tmp_path):
    (tmp_path / "log.csv").write_text("1")
    before = fingerprint(str(tmp_path)), fingerprint(str(tmp_path / "log.csv"))
    (tmp_path / "log.csv").write_text("2")
    assert not {None, *before} & {fingerprint(str(tmp_path)), fingerprint(str(tmp_path / "log.csv"))}
    (tmp_path / "log.csv").write_text("1")
    assert fingerprint(str(tmp_path)) == before[0]
    assert fingerprint("table:db.logs") is None


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"mine": 1}', "is not the record of a run"), ('{"kind": "run", "format_version": 2}', "Upgrade")],
)
def test_a_foreign_or_newer_record_is_left_alone(content, message, tmp_path):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(TimeloomError, match=message):
        run({"collect": {"env": "None-v0", "rows": 1}}, tmp_path)
    assert (tmp_path / "run.json").read_text() == content


@pytest.mark.parametrize(
    ("mishap", "advice", "first_step"),
    [("store", "no answer", 6), ("ctrl-c", "same command", 9), ("damage", "same command", 1)],
)
def test_training_goes_on_after_a_mishap(mishap, advice, first_step, timeloom, make_dataset, monkeypatch):
    def prepare(_, output, **__):
        make_dataset({"state": [[0], [1]], "action": [0, 1], "reward": [0.0, 1]}, folder=output)
        return {"rows": 2}

    def update(learner, *given, usual=Learner.update):
        steps.append(learner.step + 1)
        if len(steps) == 8 and mishap == "store":
            raise TimeloomError("no answer")
        if len(steps) == 8:
            os.kill(os.getpid(), signal.SIGINT)
        usual(learner, *given)

    steps = []
    monkeypatch.setattr(runs.spark, "prepare", prepare)
    monkeypatch.setattr(Learner, "update", update)
    Path("c.yaml").write_text("input: c.yaml\ntrain: {steps: 12, checkpoint_every: 5}")
    stopped = timeloom("run c.yaml --output out --json")
    assert (stopped.status, stopped.json["error"].count(advice)) == (1, 1)
    if mishap == "damage":
        Path("out/model/_training/checkpoint.safetensors").write_text("")
    again = timeloom("run c.yaml --output out --json").json
    assert steps[8:] == list(range(first_step, 13))
    assert again["train"]["steps"] == 12
    assert "eval split" in again["evaluate"]["error"]


def test_a_true_value_by_another_discount_is_not_shown_beside_the_estimate(capsys):
    value = {"value": 5.0, "lower": 4.0, "upper": 6.0, "reliable": True, "reason": None}
    discounting = {"gamma": 0.9, "horizon": 10, "time_unit": None, "episodes": 3}
    report = {"verdict": "better", "reasons": [], "candidates": [], "metrics": {}, "headline": None}
    report |= discounting | {"estimates": {"logged": value}}
    report |= {"difference": None, "rows": 30, "omitted": {}, "diagnostics": {}, "config": {}}
    truth = dict.fromkeys(["mean_return", "stderr", "mean_discounted_return", "discounted_stderr"], 7.0)
    for gamma, is_shown in ((0.9, True), (1.0, False)):
        print_summary("run", {"evaluate": report, "rollout": truth | discounting | {"gamma": gamma}})
        assert ("New policy, true value" in capsys.readouterr().out) == is_shown


def test_a_run_scores_on_spark_only_if_its_section_says_so():
    config = {"input": "log", "master": "yarn", "conf": {"a": 1}}
    assert load_config(config, {}).stage("evaluate") == {"seed": 0}
    on_spark = load_config(config, {"evaluate": {"spark_tasks": 8}}).stage("evaluate")
    assert on_spark == {"seed": 0, "master": "yarn", "conf": {"a": 1}, "spark_tasks": 8}


def test_a_run_can_judge_a_rule_in_place_of_training(timeloom, make_dataset, monkeypatch):
    def prepare(_, output, **__):
        log = {"state": [[0]] * 80, "action": [0, 1] * 40, "reward": [0.0, 1] * 40}
        make_dataset(log | {"action_probability": [0.5] * 80}, folder=output, splits=("train", "eval"))
        return {"rows": 80}

    monkeypatch.setattr(runs.spark, "prepare", prepare)
    Path("c.yaml").write_text("input: c.yaml\nevaluate: {model: 'constant:1', fit_steps: 4}")
    first, again = (timeloom("run c.yaml --output out --json").json for _ in range(2))
    assert (list(first), first["evaluate"]["verdict"]) == (["prepare", "evaluate"], "better")
    assert skipped(again) == ["prepare", "evaluate"]
    assert skipped(run("c.yaml", "out", evaluate={"spark_tasks": 2})) == ["prepare", "evaluate"]
    Path("run_rules.py").write_text("def never(frame): return [0] * len(frame)")
    for _ in range(2):  # The function may have changed.
        results = run("c.yaml", "out", overwrite=True, evaluate={"baseline": "run_rules:never"})
        assert skipped(results) == ["prepare"]
    assert results["evaluate"]["baseline"]["value"] == pytest.approx(0, abs=0.05)
    with pytest.raises(UsageError, match="trains nothing"):
        run("c.yaml", "out", train={"steps": 1})


@pytest.mark.parametrize(("section", "stage"), [("train", "train"), ("train", "tune"), ("tune", "tune")])
def test_constraints_are_priced_at_the_published_exploration(section, stage):
    config = {"input": "a", stage: {}, "publish": {"output": "p.onnx", "policy": {"epsilon": 0.2}}}
    assert "policy" not in load_config(config, {}).stage(stage)
    limits = {"constraints": {"cost": {"at_most": 1}}, "policy": {"epsilon": 0.5}}
    assert load_config(config, {section: limits}).stage(stage)["policy"] == {"epsilon": 0.2}
