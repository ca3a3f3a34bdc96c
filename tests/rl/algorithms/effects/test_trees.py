"""Small logs whose best policy is known."""

import numpy as np
import pytest
import torch

from timeloom.pipeline import UsageError
from timeloom.pipeline.formats.feature import Feature
from timeloom.rl import load_policy, train, train_online
from timeloom.rl.models.files import load_model
from timeloom.rl.models.runtime import open_session
from timeloom.rl.serving.settings import ONNX
from timeloom.rl.serving.tracing import trace

TREES = {"algorithm": "effect_trees"}
FEATURES = [
    Feature(id=0, name="x", type="continuous", missing_share=0.2),
    Feature(id=1, name="plan", type="enum", codes=(5, 6, 7), categories={"a": 5, "b": 6, "c": 7}),
]


@pytest.fixture
def learn(make_dataset, tmp_path_factory):
    def run(columns, features=None, **settings):
        data = make_dataset(columns, **{"features": features} if features else {})
        train(data, folder := tmp_path_factory.mktemp("model"), **TREES | settings)
        return folder

    return run


def choices(model, *inputs):
    return load_policy(model)(*inputs).argmax(axis=1).tolist()


def episodes(count, length):
    step = np.arange(count * length) % length
    return {"mdp_id": np.arange(len(step)) // length, "sequence_number": step, "terminal": step == length - 1}


def test_it_reads_text_and_missing_values_under_a_fixed_reward(learn):
    random, rows = np.random.default_rng(0), 3_000
    x, plan = random.normal(size=rows).round(1), random.choice([5.0, 6.0, 7.0], rows)
    x[random.random(rows) < 0.2] = np.nan
    best, action = np.where(np.isnan(x), 2, (x > 0) & (plan != 6)), random.integers(0, 3, rows)
    state, reward = np.column_stack([x, plan]), 1000 + (action == best) + random.normal(0, 0.3, rows)
    model = learn({"state": state, "action": action, "reward": reward}, FEATURES)
    assert np.mean(choices(model, state) == best) > 0.97


def test_it_never_takes_what_the_logger_does_not_take_there(learn):
    """Action 1 always pays more, but is only tried where x is positive."""
    random = np.random.default_rng(0)
    x = random.choice([-1.0, 1.0], 3_000)
    action = 1 * ((x > 0) & (random.random(3_000) < 0.2))
    probability = np.where(x < 0, 1, np.where(action, 0.2, 0.8))
    log = {"state": x[:, None], "action": action, "reward": 1.0 * action, "action_probability": probability}
    states = [[-1], [1]]
    assert choices(learn(log), states) == [0, 1]
    assert choices(learn(log, improvements=0), states) == [0, 0]
    assert choices(constant := learn(log, constant="1"), states) == [1, 1]
    assert choices(constant, states, [[True, False]] * 2) == [0, 0]


def test_noise_does_not_move_it_from_a_good_logger(learn):
    random = np.random.default_rng(0)
    state, explores = random.normal(size=(6_000, 10)), random.random(6_000) < 0.1
    best = state[:, 0] > 0
    reward = 3 * state[:, 1] - 0.2 * explores + random.normal(size=6_000)
    log = {"state": state, "action": 1 * (best ^ explores), "reward": reward}
    model = learn(log | {"action_probability": np.where(explores, 0.1, 0.9)})
    assert np.mean(choices(model, state) == best) > 0.95


def test_logged_probabilities_and_sample_weights_undo_confounding(make_dataset, tmp_path):
    """Keen users, whom no feature shows, mostly get action 1, and half of their rows are kept."""
    random = np.random.default_rng(0)
    keen = random.random(4_000) < 1 / 3
    chance = np.where(keen, 0.9, 0.3)
    action = random.random(4_000) < chance
    log = {
        "state": np.ones((4_000, 1)),
        "action": 1 * action,
        "reward": keen - action * np.where(keen, 0.7, -0.3),
        "action_probability": np.where(action, chance, 1 - chance),
        "sample_weight": 1.0 + keen,
    }
    train(make_dataset(log, has_sample_weights=True), tmp_path, caution=0, **TREES)
    scores = load_model(tmp_path).model.scores(torch.ones(1, 1))[0]
    assert float(scores[1] - scores[0]) == pytest.approx(-0.2, abs=0.08)


@pytest.mark.parametrize("is_logged", [True, False])
def test_it_sees_a_later_cost_whether_or_not_a_feature_shows_it(learn, is_logged):
    """Action 1 earns 1, and costs the next step 2. So it only pays at the last step."""
    random, log = np.random.default_rng(0), episodes(1_000, 4)
    action, step = random.integers(0, 2, 4_000), log["sequence_number"]
    tired = np.roll(action, 1) * (step > 0)
    state = np.column_stack([step == 3, tired * is_logged])
    log |= {"state": state, "next_state": np.roll(state, -1, axis=0), "action": action}
    log |= {"reward": action - 2.0 * tired + random.normal(0, 0.2, 4_000)}
    assert choices(learn(log), [[0, 0], [1, 0]]) == [0, 1]
    assert choices(learn(log, gamma=0.2), [[0, 0]]) == [1]


def test_a_cut_is_no_end_and_time_gaps_discount(learn):
    """Action 1 earns 2 and leaves for good. Staying earns 1, so it is worth 10 at gamma 0.9. All are cut."""
    action = np.random.default_rng(0).integers(0, 2, 1_000)
    log = {"state": np.ones((1_000, 1)), "action": action, "reward": 1.0 + action, "terminal": action == 1}
    log |= {"time_diff": np.full(1_000, 30)}
    assert choices(learn(log, gamma=0.9), [[1]]) == [0]
    assert choices(learn(log, gamma=0.9, time_unit=1), [[1]]) == [1]


def test_a_second_step_finds_what_only_pays_under_a_better_policy(learn):
    """A door costs 0.3. Behind it one action earns 1, and the logger's usual one loses 1."""
    random, log = np.random.default_rng(0), episodes(1_500, 2)
    action, step = 1 * (random.random(3_000) < 0.3), log["sequence_number"]
    place = step * (1 + np.roll(action, 1))
    reward = np.select([place == 0, place == 2], [-0.3 * action, 2.0 * action - 1], 0.0)
    log |= {"state": place[:, None], "next_state": np.roll(place, -1)[:, None], "action": action}
    log |= {"reward": reward + random.normal(0, 0.1, 3_000)}
    assert choices(learn(log, improvements=1), [[0], [2]]) == [0, 1]
    assert choices(learn(log), [[0], [2]]) == [1, 1]


def test_it_ranks_candidates_and_exports_them(learn):
    random = np.random.default_rng(0)
    state = np.column_stack([random.normal(size=2_000), random.choice([5, 6, 7, np.nan], 2_000)])
    state, offered = state.astype("f4"), random.uniform(-1, 1, (2_000, 4, 2)).astype("f4")
    worth = np.sign(state[:, :1]) * offered[..., 0] + (offered[..., 1] > 0.5) * (state[:, 1:] != 6)
    count = random.integers(2, 5, 2_000)
    taken, allowed = (np.arange(2_000), random.integers(0, count)), np.arange(4) < count[:, None]
    candidates = [row[:size].ravel() for row, size in zip(offered, count, strict=True)]
    log = {"state": state, "action": offered[taken], "candidates": candidates, "reward": worth[taken]}
    model = learn(log, FEATURES)
    chosen = choices(model, state, allowed, offered)
    assert worth[taken[0], chosen].mean() > worth.max(axis=1, where=allowed, initial=-9).mean() - 0.05

    # The log's own values lie on the thresholds. Some are moved just below, and some are new.
    state[:1_000], state[0], state[1] = np.nextafter(state[:1_000], np.float32(-9)), (np.inf, 8), (-3e38, 5)
    inputs = {"features": state, "candidates": offered, "allowed": allowed}
    session = open_session(trace(load_model(model)).as_bytes(ONNX), "the export")
    expected = load_model(model).model.scores(*map(torch.tensor, (state, allowed, offered)))
    np.testing.assert_allclose(session.run(["scores"], inputs)[0], expected, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 3, 50])
