"""Commands log to a real `mlflow server`, which these tests start once, on loopback."""

import json
import os
import re
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from timeloom import jobs, rl
from timeloom.jobs.runs import runner
from timeloom.pipeline import DataError, UsageError
from timeloom.rl.tracking import commands
from timeloom.rl.tracking.record import RunRecord, valid_key

PAGE = Path(__file__).parents[2] / "docs/serve/mlflow.md"
DQN = {"algorithm": "dqn", "steps": 60, "learning_rate": 0.02, "log_every": 20, "average_steps": 1}
METRIC = "cost (€)"
"""MLflow refuses this name, and with it the whole batch."""
WITHOUT_TIMELOOM = """
import sys
sys.meta_path = [each for each in sys.meta_path if "timeloom" not in getattr(each, "__module__", "")]
sys.path = [sys.argv[1] + "/code", *(each for each in sys.path if "timeloom" not in each)]
import pandas, timeloom_loader
model = timeloom_loader._load_pyfunc(sys.argv[1] + "/data/policy")
print(model.predict(pandas.DataFrame({"0": [2.0], "1": [0.0]}), {"seed": 1})["action"][0])
print("timeloom.zip" in sys.modules["timeloom.rl"].__file__, "torch" in sys.modules)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The port of the server."""
    folder = tmp_path_factory.mktemp("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]
    with (folder / "log").open("w") as log:
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log, process_group=0)
    try:
        for _ in range(1200):
            assert process.poll() is None, (folder / "log").read_text()
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                break
            time.sleep(0.1)
        yield port
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def tracker(server, monkeypatch, request):
    """A client, whose `runs()` are those of this test's own experiment."""
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    monkeypatch.setenv("TIMELOOM_TRACKING_TIMEOUT", "60")  # The machine may be very busy.
    client = MlflowClient()
    client.runs = lambda: client.search_runs([client.get_experiment_by_name(request.node.name).experiment_id])
    client.read = lambda run, name: Path(client.download_artifacts(run.info.run_id, name)).read_bytes()
    return client


