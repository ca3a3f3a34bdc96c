"""A policy of each kind decides through MLflow as it does through the predictor."""

import pandas as pd
import pytest

from timeloom.rl import Predictor
from timeloom.rl.serving.mlflow_model import save_mlflow_model

OFFERS = [{"price": 3.5, "colour": "red"}, {"price": 8, "colour": "blue"}, {"price": 1.0, "colour": "pink"}]
CASES = {
    ("dqn", "discrete"): {"possible_actions": ["push", "email"]},
    ("parametric_dqn", "parametric"): {"candidates": OFFERS},
    ("td3", "continuous"): {},
    ("slateq", "slate"): {"candidates": OFFERS, "candidate_values": [1.0, 2.0, 0.5]},
}
USERS = [
    {"age": 41, "7": 0.5, "plan": "café", "flag": True, "seen": [3, "shoe"], "liked": {"2": 0.5}},
    {"age": None, "7": -1.0, "plan": None, "spend": 12.5, "seen": [], "liked": None},
]


@pytest.mark.parametrize("case", CASES)
def test_a_logged_model_decides_as_the_predictor_does(case, export_case, tmp_path, monkeypatch):
    from mlflow import models, pyfunc

    file = export_case(*case)[1]
    save_mlflow_model(file.read_bytes(), tmp_path / "model", models.Model())
    predictor, options = Predictor(file, seed=5), CASES[case]
    users = [{name: each.get(name) for name in predictor.feature_names} for each in USERS * 5]
    arguments = {key.replace("possible_actions", "allowed"): value for key, value in options.items()}
    expected = [predictor.decide(each, **arguments) for each in users]

    monkeypatch.syspath_prepend(tmp_path)  # So that what loading adds to the path is undone.
    table = pd.DataFrame([each | options for each in users], index=range(10, 20))
    found = pyfunc.load_model(tmp_path / "model").predict(table, {"seed": 5})

    assert found["action"].to_list() == [each.action for each in expected]
    assert found["action_probability"].to_list() == [each.probability for each in expected]
    assert found.index.equals(table.index)