def test_a_log_without_any_choice_gives_the_logger(learn, rows):
    log = episodes(1, rows) | {"state": np.ones((rows, 8)), "action": [1] * rows, "reward": np.arange(rows)}
    assert choices(learn(log), np.zeros((1, 8))) == [1]


def test_the_seed_fixes_the_model_and_memory_limits_the_rows(random_logs, make_dataset, tmp_path, caplog):
    data = random_logs["discrete"]
    first = train(data, tmp_path / "first", **TREES)
    assert train(data, tmp_path / "again", **TREES)["model_id"] == first["model_id"]
    assert train(data, tmp_path / "first", resume=True)["model_id"] == first["model_id"]
    assert (
        load_model(tmp_path / "first").provenance[0].dataset_id
        == load_model(tmp_path / "first").manifest.dataset_id
    )

    log = episodes(400, 5) | {
        "state": np.ones((2_000, 1)),
        "action": [0, 1] * 1_000,
        "reward": [0, 1] * 1_000,
    }
    rows = train(make_dataset(log), tmp_path / "sample", memory_mb=1, **TREES)["metrics"]["rows"]
    assert 0 < rows < 1_000
    assert rows % 5 == 0
    assert f"sample of whole episodes, with {rows:,} of the 2,000 training rows" in caplog.text


def test_it_refuses_what_only_networks_can_do(random_logs, tmp_path):
    for settings, message in [
        ({"cpe_heads": True}, "trains none"),
        ({"constant": "sms"}, "no discrete action"),
    ]:
        with pytest.raises(UsageError, match=message):
            train(random_logs["discrete"], tmp_path / "model", **TREES | settings)
    train(random_logs["discrete"], tmp_path / "trees", improvements=0, **TREES)
    for algorithm, message in [("effect_trees", "takes no warm_start"), ("dqn", "holds trees")]:
        with pytest.raises(UsageError, match=message):
            train(
                random_logs["discrete"],
                tmp_path / "model",
                algorithm=algorithm,
                warm_start=tmp_path / "trees",
            )
    with pytest.raises(UsageError, match="from a dataset only"):
        train_online("CartPole-v1", tmp_path / "model", **TREES)
    assert not (tmp_path / "model").exists()


def test_actions_share_where_a_message_works(learn):
    """Any of five messages earns 1 where two signs agree, which no linear term shows, and else loses 1."""
    random, rows = np.random.default_rng(0), 1_500
    state = random.choice([-1.0, 1.0], (rows, 2), p=[0.3, 0.7])
    action, works = random.choice(6, rows, p=[0.5] + [0.1] * 5), state[:, 0] == state[:, 1]
    reward = (action > 0) * np.where(works, 1, -1) + random.normal(0, 1, rows)
    model = learn({"state": state, "action": action, "reward": reward})
    assert [each > 0 for each in choices(model, [[1, 1], [-1, -1], [1, -1], [-1, 1]])] == [1, 1, 0, 0]
    members = load_model(model).model.algorithm.tables.trees.members
    assert (members.count_nonzero(1) == 6).any()
