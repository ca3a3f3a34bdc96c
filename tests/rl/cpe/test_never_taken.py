"""The logger never sends to some users, whom only an entry of a list or a sparse feature marks.

Sending pays 0.5 to the others. It would cost 20 for them, which no row can show.
"""

import numpy as np
import pyarrow.parquet as pq
import pytest

from timeloom.pipeline.formats.dataset import Actions, Dataset
from timeloom.pipeline.formats.feature import Feature
from timeloom.pipeline.formats.identifiers import SPARSE_ID, SPARSE_NAME
from timeloom.rl import evaluate, train
from timeloom.rl.cpe.data.row_sets import TRAIN
from timeloom.rl.cpe.nuisance.never_taken import find_never_taken

ROWS, NAMES = 4000, ("none", "send", "call")
QUICK = {"fit_steps": 30, "fit_width": 8, "explain": False}
FEATURES = [
    Feature(id=1000, name="age", type="continuous"),
    Feature(id=1001, name="seen", type="id_list", vocabulary=[7], list_length=1, embedding_size=2),
    Feature(
        id=SPARSE_ID,
        name=SPARSE_NAME,
        type="sparse",
        vocabulary=[7],
        centres=[0],
        scales=[1],
        list_length=1,
        embedding_size=2,
    ),
]


def states(random):
    """Each row has one of 25 ids in the list, and one of 12 sparse features with a value of 0 to 3."""
    ids = np.column_stack([random.integers(25, size=ROWS), random.integers(12, size=ROWS)])
    values = np.column_stack([np.ones(ROWS), random.integers(4, size=ROWS)])
    counts = np.ones((ROWS, 2), int)
    return {"state": random.normal(size=(ROWS, 1)), "id_counts": counts, "ids": ids, "id_scores": values}


def log(make_dataset, is_marked, chance=0.0):
    """A dataset, and its marked rows. They are sent to with this `chance`."""
    columns = states(random := np.random.default_rng(0))
    marked = is_marked(*columns["ids"].T, columns["id_scores"][:, 1])
    logger = np.where(marked[:, None], [0.5 - chance, chance, 0.5], 1 / 3)
    action = (random.random((ROWS, 1)) > logger.cumsum(1)).sum(1)
    columns |= {
        "action": action,
        "action_probability": logger[np.arange(ROWS), action],
        "reward": 0.5 * (action == 1) + 0.3 * random.normal(size=ROWS),
    }
    actions = Actions(kind="discrete", names=NAMES)
    return make_dataset(columns, actions=actions, splits=["train", "eval"], features=FEATURES), marked


MARKS = {
    "an id in the list": lambda seen, feature, value: seen == 7,
    "a feature's presence": lambda seen, feature, value: feature == 7,
    "its high values": lambda seen, feature, value: (feature == 7) & (value >= 2),
    "its lowest value": lambda seen, feature, value: (feature == 7) & (value == 0),
}


@pytest.mark.parametrize("is_marked", MARKS.values(), ids=MARKS)
def test_just_the_marked_rows_and_the_one_action_are_ruled_out(make_dataset, is_marked):
    folder, marked = log(make_dataset, is_marked)
    dataset = Dataset.open(folder)
    found = find_never_taken(dataset, TRAIN)(pq.read_table(dataset.files("train")[0].path))
    assert found.tolist() == [[False, each, False] for each in marked]


@pytest.mark.parametrize(
    ("is_marked", "chance"),
    [
        (lambda seen, feature, value: feature == 7, 0.02),
        (lambda seen, feature, value: (feature == 7) & (value == 0) & (seen == 7), 0),
    ],
    ids=["seldom taken", "too few rows to tell"],
)
def test_nothing_is_ruled_out_without_evidence(make_dataset, is_marked, chance):
    assert find_never_taken(Dataset.open(log(make_dataset, is_marked, chance)[0]), TRAIN) is None


def test_a_policy_that_takes_such_an_action_gets_no_verdict(make_dataset):
    data, marked = log(make_dataset, MARKS["its high values"])

    sending, calling = (evaluate(data, f"constant:{action}", **QUICK) for action in ("send", "call"))

    assert sending["verdict"] == "inconclusive"
    assert sending["diagnostics"]["unsupported_episodes"] == pytest.approx(marked.mean())
    assert (calling["verdict"], calling["diagnostics"]["unsupported_episodes"]) == ("worse", 0)


def test_candidates_that_sparse_features_may_rule_out_get_no_verdict(make_dataset, tmp_path):
    columns = states(random := np.random.default_rng(1))
    offer = random.integers(2, size=(ROWS, 1)).astype(float)
    columns |= {
        "action": offer,
        "candidates": [[0.0, 1.0]] * ROWS,
        "action_probability": np.full(ROWS, 0.5),
        "reward": offer[:, 0] + 0.3 * random.normal(size=ROWS),
    }
    data = make_dataset(columns, splits=["train", "eval"], features=FEATURES)
    train(data, model := tmp_path / "model", algorithm="parametric_dqn", steps=100, cpe=False)

    report, trusted = (
        evaluate(data, model, trust_dense_state=trust, trust_holdout=True, **QUICK) for trust in (False, True)
    )

    assert (report["verdict"], trusted["verdict"]) == ("inconclusive", "better")
    assert "do not read the sparse features" in report["reasons"][1]
