"""Slates from the predictor and from Spark. Their probabilities are held against how often they come."""

import json
from collections import Counter
from itertools import permutations

import numpy as np
import pyarrow.parquet as pq
import pytest

from timeloom.jobs import predict
from timeloom.pipeline import DataError, UsageError
from timeloom.pipeline.spark import validate
from timeloom.rl import Predictor

STATE = {"age": 31.5, "plan": "café"}
ITEMS = [{"price": 1.0, "colour": "red"}, {"price": 5, "colour": "blue"}, {"price": -3}]
OFFER = {"candidates": ITEMS, "candidate_values": [0.5, -1, 2]}


@pytest.mark.parametrize("algorithm", ["slateq", "seq2slate"])
def test_slates_come_as_often_as_their_probabilities_say(export_case, algorithm):
    predictor = Predictor(export_case(algorithm, "slate")[1], seed=0)
    decisions = [predictor.decide({"age": 31.5}, **OFFER) for _ in range(1500)]
    counts = Counter(tuple(each.log_row["slate"]) for each in decisions)
    stated = {tuple(each.log_row["slate"]): each.probability for each in decisions}
    assert stated.keys() == set(permutations(range(3), 2))
    assert sum(stated.values()) == pytest.approx(1)
    assert {slate: count / 1500 for slate, count in counts.items()} == pytest.approx(stated, abs=0.04)
    assert decisions[0].action == [ITEMS[at] for at in decisions[0].log_row["slate"]]
    if algorithm == "slateq":
        assert max(stated.values()) == pytest.approx((0.7 + 0.3 / 3) * (0.7 + 0.3 / 2))
    assert len(predictor.decide({}, **OFFER, size=1).action) == 1
    assert predictor.decide({}, candidates=ITEMS[:1], candidate_values=np.ones(1))[:2] == (ITEMS[:1], 1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"candidate_values": None}, DataError, "was trained with"),
        ({"candidate_values": [1, 2]}, DataError, "3 finite numbers"),
        ({"candidate_values": [1, 2, np.nan]}, DataError, "3 finite numbers"),
        ({"size": 3}, DataError, "from 1 to 2"),
        ({"candidates": []}, DataError, "is empty"),
        ({"candidates": None}, UsageError, "needs `candidates`"),
    ],
)
def test_a_bad_request_is_refused(export_case, change, error, message):
    with pytest.raises(error, match=message):
        Predictor(export_case("slateq", "slate")[1]).decide({}, **OFFER | change)


def test_spark_reads_the_predictors_log_and_decides_as_it_does(spark, export_case, tmp_path):
    file, table = export_case("seq2slate", "slate")[1], tmp_path / "log.jsonl"
    predictor, offers = (
        Predictor(file, seed=0),
        [{name: each[:n] for name, each in OFFER.items()} for n in (1, 3)],
    )
    log = [
        predictor.decide(STATE, **offers[n % 2], mdp_id=n, sequence_number=0).log_row | {"reward": n % 3}
        for n in range(300)
    ]
    table.write_text("\n".join(map(json.dumps, log)))
    assert validate(table)["problems"] == []
    stated = {(len(row["candidates"]), *row["slate"]): row["action_probability"] for row in log}
    requests = [{key: row[key] for key in ("state_features", *OFFER)} for row in log]
    bad = [requests[1] | {"candidates": []}, requests[1] | {"candidate_values": [1]}]
    (table := tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, requests + bad)))

    result = predict(file, table, tmp_path / "out", on_bad_rows="quarantine")

    assert (result["rows"], result["quarantined_rows"]) == (300, 2)
    rows = pq.read_table(tmp_path / "out").to_pylist()
    found = {(len(row["candidates"]), *row["slate"]): row["action_probability"] for row in rows}
    assert found == pytest.approx(stated, abs=1e-6)
    for settings, message in (({"scores": True}, "does not take slates"), ({"slate_size": 3}, "at most 2")):
        with pytest.raises(UsageError, match=message):
            predict(file, table, tmp_path / "other", **settings)