@pytest.fixture
def relay(server, tracker, monkeypatch):
    """Stands before the server. Its `state` is `up`, `down`, or `silent`: it listens and never answers."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", server)) as behind, suppress(OSError):
                other = {self.request: behind, behind: self.request}
                while front.state != "down":
                    for end in select.select(list(other), [], [], 0.02)[0]:
                        if not (content := end.recv(2**16)):
                            return
                        if front.state == "up":
                            other[end].sendall(content)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as front:
        front.state = "up"
        threading.Thread(target=front.serve_forever, args=(0.02,)).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:hunter22@127.0.0.1:{front.server_address[1]}")
        yield front
        front.state = "down"
        front.shutdown()


@pytest.fixture(scope="module")
def columns():
    """A bandit in which action 1 pays where the first feature is positive, and action 0 elsewhere."""
    random, rows = np.random.default_rng(0), 400
    state, action = random.normal(size=(rows, 2)), random.integers(2, size=rows)
    log = {"state": state, "action": action, "reward": 1.0 * (action == (state[:, 0] > 0))}
    return log | {"action_probability": [0.5] * rows, "metrics": 1.0 * action[:, None]}


@pytest.fixture(scope="module")
def data(make_dataset, columns):
    return make_dataset(columns, splits=("train", "select", "eval"), metrics=[METRIC])


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    rl.train(data, folder, **DQN, cpe=False)
    return folder


def test_training_logs_its_settings_and_curves(timeloom, tracker, data):
    flags = " ".join(f"--set {key}={value}" for key, value in DQN.items())
    done = timeloom(f"train --data {data} --output model --gamma 0.5 --set cpe=false {flags} --json")

    (run,) = tracker.runs()
    assert (done.status, done.json["tracking"]["run_id"]) == (0, run.info.run_id)
    assert (run.info.status, run.data.tags["model_id"]) == ("FINISHED", done.json["model_id"])
    assert run.data.params.items() >= {"gamma": "0.5", "steps": "60", "policy.kind": "greedy"}.items()
    entries = [json.loads(line) for line in Path("model/metrics.jsonl").read_text().splitlines()]
    assert [each["step"] for each in entries] == [20, 40, 60]
    for name in entries[0].keys() - {"step", "time"}:
        curve = tracker.get_metric_history(run.info.run_id, f"train/{name}")
        assert sorted((each.step, each.value) for each in curve) == [(x["step"], x[name]) for x in entries]


def test_evaluating_logs_its_verdict_and_page_under_the_callers_run(tracker, data, model, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_RUN_ID", tracker.create_run("0").info.run_id)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    with mlflow.start_run() as parent:
        report = rl.evaluate(data, model, fit_steps=4, explain=False)  # It has no output folder.
        assert mlflow.active_run().info.run_id == parent.info.run_id

    run = tracker.get_run(report["tracking"]["run_id"])
    assert run.data.tags.items() >= {"verdict": "better", "mlflow.parentRunId": parent.info.run_id}.items()
    assert run.data.metrics["evaluate/difference.lower"] == report["difference"]["lower"]
    cost = run.data.metrics[valid_key(f"evaluate/metrics.{METRIC}.headline.value")]
    assert cost == report["metrics"][METRIC]["headline"]["value"]
    assert b"is better than" in tracker.read(run, "report.html")


def test_a_search_is_one_run_whatever_its_workers_do(tracker, data, tmp_path, monkeypatch):
    @contextmanager
    def pool(_):  # Like a process, a thread knows nothing of its caller but the environment.
        with ThreadPoolExecutor(1) as threads:
            yield threads.submit

    monkeypatch.setattr("timeloom.jobs.stages.tune.local_pool", pool)
    space = {"dqn": {"learning_rate": [0.01, 0.03]}}
    result = jobs.tune(data, tmp_path, trials=3, workers=2, space=space, prune=False, cpe=False, **DQN)

    (run,) = tracker.runs()
    scores = sorted((x.step, x.value) for x in tracker.get_metric_history(run.info.run_id, "tune/score"))
    assert scores == [(each["number"], each["score"]) for each in result["trials"]]
    assert (len(scores), run.data.tags["model_id"]) == (3, result["model_id"])
    assert tracker.read(run, "tuning.html") == (tmp_path / "tuning.html").read_bytes()


def test_a_run_logs_and_registers_only_what_passes_the_gate(
    timeloom, tracker, make_dataset, columns, monkeypatch
):
    import mlflow

    def prepare(_, output, **__):
        make_dataset(columns, folder=output, splits=("train", "eval"), metrics=[METRIC])
        return {"rows": 400}

    monkeypatch.setattr(runner.spark, "prepare", prepare)
    Path("log.csv").write_text("")
    config = {"input": "log.csv", "train": DQN | {"keep": "last"}, "conf": {"spark.vault": "s3cr3t-one"}}
    config["prepare"] = {"options": {"sfPem": "s3cr3t-two"}}
    config["evaluate"] = {"fit_steps": 4, "explain": False}
    config["publish"] = {"output": "policy.onnx", "policy": {"epsilon": 0.2}, "register_as": "offers"}

    results = jobs.run(config, "out")

    (run,) = tracker.runs()
    assert run.data.tags.items() >= {"verdict": "better", "published": "true"}.items()
    assert run.data.params.items() >= {"train.algorithm": "dqn", "publish.policy.epsilon": "0.2"}.items()
    assert run.data.metrics.keys() >= {"prepare/rows", "train/steps", "evaluate/difference.value"}
    assert "s3cr3t" not in json.dumps(run.to_dictionary(), default=str)
    assert tracker.read(run, "report.html") == Path("out/report/report.html").read_bytes()

    folder = Path(mlflow.artifacts.download_artifacts(results["tracking"]["model_uri"], dst_path="logged"))
    assert (folder / "data/policy/policy.onnx").read_bytes() == Path("policy.onnx").read_bytes()
    assert {each.suffix for each in folder.rglob("*.*")} == {".onnx", ".zip", ".py", ".yaml", ".txt"}
    alone = subprocess.check_output([sys.executable, "-c", WITHOUT_TIMELOOM, folder], text=True)
    assert alone.split() == ["1", "True", "False"]

    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], manual := {})
    policy = manual["policy"]
    users = pd.DataFrame({"0": [2, -2] * 200, "1": [0.0, None] * 200, "user": "u"})
    decided = manual["decide"](users)
    is_best = decided["action"] == ["1", "0"] * 200
    assert decided["action_probability"].to_numpy() == pytest.approx(np.where(is_best, 0.9, 0.1))
    assert 0.85 < is_best.mean() < 0.95
    assert set(decided["model_id"]) == {results["publish"]["model_id"]}
    assert decided.equals(policy.predict(users, {"seed": 3}))
    assert not policy.predict(users).equals(policy.predict(users))
    barred = policy.predict(users[:2].assign(possible_actions=[["0"], None]))
    assert (barred["action"][0], barred["action_probability"][0]) == ("0", 1)
    with pytest.raises(DataError, match="no column for 1"):
        policy.predict(users[["0"]])
    with pytest.raises(DataError, match='row 2: the feature "0" takes a number'):
        policy.predict(pd.DataFrame({"0": [1.0, "2"], "1": 0.0}))

    flags = "--model out/model --require out/report --output policy.onnx --overwrite --register-as offers"
    again = timeloom(f"export {flags} --set policy.epsilon=0.2")
    assert "registered as version 1" in again.out
    with pytest.raises(rl.RefusedError) as refusal:
        jobs.run(config, "out", publish={"guardrails": {METRIC: {"at_most": 0}}}, overwrite=True)
    refused = tracker.get_run(refusal.value.result["tracking"]["run_id"])
    assert (refused.info.status, refused.data.tags["published"]) == ("FINISHED", "false")
    assert refused.data.params["train.steps"] == "60"  # Although that stage was skipped.
    assert not refused.outputs.model_outputs
    assert len(tracker.search_model_versions("name = 'offers'")) == 1


def test_a_failure_is_logged_as_one(tracker, data, tmp_path):
    with pytest.raises(UsageError):
        rl.train(data, tmp_path, stpes=1)
    (run,) = tracker.runs()
    assert (run.info.status, run.data.tags["exit_status"]) == ("FAILED", "2")


@pytest.mark.parametrize(
    ("before", "after"), [("down", "down"), ("up", "down"), ("up", "silent"), ("silent", "silent")]
)
def test_a_tracker_that_is_down_loses_no_training(
    before, after, relay, data, model, tmp_path, monkeypatch, caplog
):
    def fall(_):
        relay.state, ends[:] = after, [time.monotonic()]

    relay.state, ends = before, []
    monkeypatch.setenv("TIMELOOM_TRACKING_TIMEOUT", "1")
    monkeypatch.setattr("timeloom.rl.tracking.tracker._START_SECONDS", 0.5)
    result = rl.train(data, tmp_path, **DQN, cpe=False, on_metrics=fall)

    assert time.monotonic() - ends[0] < 10
    assert rl.load_policy(tmp_path).model_id == rl.load_policy(model).model_id
    assert result["tracking"]["error"]
    assert "did not log" in caplog.text
    assert "hunter22" not in caplog.text + json.dumps(result)
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ


def test_a_tracker_that_comes_back_gets_everything(relay, tracker, data, tmp_path, capfd):
    relay.state = "down"
    result = rl.train(data, tmp_path, **DQN, cpe=False, on_metrics=lambda _: setattr(relay, "state", "up"))

    (run,) = tracker.runs()
    assert (result["tracking"]["error"], run.data.metrics["train/steps"]) == (None, 60)
    assert "hunter22" not in "".join(capfd.readouterr())


def test_without_a_uri_mlflow_is_not_needed(data, model, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "mlflow", None)  # Importing it now fails.
    monkeypatch.setattr(commands, "find_spec", lambda _: None)
    assert "tracking" not in rl.train(data, tmp_path / "a", **DQN | {"steps": 1}, cpe=False)
    assert "MLflow" not in caplog.text
    with pytest.raises(UsageError, match="so set MLFLOW_TRACKING_URI"):
        jobs.run({"input": "a", "publish": {"output": "p.onnx", "register_as": "offers"}}, tmp_path / "out")
    with pytest.raises(UsageError, match="only a model that passes the gate"):
        rl.export(model, tmp_path / "p.onnx", register_as="offers")

    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(tmp_path / "tracker"))
    assert rl.train(data, tmp_path / "b", **DQN | {"steps": 1}, cpe=False)["steps"] == 1
    assert "its extra `mlflow`" in caplog.text


def test_no_credential_is_among_the_settings():
    record = RunRecord()
    record.add_settings(
        {
            "data": Path("logs"),
            "baseline": np.mean,
            "warm_start": "s3://key:pa55word@bucket/model?sig=51gn",
            "network": {"arguments": {"width": np.int64(3), "api_key": "k3y-0f-m1ne"}},
            "join": {"outcomes": [{"input": "clicks", "options": {"url": "jdbc:x;cred=0ther"}}]},
        }
    )
    assert record.params == {
        "data": "logs",
        "baseline": "mean",
        "warm_start": "s3://***@bucket/model?***",
        "network.arguments.width": "3",
        "network.arguments.api_key": "***",
        "join.outcomes": '[{"input": "clicks"}]',
    }


@given(st.sets(st.text("a./ é€:\n\\") | st.text("ab", min_size=245, max_size=260), max_size=5))
def test_any_names_become_distinct_keys_that_mlflow_accepts(names):
    from mlflow.utils.validation import _validate_metric_name

    keys = {valid_key(f"train/{name}") for name in names}
    assert len(keys) == len(names)
    for key in keys:
        _validate_metric_name(key)
        assert len(key) <= 250
