"""What `effect_net` learns. The contract tests cover the rest."""

import numpy as np
import pytest
import torch

from timeloom.pipeline.features.id_slots import append_id_slots
from timeloom.pipeline.formats.feature import Feature
from timeloom.rl import load_policy, train
from timeloom.rl.algorithms.effects.calibration import Calibration
from timeloom.rl.models.files import load_model
from timeloom.rl.models.runtime import open_session
from timeloom.rl.serving.settings import ONNX
from timeloom.rl.serving.tracing import trace

QUICK = {"algorithm": "effect_net", "steps": 200, "batch_size": 128, "learning_rate": 0.02, "units": 4}


def choices(model, states):
    return load_policy(model)(states).argmax(axis=1).tolist()


def test_it_measures_a_later_cost_under_a_fixed_reward(make_dataset, tmp_path):
    """Action 1 earns 1. At the first of two steps, it also costs the second 2."""
    random, step = np.random.default_rng(0), np.arange(4_000) % 2
    action = 1 * (random.random(4_000) < 0.7)
    tired = np.roll(action, 1) * step
    state = np.column_stack([step, tired])
    log = {"mdp_id": np.arange(4_000) // 2, "sequence_number": step, "terminal": step == 1, "action": action}
    log |= {"state": state, "next_state": np.roll(state, -1, axis=0), "reward": 3 + action - 2.0 * tired}
    train(make_dataset(log), tmp_path, gamma=1, caution=0, target_rate=0.2, **QUICK | {"steps": 400})
    scores = load_model(tmp_path).model.scores(torch.tensor([[0.0, 0], [1, 0]]))
    assert (scores[:, 1] - scores[:, 0]).tolist() == pytest.approx([-1, 1], abs=0.2)


def test_it_ranks_candidates(make_dataset, tmp_path):
    random = np.random.default_rng(0)
    state, offered = random.normal(size=(2_000, 2)), random.uniform(-1, 1, (2_000, 3, 2))
    worth, taken = state[:, :1] * offered[..., 0], (np.arange(2_000), random.integers(0, 3, 2_000))
    log = {"state": state, "action": offered[taken], "candidates": offered.reshape(2_000, -1)}
    train(make_dataset(log | {"reward": worth[taken] + state[:, 1]}), tmp_path, **QUICK)
    chosen = load_policy(tmp_path)(state, None, offered).argmax(axis=1)
    assert np.mean(chosen == worth.argmax(axis=1)) > 0.85


def test_held_out_rows_hand_noise_back_to_a_good_logger(device, make_dataset, tmp_path):
    random, rows = np.random.default_rng(0), 6_000
    state, explores = random.normal(size=(rows, 20)), random.random(rows) < 0.2
    best = state[:, 0] > 0
    log = {
        "state": state,
        "action": 1 * (best ^ explores),
        "reward": random.normal(size=rows) - 0.2 * explores,
    }
    data = make_dataset(log | {"action_probability": np.where(explores, 0.2, 0.8)})
    train(data, tmp_path, caution=0, device=device, **QUICK | {"batch_size": 512})
    model, state = load_model(tmp_path).model, torch.tensor(state).float()
    assert np.mean(model.scores(state).argmax(1).numpy() == best) > 0.92
    model.algorithm.calibration = Calibration()
    assert np.mean(model.scores(state).argmax(1).numpy() == best) < 0.88


def test_rare_clicks_under_a_lopsided_logger(make_dataset, tmp_path):
    random, rows = np.random.default_rng(0), 30_000
    segment, action = random.integers(0, 2, rows), 1 * (random.random(rows) < 0.1)
    clicked = random.random(rows) < np.where(segment == action, 0.06, 0.03)
    log = {"state": np.eye(2)[segment], "action": action, "reward": 1.0 * clicked}
    data = make_dataset(log | {"action_probability": np.where(action, 0.1, 0.9)})
    train(data, tmp_path, **QUICK | {"batch_size": 1_024})
    assert choices(tmp_path, np.eye(2)) == [0, 1]


def test_a_fixed_part_of_the_reward_changes_no_decision(make_dataset, tmp_path):
    random = np.random.default_rng(0)
    x, action = random.normal(size=(2_000, 1)), random.integers(0, 2, 2_000)
    log, reward = {"state": x, "action": action}, ((x[:, 0] > 0) == action) + random.normal(0, 0.3, 2_000)
    for offset in (0, 1_000):
        train(make_dataset(log | {"reward": offset + reward}), tmp_path / str(offset), **QUICK)
    plain, shifted = (np.array(choices(tmp_path / name, x)) for name in ("0", "1000"))
    assert np.mean(shifted == (x[:, 0] > 0)) > 0.98
    assert np.mean(shifted == plain) > 0.995


def test_it_needs_no_context_and_a_warm_start_finds_a_new_arm(make_dataset, tmp_path):
    """`prepare` gives a log without features a constant one."""

    def learn(name, pays, **settings):
        action = np.random.default_rng(0).integers(0, len(pays), 500)
        data = make_dataset({"state": np.ones((500, 1)), "action": action, "reward": np.array(pays)[action]})
        train(data, tmp_path / name, **QUICK | {"steps": 60} | settings)
        return choices(tmp_path / name, [[1]])

    assert learn("first", [-1, -1, -0.1, -1]) == [2]
    assert learn("second", [-1, -1, -0.1, -1, 1], warm_start=tmp_path / "first") == [4]


def test_it_learns_and_exports_an_effect_that_only_an_id_list_shows(make_dataset, tmp_path):
    """Action 1 pays where the item 3 is one of the two in the cart, and costs elsewhere."""
    random, rows = np.random.default_rng(0), 2_000
    cart = Feature(id=9, name="cart", type="id_list", vocabulary=range(1, 7), list_length=2, embedding_size=4)
    features = [Feature(id=0, name="0", type="untouched"), cart]
    ids = random.permuted(np.tile(np.arange(1, 7), (rows, 1)), axis=1)[:, :2]
    state, action = random.normal(size=(rows, 1)).astype("f4"), 1 * (random.random(rows) < 0.3)
    counts, ones, pays = np.full((rows, 1), 2), np.ones((rows, 2), "f4"), (ids == 3).any(axis=1)
    log = {"state": state, "id_counts": counts, "ids": ids, "id_scores": ones, "action": action}
    log |= {"reward": action * (pays - 0.5) + random.normal(0, 0.5, rows)}
    train(make_dataset(log, features=features), tmp_path, **QUICK)

    inputs = {"features": state, "allowed": np.ones((rows, 2), bool), "id_lengths": counts[:, 0]}
    inputs |= {"id_keys": np.full(2 * rows, 9), "id_values": ids.ravel()}
    (scores,) = open_session(trace(load_model(tmp_path)).as_bytes(ONNX), "the export").run(["scores"], inputs)
    assert np.mean(scores.argmax(axis=1) == pays) > 0.98
    slots = torch.tensor(append_id_slots(state, counts, ids.ravel(), ones.ravel(), features))
    np.testing.assert_allclose(scores, load_model(tmp_path).model.scores(slots), atol=1e-5)
