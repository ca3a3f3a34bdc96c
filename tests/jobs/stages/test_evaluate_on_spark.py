import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from timeloom import jobs, rl
from timeloom.pipeline import UsageError

QUICK = {"fit_steps": 4, "fit_width": 4, "horizon": 4}


@pytest.fixture(scope="module")
def data(make_dataset):
    """Shuffled episodes of five steps, or cut off after three. Each spans the row groups."""
    random, lengths = np.random.default_rng(0), np.tile([5, 5, 3], 40)
    episode = np.repeat(np.arange(len(lengths)), lengths)
    rows, step = len(episode), np.concatenate([np.arange(each) for each in lengths])
    state, action = random.normal(size=(rows, 2)), random.integers(3, size=rows)
    is_last = step == lengths[episode] - 1
    columns = {
        **{"mdp_id": episode, "sequence_number": step, "state": state, "action": action},
        **{"next_state": np.roll(state, -1, 0), "next_action": np.roll(action, -1), "has_next": ~is_last},
        **{"terminal": step == 4, "truncated": is_last & (step < 4)},
        "action_probability": np.full(rows, 1 / 3),
        "reward": random.normal(action * state[:, 0]),
        "metrics": random.normal(action)[:, None],
    }
    order = random.permutation(rows)
    shuffled = {name: column[order] for name, column in columns.items()}
    return make_dataset(shuffled, splits=("train", "eval"), groups=[130] * 4, metrics=("cost",))


def test_spark_tasks_give_the_same_report(data, spark, tmp_path):
    rl.train(data, model := tmp_path / "model", algorithm="dqn", steps=2, policy={"epsilon": 0.3})
    settings = QUICK | {"baseline": lambda frame: np.where(frame["0"] > 0, "2", "0")}
    before = spark.sparkContext.statusTracker().getJobIdsForGroup()
    report = jobs.evaluate_on_spark(data, model, spark=spark, spark_tasks=2, **settings)
    assert report == rl.evaluate(data, model, **settings)
    assert {"drl", "wdr"} <= report["estimates"].keys()
    # Two tasks each for the policy, the best constant, another epsilon and the baseline.
    assert len({*spark.sparkContext.statusTracker().getJobIdsForGroup()} - {*before}) == 8


@pytest.mark.slow
@pytest.mark.spark
def test_two_executors_give_the_same_report(data, tmp_path):
    rl.train(data, model := tmp_path / "model", algorithm="dqn", steps=2, policy={"epsilon": 0.3})
    flags = ["--data", data, "--model", model, "--output", tmp_path / "spark", "--spark-tasks", "2"]
    flags += ["--master", "local-cluster[2,1,1024]", *(f"--set={key}={QUICK[key]}" for key in QUICK)]
    subprocess.run([sys.executable, "-m", "timeloom.jobs", "evaluate", *flags], check=True, timeout=600)
    rl.evaluate(data, model, tmp_path / "here", **QUICK)
    assert (tmp_path / "spark/report.json").read_text() == (tmp_path / "here/report.json").read_text()


def test_a_policy_that_cannot_be_sent_is_named_as_the_cause(data, spark):
    lock = threading.Lock()
    with pytest.raises(UsageError, match=r"cannot be sent to Spark's executors .*lock"):
        jobs.evaluate_on_spark(
            data, lambda frame: lock and ["1"] * len(frame), spark=spark, spark_tasks=1, **QUICK
        )


def test_a_module_that_only_the_driver_has_is_not_blamed_on_a_row(data, spark, monkeypatch):
    rules = SimpleNamespace(always=lambda frame: ["1"] * len(frame))
    monkeypatch.setitem(sys.modules, "driver_rules", rules)
    with pytest.raises(UsageError, match=r'^on a Spark executor: cannot import "driver_rules".*\nEach'):
        jobs.evaluate_on_spark(data, "driver_rules:always", spark=spark, spark_tasks=1, **QUICK)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--data d --model m --master local", "give --data, --model and --spark-tasks"),
        ("--scores s --gamma 1 --spark-tasks 2", "give --data, --model and --spark-tasks"),
        ("--data d --model m --spark-tasks 0", "spark_tasks"),
        ("--data d --model m --spark-tasks 2 --master nowhere", "does not exist"),
    ],
)
def test_mistakes_show_before_spark_starts(timeloom, flags, error):
    result = timeloom(f"evaluate {flags} --output report")
    assert (result.status, error in result.err) == (2, True)
