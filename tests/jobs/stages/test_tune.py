import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem

from timeloom.jobs import run, tune
from timeloom.jobs.runs.config import load_config
from timeloom.jobs.stages import tune as stage
from timeloom.pipeline import DataError, TimeloomError, UsageError
from timeloom.rl import load_policy, train
from timeloom.rl.algorithms.value.dqn import DQN
from timeloom.rl.tuning import trial

WEAK = {"algorithm": "dqn", "steps": 24, "learning_rate": 1e-9, "average_steps": 1, "seed": 1}
"""A default that learns nothing."""
FLAGS = " ".join(f"--set {key}={value}" for key, value in WEAK.items())
SPACE = {"dqn": {"learning_rate": [0.03, 1e30]}}
STALLING = """
import time
from pathlib import Path
import torch

class Network(torch.nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        if Path("stall").exists():
            Path("stalled").touch()
            time.sleep(600)
"""


@pytest.fixture(scope="module")
def columns():
    """A bandit in which action 1 pays where the first feature is positive, and action 0 elsewhere."""
    random, rows = np.random.default_rng(0), 600
    state, action = random.normal(size=(rows, 2)), random.integers(2, size=rows)
    reward, sends = 1.0 * (action == (state[:, 0] > 0)), 1.0 * action[:, None]
    return {
        "state": state,
        "action": action,
        "reward": reward,
        "action_probability": [0.5] * rows,
        "metrics": sends,
    }


@pytest.fixture(scope="module")
def data(make_dataset, columns):
    """Its eval split cannot be read."""
    folder = make_dataset(columns, splits=("train", "select", "eval"), metrics=["sends"])
    for file in (folder / "eval").iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    return folder


