"""The daily loop. benchmarks/loop.py has the four weeks at full size, with a run on every day."""

import json
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

from timeloom import jobs, rl
from timeloom.jobs.cli.summaries import print_summary
from timeloom.jobs.runs import loop, runner
from timeloom.jobs.runs.config import load_config
from timeloom.jobs.runs.folders import RunFolders
from timeloom.jobs.runs.loop import Turn
from timeloom.jobs.runs.releases import Release, ReleaseManifest
from timeloom.pipeline import TimeloomError, UsageError
from timeloom.pipeline.storage.location import Location
from timeloom.pipeline.storage.locks import locked
from timeloom.pipeline.worlds.families import make_world
from timeloom.pipeline.worlds.process import Outcome

LOOP = {"input": "log", "loop": {"days": 7}, "publish": {"output": "serving/policy.onnx"}}


def units(dataset, *splits):
    return {unit for split in splits for unit in pq.read_table(dataset / split)["unit"].to_pylist()}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
def test_four_weeks_of_a_product(spark, tmp_path, monkeypatch, pytestconfig, capsys):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "benchmarks")
    from loop_suite.product import Product

    world = make_world("coupons", features=7, actions=3, exploration=0.25)
    activity = np.unravel_index(np.arange(len(world.process.start)), world.shape)[0]
    pays = np.where(np.arange(3) == (activity[:, None] > 2), 0.8, 0.1)  # Effects that a small log can show.
    world = replace(world, process=replace(world.process, outcomes={"reward": Outcome(pays)}))
    product, out = Product(world, tmp_path, 400, broken_days=range(16, 21)), tmp_path / "out"
    quick = {"loop": {"days": 14}, "evaluate": {"fit_steps": 4, "explain": False}}
    quick["train"] = {"algorithm": "dqn", "steps": 150, "learning_rate": 0.02, "keep": "last", "cpe": False}

    def week(number, epsilon):
        for day in range(7 * number - 7, 7 * number):
            product.live(day, product.policy if product.policy.exists() else None)
        return product.turn(day, **quick, publish={"policy": {"epsilon": epsilon}})

    status, first = week(1, 0.7)
    assert (status, first["evaluate"]["difference"]["baseline"]) == (0, "logged")
    values, shaping = [product.true_value(product.policy, 1, 2000)], units(out / "dataset", "train", "select")

    status, second = week(2, 0.25)
    assert (status, second["monitor"]["ds_range"]) == (0, ["2026-03-10", "2026-03-15"])
    assert second["evaluate"]["difference"]["baseline"] == first["publish"]["model_id"]
    assert not units(out / "dataset", "eval") & (shaping | units(out / "dataset", "train", "select"))
    values.append(product.true_value(product.policy, 1, 2000))
    assert values[0].logged + 0.03 < values[0].value < values[1].value - 0.1
    gain = second["evaluate"]["difference"]
    assert gain["lower"] < values[1].value - values[0].value < gain["upper"]
    served = contents(tmp_path / "serving")

    status, third = week(3, 0.1)  # It would be better, but its log is broken.
    assert (status, list(third)) == (5, ["loop", "join", "prepare", "monitor"])
    assert [each["name"] for each in third["monitor"]["alerts"] if each["kind"] == "drift"] == ["f_activity"]
    assert contents(tmp_path / "serving") == served

    quick["loop"]["days"] = 7  # The team leaves the broken days out.
    status, fourth = week(4, 0.7)  # Better than what ran at first, and worse than what is published.
    assert (status, fourth["monitor"]["alerts"], fourth["evaluate"]["verdict"]) == (4, [], "worse")
    assert fourth["monitor"]["realised"]["value"] == pytest.approx(values[1].value, abs=0.04)
    assert contents(tmp_path / "serving") == served
    print_summary("run", fourth)
    assert f"model {second['publish']['model_id']} is published" in capsys.readouterr().out


