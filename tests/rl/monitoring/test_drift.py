"""Which features `monitor` names, on later datasets that were prepared on their own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from timeloom import rl
from timeloom.pipeline import DataError
from timeloom.pipeline.formats.dataset import Actions
from timeloom.pipeline.formats.feature import Feature
from timeloom.pipeline.formats.identifiers import feature_id

USERS, EACH = 120, 8
ROWS = USERS * EACH
STORED = Path(__file__).parents[2] / "stored" / "v1"


def week(seed, rows=ROWS):
    """Features that are fixed for a user or fresh, with heavy tails, rare categories and missing values."""
    random = np.random.default_rng(seed)

    def fixed(values):
        return values[: rows // EACH].repeat(EACH)

    return {
        "age": fixed(random.normal(40, 10, rows)),
        "spend": random.lognormal(0, 2, rows) * (random.random(rows) < 0.1),
        "visits": random.poisson(2, rows).astype(float),
        "plan": fixed(random.choice(["free", "pro", "team"], rows, p=[0.6, 0.38, 0.02])),
        "city": np.char.add("c", random.zipf(1.3, rows).astype(str)),
        "tier": random.choice([1.0, 2.0, 7.0], rows),
        "joined": fixed(1.7e9 + random.integers(0, 3000, rows)),
        "sparse": np.where(random.random(rows) < 0.5, random.normal(size=rows), np.nan),
    }


@pytest.fixture(scope="module")
def log(make_log):
    def build(features, **options):
        rows = len(next(iter(features.values())))
        return make_log(features, {"unit": (np.arange(rows) // EACH).astype(str)}, **options)

    return build


@pytest.fixture(scope="module")
def models(log, make_model):
    training = log(week(0))
    return {"data": training, True: make_model(training), False: make_model(training, has_reference=False)}


def named(data, model, **settings):
    return {
        (each["feature"], each["kind"]) for each in rl.monitor(data, model, served=False, **settings)["drift"]
    }


@pytest.mark.parametrize("seed", range(1, 7))
def test_nothing_is_named_in_an_unchanged_week_whatever_its_order_of_features(log, models, seed):
    data = log(dict(reversed(week(seed).items())))
    assert named(data, models[True]) == named(data, models[False]) == set()


def third_missing(values):
    return np.where(np.arange(len(values)) % 3 == 0, np.nan, values)


FAULTS = {
    "a larger unit": ("age", "unit", lambda age: age / 12, True),
    "a unit of a feature that is mostly 0": ("spend", "unit", lambda spend: spend * 1000, False),
    "a unit of a count": ("visits", "unit", lambda visits: visits / 100, False),
    "a unit in half the rows": (
        "age",
        "distribution",
        lambda age: age * (1 + 11 * (np.arange(ROWS) % 2)),
        True,
    ),
    "an offset's unit": ("joined", "unit", lambda joined: joined * 1000, True),
    "a renamed category": ("plan", "categories", lambda plan: np.where(plan == "pro", "Pro", plan), True),
    "one of many renamed": ("city", "categories", lambda city: np.where(city == "c2", "C2", city), True),
    "all ids respelt": (
        "city",
        "categories",
        lambda city: np.char.add(city, np.arange(ROWS).astype(str)),
        True,
    ),
    "a renumbered code": ("tier", "categories", lambda tier: np.where(tier == 7, 3, tier), True),
    "a third missing": ("age", "missing", third_missing, True),
    "a third of a sparse one missing": ("sparse", "missing", third_missing, False),
    "missing as 0": ("sparse", "missing", np.nan_to_num, False),
    "text for numbers": ("age", "type", lambda age: np.where(age > 40, "old", "young"), True),
    "numbers for text": ("plan", "type", lambda plan: (plan == "pro") * 1.0, True),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_no_other_feature(log, models, fault):
    name, kind, change, shows_in_manifest = FAULTS[fault]
    features = week(10)
    data = log(features | {name: change(features[name])})

    found = named(data, models[True])

    assert (name, kind) in found
    assert {feature for feature, _ in found} == {name}
    assert not shows_in_manifest or named(data, models[False]) == {
        (name, kind.replace("unit", "distribution"))
    }


def test_it_says_how_much_moved_and_how(log, models):
    features = week(11)
    plan = np.where(features["plan"] == "pro", "premium", features["plan"])
    changed = features | {
        "age": features["age"] * 100,
        "plan": plan,
        "visits": third_missing(features["visits"]),
    }
    result = rl.monitor(log(changed), models[True], served=False, ignore="vis*")

    drift = {each["feature"]: each for each in result["drift"]}
    assert drift["age"]["size"] == 1
    assert float(drift["age"]["message"].partition("about ")[2].split()[0]) == pytest.approx(100, rel=0.1)
    assert drift["plan"]["size"] == pytest.approx(
        max((plan == "premium").mean(), (week(0)["plan"] == "pro").mean())
    )
    assert {'"pro"', '"premium"'} <= set(drift["plan"]["message"].split())
    assert drift["visits"]["size"] == pytest.approx(1 / 3)
    assert drift["visits"]["excused"] == "ignored"
    assert {each["name"] for each in result["alerts"]} == {"age", "plan"}


def test_features_may_be_gone_or_new_and_numbers_may_come_as_text(log, models):
    features = week(12)
    features |= {"fresh": features.pop("age"), "tier": features["tier"].astype(int).astype(str)}
    data = log(features)

    assert named(data, models[True]) == named(data, models[False]) == {("age", "absent")}
    assert rl.monitor(data, models[True], served=False)["unused_features"] == ["fresh"]
    with pytest.raises(DataError, match=r"the model's features are age, .* and these are other"):
        rl.monitor(log({"other": features["fresh"]}), models[True])


def test_a_large_log_is_not_alarmed_by_a_small_change_but_names_a_rare_new_name(make_log, make_model):
    def draw(seed, shift, rare):
        random = np.random.default_rng(seed)
        return make_log(
            {"a": random.normal(shift, 1, 12_000), "b": random.choice(["x", rare], 12_000, p=[0.996, 0.004])}
        )

    model, data = make_model(draw(0, 0, "old")), draw(1, 0.15, "new")
    assert named(data, model) == {("b", "categories")}
    assert named(data, model, min_drift=0.03) == {("a", "distribution"), ("b", "categories")}


def test_rows_count_by_their_sample_weight(make_log, make_model):
    flags = (np.arange(1000) % 10 == 0) * 1.0
    model, half = make_model(make_log({"flag": flags})), (np.arange(1000) % 2) * 1.0
    assert (
        named(make_log({"flag": half}, {"sample_weight": 9 - 8 * half}, has_sample_weights=True), model)
        == set()
    )
    assert named(make_log({"flag": half}), model) == {("flag", "distribution")}


def test_the_feature_that_the_policy_reads_comes_first_although_it_is_gone(make_log, rule):
    features, columns = rule.draw()
    result = rl.monitor(make_log({"y": features["y"] * 100}, columns), rule.model, served=False)

    x, y = result["drift"]
    assert (x["feature"], y["feature"], y["importance"]) == ("x", "y", 0)
    assert x["importance"] == pytest.approx(0.5 * 0.7, abs=0.04)  # Half the choices turn, but for epsilon.


def test_what_the_actions_or_the_step_move_raises_no_alert_unless_it_breaks(make_log, make_model):
    def play(seed, share, steps, change=lambda features: features):
        random = np.random.default_rng(seed)
        sent = random.random((200, steps + 1)) < share
        fatigue = np.zeros(sent.shape)
        for step in range(steps):
            fatigue[:, step + 1] = (fatigue[:, step] + 2 * sent[:, step] - 1).clip(0, 3)
        step = np.tile(np.arange(steps + 1.0), (200, 1))
        values = change({"fatigue": fatigue, "step": step, "news": random.normal(size=sent.shape)})
        now, after = (
            {name: each[:, part].ravel() for name, each in values.items()} for part in (np.s_[:-1], np.s_[1:])
        )
        columns = {
            "mdp_id": np.arange(200).repeat(steps),
            "sequence_number": now["step"].astype(int),
            "action": sent[:, :-1].ravel() * 1,
        }
        return make_log(now, columns | {"terminal": now["step"] == steps - 1}, following=after)

    def alerts(data):
        return {each["feature"]: each["alert"] for each in rl.monitor(data, model, served=False)["drift"]}

    model = make_model(play(0, 0.6, 10))
    assert alerts(play(1, 0.1, 5)) == {"fatigue": False, "step": False}
    broken = play(1, 0.6, 10, lambda own: own | {"fatigue": own["fatigue"] / 10, "news": own["news"] + 0.7})
    assert alerts(broken) == {"fatigue": True, "news": True}


def test_lists_of_ids_and_candidates_are_watched_too(make_log, make_model):
    def draw(seed, first_id=0, length=3, scale=1, price=1):
        random = np.random.default_rng(seed)
        sizes = {"list_length": 4, "embedding_size": 2, "vocabulary": range(50)}
        lists = [
            Feature(id=feature_id(n), name=n, type=t, **sizes)
            for n, t in (("seen", "id_list"), ("liked", "id_score_list"))
        ]
        ids = random.integers(0, 50, (400, length + 2)) + first_id * (np.arange(length + 2) < length)
        scores = np.column_stack([np.ones((400, length)), scale * random.random((400, 2))])
        candidates = price * random.lognormal(size=(400, 3))
        columns = {
            "id_counts": [[length, 2]] * 400,
            "ids": ids,
            "id_scores": scores,
            "candidates": candidates,
            "action": candidates[:, :1],
        }
        actions = Actions(kind="parametric", features=[Feature(id=1, name="price", type="untouched")])
        return make_log({"x": random.normal(size=400)}, columns, lists=lists, actions=actions)

    model = make_model(draw(0), algorithm="parametric_dqn")
    assert named(draw(1), model) == set()
    assert named(draw(1, length=0), model) == {("seen", "missing")}
    assert named(draw(1, length=1), model) == {("seen", "distribution")}
    everything = {("seen", "categories"), ("liked", "unit"), ("price", "unit")}
    assert named(draw(1, first_id=1000, scale=100, price=100), model) == everything


def test_training_data_stands_in_for_stored_statistics(log, models):
    features = week(13)
    data = log(features | {"spend": features["spend"] * 1000})
    assert named(data, models[False], training_data=models["data"]) == {("spend", "unit")}


def test_damaged_statistics_are_refused_by_name(models, tmp_path):
    (file,) = shutil.copytree(models[True], tmp_path / "model").glob("reference-*")
    content = bytearray(file.read_bytes())
    content[-100] ^= 1
    file.write_bytes(content)
    with pytest.raises(DataError, match=f"the model is damaged: .*{file.name}"):
        rl.monitor(models["data"], tmp_path / "model")


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ("discrete", "visits"),
        ("parametric", "parametric"),
        ("continuous", "continuous"),
        ("slateq", "slates"),
    ],
)
def test_released_models_find_their_own_data_unchanged_and_a_lost_feature(model, data, tmp_path):
    model, data = STORED / "models" / model, shutil.copytree(STORED / "datasets" / data, tmp_path / "data")
    result = rl.monitor(data, model)
    assert (result["drift"], result["reference"]) == ([], "manifest")
    assert result["model_id"] == json.loads((model / "manifest.json").read_text())["model_id"]

    manifest = json.loads((data / "manifest.json").read_text())
    name = manifest["features"][0]["name"]
    manifest["features"][0] |= {"id": 987, "name": "other"}
    (data / "manifest.json").write_text(json.dumps(manifest))
    assert named(data, model) == {(name, "absent")}


def test_a_released_manifest_cannot_judge_missing_values_and_says_so(log, models, tmp_path):
    manifest = json.loads(
        (model := shutil.copytree(models[False], tmp_path / "model")).joinpath("manifest.json").read_text()
    )
    (model / "manifest.json").write_text(json.dumps(manifest | {"format_version": 1}))
    features = week(14)
    result = rl.monitor(log(features | {"age": third_missing(features["age"])}), model, served=False)
    assert result["alerts"] == []
    assert "as often missing in training: age (33%), sparse" in result["notes"][1]


def test_a_heavy_users_rare_category_does_not_make_other_rare_ones_look_gone(make_log, make_model):
    common = np.arange(3000) % 100
    before = np.concatenate([common, np.arange(100, 600), np.full(60, 600)])
    users = {"unit": np.arange(len(before)).clip(max=3500).astype(str)}
    model = make_model(make_log({"city": np.char.add("c", before.astype(str))}, users))
    later = np.char.add("c", np.append(common, np.arange(100, 600)).astype(str))
    assert named(make_log({"city": later}, {"unit": (np.arange(3500) // 5).astype(str)}), model) == set()


def test_a_steered_feature_that_becomes_constant_alerts_unless_the_actions_explain_it(make_log, make_model):
    def play(seed, shares, kept=1):
        """Emails raise both features. The first falls back to 0, and the second also moves by itself."""
        random = np.random.default_rng(seed)
        action = random.choice(3, (200, 10), p=shares)
        sent, spend = np.zeros((2, 200, 11))
        sent[:, 1:] = action == 0
        spend[:, 1:] = random.poisson(0.5 + (action == 0))
        now, after = (
            {"sent": kept * sent[:, part].ravel(), "spend": kept * spend[:, part].ravel()}
            for part in (np.s_[:-1], np.s_[1:])
        )
        steps = np.tile(np.arange(10), 200)
        columns = {"mdp_id": np.arange(200).repeat(10), "sequence_number": steps, "terminal": steps == 9}
        return make_log(now, columns | {"action": action.ravel()}, following=after)

    def alerts(*how):
        return {
            each["feature"]: each["alert"] for each in rl.monitor(play(*how), model, served=False)["drift"]
        }

    model = make_model(play(0, [0.6, 0.2, 0.2]))
    assert alerts(1, [0.6, 0.2, 0.2], 0) == alerts(1, [0.03, 0.97, 0], 0) == {"sent": True, "spend": True}
    assert alerts(1, [0, 0.5, 0.5]) == alerts(1, [0.03, 0.97, 0]) == {"sent": False, "spend": False}
    assert alerts(1, [0, 1, 0], 0) == {"sent": False, "spend": True}


def test_a_common_category_of_few_users_is_seen_renamed_beside_a_long_tail(log, make_model):
    def cities(common, first):
        return {
            "city": np.char.add("c", np.append([common] * 7, first + np.arange(64)).astype(str)).repeat(EACH)
        }

    model = make_model(log(cities(0, 10)))
    assert named(log(cities(0, 40)), model) == set()
    assert named(log(cities(1, 40)), model) == {("city", "categories")}
