"""The manual's examples run. Each page's `console` and `python` blocks go in order, in an empty folder.

A console block must print what it shows, where "..." stands for any text. A Python block whose first line is
a comment with a file's name is saved under that name. test_manual.py checks the blocks that do not run.
"""

import inspect
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from timeloom import rl
from timeloom.jobs.cli.main import execute
from timeloom.pipeline.formats.dataset import Actions, Slates
from timeloom.pipeline.formats.feature import Feature
from timeloom.rl import algorithms
from timeloom.rl.algorithms.registry import ALGORITHMS
from timeloom.rl.cpe import estimators
from timeloom.rl.cpe.estimators import registry
from timeloom.rl.models.files import load_model

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
USES_SPARK = r"\$ timeloom (run|validate|timeline|prepare|predict|redistribute) |pipeline\.spark|jobs\.run\("
BRIEFLY = {"train": {"steps": 20}, "train_online": {"steps": 20}, "evaluate": {"fit_steps": 20}}
"""In place of the defaults. A size that a page states is kept."""


def blocks(page, languages="console|python"):
    return re.findall(rf"^```({languages})\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def run_console(block, capsys):
    for part in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        line, *shown = part.splitlines()
        program, *words = shlex.split(line)
        if program == "timeloom":
            status, printed = execute(words), "".join(capsys.readouterr())
        else:
            done = subprocess.run([sys.executable, "-m", program, *words], capture_output=True, text=True)
            status, printed = done.returncode, done.stdout + done.stderr
        assert status in ((3, 4) if shown and shown[0].startswith("error") else (0,)), f"{line}\n{printed}"
        for expected in shown:
            assert re.search(".*".join(map(re.escape, expected.split("..."))), printed), f"{line}\n{printed}"


def run_python(block, names):
    if named := re.match(r"# ([\w/]+\.py)\n", block):
        Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
        Path(named[1]).write_text(block)
    else:
        exec(block, names)


@pytest.fixture
def run_page(request, tmp_path, monkeypatch, capsys):
    """A fixture `given_PAGE` makes what the page takes for granted, and returns the names that it uses."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    for name, sizes in BRIEFLY.items():
        monkeypatch.setattr(rl, name, partial(getattr(rl, name), **sizes))

    def run(page):
        given = f"given_{page.replace('-', '_')}"
        names = {"__name__": "manual"} | ((given in globals() and request.getfixturevalue(given)) or {})
        for language, block in blocks(page):
            if language == "console":
                run_console(block, capsys)
            else:
                run_python(block, names)

    return run


def needs_spark(page):
    return any(re.search(USES_SPARK, block) for _, block in blocks(page))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and not needs_spark(page)])
def test_the_examples_run(page, run_page):
    run_page(page)


@pytest.mark.parametrize("page", [page for page in PAGES if needs_spark(page)])
def test_the_examples_run_on_spark(page, run_page, default_spark):
    run_page(page)


def test_the_added_algorithm_reaches_the_exact_values(run_page, make_dataset):
    """In the one state, action 0 pays 1 and stays, and action 1 pays 2 and ends the episode."""
    run_page("architecture")
    rows = {"state": [[1.0], [1.0]], "action": [0, 1], "reward": [1.0, 2.0], "terminal": [False, True]}
    settings = {"gamma": 0.5, "softness": 2, "reward_scale": 1, "target_rate": 0.3, "learning_rate": 0.01}
    rl.train(make_dataset(rows), "exact", algorithm="soft_q", steps=200, batch_size=2, **settings)
    # Q = 1 + ln(exp(Q / 2) + e) is a quadratic equation in exp(Q / 2).
    staying = 2 * np.log(np.e * (1 + np.sqrt(5)) / 2)
    np.testing.assert_allclose(load_model("exact").model.scores(torch.ones(1, 1)), [[staying, 2]], atol=0.02)


def test_the_added_estimator_clips_the_weights(given_architecture):
    """Half of the episodes have a weight of 20 and earn 1, and the others a weight of 0."""
    rows = {"mdp_id": range(40), "sequence_number": 0, "reward": 1.0, "action_probability": 0.05}
    scores = pd.DataFrame(rows | {"target_probability": [1.0, 0.0] * 20})
    estimates = rl.evaluate_scores(scores, gamma=1)["estimates"]
    assert [estimates[name]["value"] for name in ("pdis", "clipped_pdis")] == pytest.approx([10, 5])


def test_the_added_check_is_reported(spark, monkeypatch):
    from timeloom.pipeline.spark import validate
    from timeloom.pipeline.spark.audit import audit
    from timeloom.pipeline.spark.checks import flagging, warnings

    added = eval(f"({added_lines()[2]})", vars(warnings))
    for module in (audit, flagging):
        monkeypatch.setattr(module, "CHECKS", (*module.CHECKS, *added))
    log = spark.sql("SELECT id f_age, string(id % 2) action, double(id - 2) reward FROM range(6)")
    (problem,) = validate(log, bandit=True, features=["f_age"])["problems"]
    assert (problem["check"], problem["severity"], problem["rows"]) == ("negative_reward", "warning", 2)


@pytest.fixture
def given_architecture(run_page, monkeypatch):
    """The page's files join their packages, and its lines the registries."""
    Path("tests").symlink_to(ROOT / "tests")
    for _, block in blocks("architecture", "python"):
        run_python(block, {})
    for package, folder in ((algorithms, "rl/algorithms"), (estimators, "rl/cpe/estimators")):
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(Path(folder).resolve())])
    algorithm, estimator, _ = added_lines()
    ((name, classes),) = eval(f"{{{algorithm}}}").items()
    monkeypatch.setitem(ALGORITHMS, name, classes)
    edited = {"__package__": estimators.__name__}
    exec(inspect.getsource(registry).replace("MODULES = (\n", f"MODULES = (\n{estimator}"), edited)
    for each in edited["ESTIMATORS"].items():
        monkeypatch.setitem(registry.ESTIMATORS, *each)
    yield
    sys.modules.pop(f"{algorithms.__name__}.{name}", None)
    sys.modules.pop(f"{estimators.__name__}.{edited['MODULES'][0]}")