def test_the_window_ends_yesterday_and_goes_to_the_stage_that_reads_the_log():
    yesterday = datetime.now(UTC).date() - timedelta(1)
    assert load_config(LOOP, {}).stage("prepare")["from_ds"] == str(yesterday - timedelta(6))
    days, end = {"from_ds": "2026-02-23", "to_ds": "2026-03-01"}, {"loop": {"to_ds": "2026-03-01"}}
    config = load_config(LOOP, end | {"timeline": {}})
    assert config.stage("timeline").items() >= days.items()
    assert not config.stage("prepare").keys() & days.keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"publish": None}, "needs `publish.output`"),
        ({"publish": {"output": "policy.pt2"}}, "the .onnx file"),
        ({"prepare": {"eval_from_ds": "2026-01-01"}}, "leave out `prepare.eval_from_ds`"),
        ({"monitor": {"model": "model"}}, "leave out `monitor.model`"),
        ({"loop": None, "monitor": {}}, "`monitor` needs a `model`"),
        ({"loop": {"releases": "log/releases"}}, "the input log"),
        ({"loop": {"releases": "out/model"}}, "the input out/model"),
        ({"loop": {"hold_on": "drfit"}}, "loop.hold_on"),
        ({"join": {"decisions": "d", "key": "k", "time": "t", "snapshots": "s"}}, "either `input`"),
    ],
)
def test_a_wrong_loop_stops_before_any_stage(change, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        jobs.run(LOOP, "out", **change)
    assert not list(tmp_path.iterdir())


def test_only_a_whole_and_newer_release_replaces_the_published_one(timeloom, make_dataset, monkeypatch):
    def prepare(_, output, to_ds, update, **__):
        assert update
        if not Path(output).exists():
            log = {"state": [[0]] * 200, "action": [0, 1] * 100, "reward": [0.0, 1] * 100}
            log |= {"action_probability": [0.5] * 200, "ds": [to_ds] * 200}
            make_dataset(log, folder=output, splits=("train", "eval"), ds_range=(to_ds, to_ds))
        return {"rows": 200}

    def turn(epsilon, day="2026-03-10", more=""):
        flags = f"--set publish.policy.epsilon={epsilon} --set loop.to_ds={day} {more}"
        return timeloom(f"run loop.yaml --output out --overwrite --json {flags}")

    def write(file, content, usual=Location.write):
        if file.path.endswith(".onnx"):
            raise TimeloomError("the disk is full")
        usual(file, content)

    monkeypatch.setattr("timeloom.pipeline.spark.prepare", prepare)
    train = {"algorithm": "dqn", "steps": 60, "learning_rate": 0.01, "keep": "last", "cpe": False}
    config = LOOP | {"train": train, "evaluate": {"fit_steps": 4, "explain": False}}
    Path("loop.yaml").write_text(json.dumps(config))
    first = turn(0.6).json["publish"]
    served, release = contents(Path("serving")), Path(first["release"])
    assert rl.load_policy(release / "model").model_id == first["model_id"] == release.name

    retry = turn(0.6)
    assert (retry.status, retry.json["publish"], retry.json["evaluate"]["skipped"]) == (0, first, True)
    backfill = turn(0.1, "2026-03-09")
    assert (backfill.status, backfill.json["evaluate"]["verdict"]) == (4, "better")
    assert "Its window ends on 2026-03-09" in backfill.err
    with locked(Location.of(release.parent)):
        assert "policy-releases" in turn(0.1).err
    with monkeypatch.context() as patch:
        patch.setattr(Location, "write", write)
        patch.setattr("timeloom.rl.serving.exporting.trace", lambda *_: SimpleNamespace(as_bytes=str.encode))
        assert "the disk is full" in turn(0.1).json["publish"]["error"]
    assert contents(Path("serving")) == served

    shutil.rmtree(release)  # As if the file had been exported by hand.
    worse = turn(1)
    assert (worse.status, worse.json["evaluate"]["difference"]["baseline"]) == (4, first["model_id"])
    assert worse.json["evaluate"]["difference"]["value"] == pytest.approx(0.5 - 0.7, abs=0.01)
    assert "has no release" in worse.json["monitor"]["unmonitored"]
    Path("serving/policy.onnx").write_bytes(b"cut short")
    assert turn(0.1).status == 3
    assert Path("serving/policy.onnx").read_bytes() == b"cut short"


@pytest.mark.parametrize(
    ("kind", "hold_on", "goes_on"), [("skew", None, 0), ("skew", [], 1), ("value", None, 1)]
)
def test_only_doubts_about_the_log_hold_training(kind, hold_on, goes_on, tmp_path, monkeypatch):
    def refuse(*_):
        raise rl.RefusedError("it is no better", {"published": False})

    monkeypatch.setattr(Turn, "monitor", lambda _: {"alerts": [{"kind": kind}]})
    monkeypatch.setattr(Turn, "publish", refuse)
    for stage in ("_prepare", "_train", "_evaluate"):
        monkeypatch.setattr(runner, stage, lambda *_: {})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rl.AlertError, match="it is no better" if goes_on else "Nothing was trained") as alert:
        jobs.run(LOOP, "out", loop={} if hold_on is None else {"hold_on": hold_on})
    assert ("publish" in alert.value.result) == goes_on


def test_missing_outcomes_hold_training(tmp_path, monkeypatch):
    problems = [{"check": "missing_outcomes", "message": "no outcomes on 2026-03-05"}]
    monkeypatch.setattr(runner, "join_stage", lambda *_: {"problems": problems})
    monkeypatch.chdir(tmp_path)
    join = {"decisions": "d", "key": "k", "time": "t", "snapshots": "s"}
    with pytest.raises(rl.AlertError, match=r"(?s)2026-03-05.*Nothing was trained") as alert:
        jobs.run({"loop": LOOP["loop"], "publish": LOOP["publish"], "join": join}, "out")
    assert list(alert.value.result) == ["loop", "join"]


def test_the_manual_shows_the_example(pytestconfig):
    example = (pytestconfig.rootpath / "examples/daily_loop.yaml").read_text().partition("\n")[2]
    assert f"```yaml\n{example}```" in (pytestconfig.rootpath / "docs/serve/loop.md").read_text()


@pytest.mark.parametrize(
    ("last", "given", "expected"),
    [
        ("2026-03-08", {}, None),
        ("2026-03-09", {}, {"from_ds": "2026-03-09", "served": False}),
        ("2026-03-11", {}, {"from_ds": "2026-03-09", "served": False}),
        ("2026-03-13", {}, {"from_ds": "2026-03-12"}),
        ("2026-03-31", {}, {"from_ds": "2026-03-25"}),
        ("2026-03-31", {"from_ds": "2026-03-29"}, {"from_ds": "2026-03-29"}),
    ],
)
def test_a_policy_answers_only_for_the_days_that_it_served(last, given, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "read_manifest", lambda *_: SimpleNamespace(ds_range=("2026-03-01", last)))
    monkeypatch.setattr(rl, "monitor", lambda *_, overwrite, seed, report, **days: {"days": days})
    config, folder = load_config(LOOP, {"monitor": given}), Location.of(tmp_path)
    days = {"from_ds": "2026-03-04", "to_ds": "2026-03-10", "learned_to": "2026-03-08"}
    manifest = ReleaseManifest(model_id="a", replaced=None, **days)
    turn = Turn(config, config.loop, RunFolders.under(folder), None, "a", Release(folder, manifest), None)
    assert turn.monitor().get("days") == expected