@pytest.fixture(scope="module", autouse=True)
def one_yardstick():
    """Its models are fitted once for the tests that share a dataset."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial.yardstick, "cache_clear", lambda: None)
        yield
    trial.yardstick.cache_clear()


@pytest.fixture(scope="module")
def tuned(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    return tune(data, folder, space=SPACE, workers=1, **WEAK), folder


def outcomes(result):
    return [(each["settings"], each["state"], each["score"]) for each in result["trials"]]


def test_a_clear_winner_is_saved_as_train_would(tuned, data, tmp_path):
    result, folder = tuned
    by_rate = {each["settings"].get("learning_rate"): each for each in result["trials"]}
    assert {rate: each["state"] for rate, each in by_rate.items()} == {
        None: "complete",
        0.03: "complete",
        1e30: "failed",
    }
    assert "diverged" in by_rate[1e30]["error"]
    assert result["best"]["number"] == by_rate[0.03]["number"]
    assert by_rate[0.03]["score"] > 0.85
    assert list(load_policy(folder)(np.array([[2.0, 0], [-2, 0]])).argmax(1)) == [1, 0]
    assert train(data, tmp_path, **result["best"]["train_settings"])["model_id"] == result["model_id"]
    files = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    assert files == {"manifest.json", *json.loads((folder / "manifest.json").read_text())["files"]}
    assert {"tuning.html", "tuning.json"} < files


def test_an_equal_leaves_the_default_of_train(data, timeloom):
    Path("space.yaml").write_text("effect_trees:\n  caution: [0.5]\n")
    done = timeloom(
        f"tune --data {data} --output m --space space.yaml --seed 1 --workers 1 --result m/r.json"
    )
    result = json.loads(Path("m/r.json").read_text())
    assert (done.status, result["exit_status"], len(result["trials"])) == (0, 0, 2)
    assert "Kept the default. No trial clearly beats it" in done.out
    assert result["model_id"] == train(data, "plain", seed=1)["model_id"]
    assert timeloom(f"tune --data {data} --output m --trials 1").status == 2
    assert timeloom(f"tune --data {data} --output n --result n/tuning.json").status == 2
    assert timeloom(f"tune --data {data} --output n --space space.yaml --result space.yaml").status == 2
    train(data, "m", overwrite=True, **WEAK)
    assert not Path("m/tuning.html").exists()


def test_a_trial_below_the_bar_is_pruned(data):
    problem, weak = (
        trial.Problem(str(data), WEAK),
        trial.Trial(number=1, settings={"steps": 8}, algorithm="dqn"),
    )
    found, model = trial.read_outcome(trial.run_trial(problem, weak, (-1.0, 0.99)))
    assert (found.state, len(found.interim_scores), model) == ("pruned", 2, b"")


def test_a_trial_that_passes_its_stops_trains_to_the_algorithms_own_end(data, tmp_path, monkeypatch):
    monkeypatch.setitem(DQN.defaults, "steps", 12)
    own = trial.Trial(number=1, settings={"algorithm": "dqn"}, algorithm="dqn")
    found, _ = trial.read_outcome(trial.run_trial(trial.Problem(str(data), {"seed": 1}), own, (None, None)))
    assert (found.state, found.result["steps"]) == ("complete", 12)
    assert found.result["model_id"] == train(data, tmp_path, algorithm="dqn", seed=1, cpe=False)["model_id"]


def test_a_finished_search_goes_on_with_resume(tuned, data, tmp_path):
    first = tune(data, tmp_path, space=SPACE, trials=2, workers=1, **WEAK)
    with pytest.raises(UsageError, match="other data or settings"):
        tune(data, tmp_path, resume=True, space=SPACE, **WEAK | {"steps": 5})
    with pytest.raises(UsageError, match="holds the result of a search, which training again would replace"):
        train(data, tmp_path, resume=True, **WEAK)
    more = tune(data, tmp_path, resume=True, space=SPACE, workers=1, **WEAK)
    assert (len(first["trials"]), more["resumed_trials"]) == (2, 1)
    assert (outcomes(more), more["model_id"]) == (outcomes(tuned[0]), tuned[0]["model_id"])


def test_it_resumes_after_a_kill(data, timeloom, monkeypatch):
    Path("stalling.py").write_text(STALLING)
    Path("stall").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    space = "{dqn: {learning_rate: 0.03, network.module: 'stalling:Network', network.dueling: false}}"
    Path("space.yaml").write_text(space)
    line = f"tune --data {data} --space space.yaml {FLAGS} --json --output"
    with subprocess.Popen(
        [sys.executable, "-m", "timeloom.jobs", *line.split(), "out", "--workers=1"]
    ) as child:
        while not Path("stalled").exists() and child.poll() is None:
            time.sleep(0.05)
        child.kill()
    Path("stall").unlink()
    assert not Path("out/manifest.json").exists()
    assert "unfinished search with other data or settings" in timeloom(f"{line} out --gamma 0.5").err
    resumed, straight = (timeloom(f"{line} {name} --workers 1").json for name in ("out", "straight"))
    assert (resumed["resumed_trials"], straight["resumed_trials"]) == (1, 0)
    assert (outcomes(resumed), resumed["model_id"]) == (outcomes(straight), straight["model_id"])
    assert not Path("out/_tuning").exists()


def test_an_interrupted_search_goes_on_in_an_object_store(tuned, data, monkeypatch, request):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    request.addfinalizer(server.stop)
    request.addfinalizer(S3FileSystem.clear_instance_cache)
    options = {"key": "test", "secret": "test", "client_kwargs": {"region_name": "eu-west-1"}}
    options["endpoint_url"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    (store := fsspec.filesystem("s3")).mkdir("tuning")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(stage, "choose", interrupt)
        with pytest.raises(KeyboardInterrupt, match="same command again"):
            tune(data, "s3://tuning/model", space=SPACE, workers=1, **WEAK)
    store.pipe(*store.glob("tuning/model/_tuning/*-0.zip"), b"cut short")
    result = tune(data, "s3://tuning/model", space=SPACE, workers=1, **WEAK)
    assert result["resumed_trials"] == 1  # The damaged and the failed one ran again.
    assert (outcomes(result), result["model_id"]) == (outcomes(tuned[0]), tuned[0]["model_id"])
    assert load_policy("s3://tuning/model").model_id == result["model_id"]
    assert not store.find("tuning/model/_tuning")
    store.rm("tuning", recursive=True)


def test_two_processes_give_the_same_search(tuned, data, tmp_path):
    result = tune(data, tmp_path, space=SPACE, workers=2, **WEAK)
    assert (outcomes(result), result["model_id"]) == (outcomes(tuned[0]), tuned[0]["model_id"])


@pytest.mark.slow
def test_spark_tasks_give_the_same_search(tuned, data, tmp_path, spark):
    result = tune(data, tmp_path, spark=spark, space=SPACE, workers=1, **WEAK)
    assert (outcomes(result), result["model_id"]) == (outcomes(tuned[0]), tuned[0]["model_id"])


def test_every_trial_keeps_the_constraints(data, tmp_path):
    limited = {"constraints": {"sends": {"at_most": 0.3}}, "seed": 1, "workers": 1}
    result = tune(data, tmp_path / "model", trials=2, **limited)
    assert [(each["algorithm"], each["state"]) for each in result["trials"]] == [
        ("effect_trees", "complete")
    ] * 2
    assert [(each["metric"], each["met"]) for each in result["constraints"]] == [("sends", True)]
    sent = load_policy(tmp_path / "model")(np.random.default_rng(1).normal(size=(4000, 2)))[:, 1].mean()
    assert sent <= 0.3  # Without the limit it is a half.
    with pytest.raises(UsageError, match="cql takes no constraints"):
        tune(data, tmp_path / "other", space={"cql": None}, **limited)
    with pytest.raises(UsageError, match="nearest"):
        tune(data, tmp_path / "other", **limited | {"constraints": {"sends": {"at_most": -1}}})
    assert not (tmp_path / "other").exists()


def test_what_cannot_be_searched_is_refused(data, make_dataset, columns, tmp_path):
    with pytest.raises(DataError, match=r"select split .* is empty"):
        tune(make_dataset(columns, metrics=["sends"]), tmp_path / "model")
    with pytest.raises(TimeloomError, match=r"none of the 2 trials gave a model.*diverged") as failure:
        tune(
            data, tmp_path / "model", space={"dqn": {"steps": 9}}, workers=1, **WEAK | {"learning_rate": 1e30}
        )
    assert [each["state"] for each in failure.value.result["trials"]] == ["failed"] * 2
    assert not (tmp_path / "model").exists()
    (tmp_path / "tuning.html").write_text("mine")
    with pytest.raises(UsageError, match="is in the way"):
        tune(data, tmp_path, overwrite=True)


def test_a_run_tunes_in_place_of_training(tuned, data, tmp_path, monkeypatch):
    from timeloom.jobs.runs import runner

    def prepare(_config, _cache, folders):
        shutil.copytree(data, folders.dataset.path, dirs_exist_ok=True)
        return {}

    monkeypatch.setattr(runner, "_prepare", prepare)
    monkeypatch.setattr(runner, "_evaluate", lambda *_: {})
    config = {"input": "logs", "train": WEAK | {"keep": "last"}, "tune": {"space": SPACE, "workers": 1}}
    results = run(config, tmp_path)
    assert list(results) == ["prepare", "tune", "evaluate"]
    assert results["tune"]["model_id"] == tuned[0]["model_id"]
    assert run(config, tmp_path, tune={"workers": 2})["tune"]["skipped"]
    with pytest.raises(UsageError, match="the inputs of tune changed"):
        run(config, tmp_path, tune={"trials": 2})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tune": {"trials": 0}}, "tune.trials"),
        ({"tune": {"trails": 3}}, 'unknown setting "tune.trails". Did you mean "trials"'),
        ({"tune": {"space": {"cql": {"stpes": [1]}}}}, "space.cql.stpes"),
        ({"tune": {"space": "absent.yaml"}}, "there is no space at"),
        ({"tune": None, "train": {"algorithm": "reward"}}, "learns no policy"),
        ({"tune": None, "evaluate": {"model": "m"}}, "leave out `tune`"),
    ],
)
def test_a_runs_section_is_checked_before_any_stage(config, message):
    with pytest.raises(UsageError, match=message):
        load_config({"input": "logs"} | config, {})