def added_lines():
    return [re.sub(r"(?m)^\+", "", block) for _, block in blocks("architecture", "diff")]


@pytest.fixture
def given_walkthrough(spark, run_page, monkeypatch):
    monkeypatch.setattr(rl, "train", rl.train.func)  # The page is about the default, which `steps` turns off.
    Path("data").symlink_to(ROOT / "data")
    yield
    spark.sql("DROP TABLE IF EXISTS default.notifications")


@pytest.fixture
def given_cluster(spark):
    rows = (
        "SELECT string(id div 2) user_id, id decided_at, 'FR' country, sin(id) f_mood, "
        "string(id % 3) action, if(id = 7, NULL, cos(id)) reward FROM range(100)"
    )
    spark.sql(rows).createOrReplaceTempView("decisions")
    yield {"spark": spark}
    spark.catalog.dropTempView("decisions")


@pytest.fixture
def given_join(spark, tmp_path):
    """Three daily sends of one item to one user. Only the first has had its two days."""
    tables = {
        "sends": "1 user_id, 'a' item_id, timestamp_seconds(1772366400 + id * 86400) sent_at",
        "orders": "1 user_id, id order_id, 5 amount, timestamp_seconds(1772370000 + id * 86400) ordered_at",
        "user_features": "1 user_id, id f_visits, string(date '2026-02-28' + int(id)) ds",
        "items": "'a' sku, 10 + id price, string(date '2026-02-28' + int(id)) ds",
    }
    spark.sql(f"CREATE DATABASE lake LOCATION '{tmp_path / 'lake'}'")
    for name, columns in tables.items():
        spark.sql(f"CREATE TABLE lake.{name} USING parquet AS SELECT {columns} FROM range(3)")
    opt_outs = "SELECT 1 user_id, timestamp_seconds(1772370000 + id * 86400) ts FROM range(3)"
    spark.sql(opt_outs).write.parquet(str(tmp_path / "logs/opt_outs"))
    yield
    spark.sql("DROP DATABASE lake CASCADE")
    log = pd.read_parquet(tmp_path / "log", columns=["amount", "opted_out", "f_visits", "f_item_price"])
    assert log.to_numpy().tolist() == [[5, 1, 0, 10]]


@pytest.fixture
def messages(make_dataset):
    """Writes a dataset of the decision whether to send an email."""
    random, rows = np.random.default_rng(0), 60
    state = np.column_stack([random.uniform(18, 70, rows), np.arange(rows) % 2])
    columns = {"state": state, "action": random.integers(2, size=rows), "reward": random.random(rows)}
    features = [
        Feature(id=0, name="age", type="continuous", mean=44, stddev=15),
        Feature(id=1, name="device", type="enum", codes=(0, 1), categories={"phone": 0, "tablet": 1}),
    ]
    return lambda folder: make_dataset(
        columns | {"action_probability": np.full(rows, 0.5)},
        actions=Actions(kind="discrete", names=("email", "none")),
        features=features,
        splits=("train", "eval"),
        folder=Path(folder),
    )


@pytest.fixture
def given_features(messages):
    messages("dataset")


@pytest.fixture
def given_evaluate(messages):
    rl.train(messages("run/dataset"), "run/model")
    return {"pandas_or_arrow_table": pd.read_csv(ROOT / "tests/rl/cpe/tables/ragged.csv")}


@pytest.fixture
def given_policy_file(messages):
    rl.train(messages("dataset"), "model")
    rl.export("model", "policy.onnx")


@pytest.fixture
def given_serving(given_policy_file):
    return {"send": print, "log": print}


@pytest.fixture
def given_slateq(make_dataset):
    """Random slates, shaped as the recommender's: 3 of 10 candidates with 8 features, and 6 of the user."""
    random, rows = np.random.default_rng(0), 20
    items = [Feature(id=index, name=str(index), type="untouched") for index in range(8)]
    shape = Slates(size=3, most_candidates=10, columns=("position_rewards",))
    columns = {
        "state": random.random((rows, 6)),
        "candidates": random.random((rows, 10 * 8)),
        "action": random.random((rows, 10)).argsort()[:, :3],
        "position_rewards": (earned := random.random((rows, 3))),
        "reward": earned.sum(1),
        "action_probability": np.full(rows, 0.01),
    }
    dataset = make_dataset(columns, actions=Actions(kind="slate", features=items, slates=shape))
    rl.train(dataset, "model", algorithm="slateq")


@pytest.fixture
def given_models(make_dataset):
    random = np.random.default_rng(0)
    steps = {"state": random.random((30, 3)), "action": np.arange(30) % 3, "reward": random.random(30)}
    steps |= {"mdp_id": np.arange(30) // 5, "sequence_number": np.arange(30) % 5}
    actions = Actions(kind="discrete", names=("email", "push", "sms"))
    dataset = make_dataset(steps | {"terminal": steps["sequence_number"] == 4}, actions=actions)
    rl.train(dataset, "reward_model", algorithm="reward")
    rl.train(dataset, "world", algorithm="mdn_rnn")
