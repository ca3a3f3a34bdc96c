import math

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from timeloom.pipeline import collect
from timeloom.pipeline.errors import UsageError

FEATURES = {
    "Graph": 8,
    "GraphMC": 22,
    "Gridworld": 65,
    "PixelGridworld": 64,
    "MountainCar": 2,
    "PixelMountainCar": 80 * 120,
}
LEFT, RIGHT, UP, DOWN = range(4)


def make(name, **arguments):
    return gymnasium.make(f"timeloom.pipeline.domains:timeloom/{name}-v0", **arguments)


def walk(env, actions, start=None):
    """The observations, rewards and terminal flags."""
    seed = 0
    while (first := env.reset(seed=seed)[0]) is not None and start is not None and not np.all(first == start):
        seed += 1
    return [list(column) for column in zip(*(env.step(action)[:3] for action in actions), strict=True)]


def many_steps(name, action, **arguments):
    make(name)
    env = gymnasium.make_vec(f"timeloom/{name}-v0", 20_000, **arguments)
    return env.reset(seed=0)[0], *env.step(np.full(20_000, action))[:2]


@pytest.mark.parametrize("name", FEATURES)
def test_gymnasium_accepts_it_and_collect_logs_it(name):
    check_env(make(name).unwrapped, skip_render_check=True)
    table = collect(f"timeloom/{name}-v0", 12)
    assert table.num_rows == 12
    assert len(table["state_features"][0]) == FEATURES[name]


def test_the_graph_pays_on_arrival_and_again_at_the_end():
    assert walk(make("Graph"), [0, 1, 1, 0]) == [[1, 4, 6, 7], [1, -1, -1, -1], [False] * 3 + [True]]
    assert walk(make("Graph", sparse_rewards=True), [1, 1, 0, 1])[1] == [0, 0, 0, 1]


def test_the_graph_slips_and_adds_noise_to_zeros_too():
    _, states, rewards = many_steps("Graph", 0, slip=0.25, sparse_rewards=True, stochastic_rewards=True)
    assert (states == 2).mean() == pytest.approx(0.25, abs=0.01)
    assert (rewards.mean(), rewards.std()) == pytest.approx((0, 1), abs=0.03)


def test_labels_cut_the_states_into_groups_with_the_larger_first():
    env = make("Graph", horizon=5, labels=4)  # 1 2 3 | 4 5 6 | 7 8
    assert walk(env, [0] * 5)[0] == [0, 0, 1, 2, 3]
    assert walk(env, [1] * 5)[0] == [0, 1, 1, 2, 3]


def test_graph_mc_stops_at_the_bottom_and_ends_at_the_top():
    states, rewards, terminal = walk(make("GraphMC"), [0] * 12 + [1] * 21)
    assert states == [*range(9, -1, -1), 0, 0, *range(1, 22)]
    assert rewards == [-1] * 33
    assert terminal == [False] * 32 + [True]
    assert set(many_steps("GraphMC", 0, random_start=True)[0]) == set(range(21))


def test_gridworld_pays_for_the_cell_after_the_move():
    route = [UP, DOWN, RIGHT, RIGHT, RIGHT, RIGHT, RIGHT, *[DOWN] * 6]
    states, rewards, terminal = walk(make("Gridworld"), route, start=2)
    assert states == [2, 10, 11, 12, 13, 14, 15, 23, 31, 39, 47, 55, 64]
    assert rewards == [-0.01, -0.005, -0.01, -0.5, *[-0.01] * 4, -0.005, -0.01, -0.01, -0.01, 1]
    assert terminal == [False] * 12 + [True]


def test_gridworld_starts_on_two_edges_and_redraws_from_all_four_actions():
    starts, states, _ = many_steps("Gridworld", DOWN, slip=0.2)
    assert set(starts) == {*range(8), *range(8, 64, 8)}
    assert (states == starts + 8)[starts < 56].mean() == pytest.approx(0.85, abs=0.01)


def test_pixel_gridworld_is_one_hot_and_then_blank():
    images, _, _ = walk(make("PixelGridworld"), [DOWN] * 7, start=np.eye(64)[7].reshape(8, 8))
    assert [np.argwhere(image).tolist() for image in images] == [[[row, 7]] for row in range(1, 7)] + [[]]


def test_mountain_car_follows_its_equations_to_the_step_after_the_flag():
    """It swings until it has hit the left wall."""
    env = make("MountainCar", max_episode_steps=1000)
    x, speed, terminal, walls = round(float(env.reset(seed=0)[0][0]), 1), 0.0, False, 0
    while not terminal:
        action, was_there = 0 if speed < 0 or (x > 0 and not walls) else 2, x >= 0.5
        speed = min(max(speed + 0.001 * (action - 1) - 0.0025 * math.cos(3 * x), -0.07), 0.07)
        x = min(max(x + speed, -1.2), 0.6)
        if x == -1.2:
            speed, walls = 0.0, walls + 1
        seen, reward, terminal, truncated, _ = env.step(action)
        assert (*seen, reward) == pytest.approx((x, speed, min(0, x - 0.5)), abs=1e-6)
        assert (terminal, truncated) == (was_there, False)
    assert walls


def test_the_pixel_car_is_a_disc_on_the_hill_whatever_its_speed():
    valley = -math.pi / 6
    still, fast = make("PixelMountainCar").unwrapped.show(np.array([[valley, 0], [valley, 0.07]]))
    assert (still == fast).all()
    assert np.unique(still) == pytest.approx([0, 0.1, 0.3, 0.5, 1])
    car, scale = np.argwhere(still == 0) + 0.5, 120 / 1.8
    assert len(car) == pytest.approx(math.pi * 64, rel=0.04)
    assert car.mean(0) == pytest.approx([80 - 0.1 * scale - 8, (valley + 1.2) * scale], abs=0.3)


def test_the_vector_form_begins_again_on_the_step_after_an_end():
    make("Graph")
    env = gymnasium.make_vec("timeloom/Graph-v0", 1, horizon=2)
    env.reset(seed=0)
    steps = [[each[0] for each in env.step(np.array([0]))[:3]] for _ in range(4)]
    assert steps == [[1, 1, False], [3, 1, True], [0, 0, False], [1, 1, False]]


def test_wrong_arguments_and_actions_are_named():
    with pytest.raises(UsageError, match=r"env_args\.slipp.*slip"):
        collect("timeloom/Graph-v0", 4, env_args={"slipp": 0.1})
    with pytest.raises(UsageError, match="at most 7 labels"):
        collect("timeloom/Graph-v0", 4, env_args={"labels": 8})
    with pytest.raises(ValueError, match="from 0 to 1"):
        walk(make("Graph"), [-1])
