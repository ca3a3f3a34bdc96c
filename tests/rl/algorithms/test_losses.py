"""Each loss on one row, against numbers worked out by hand.

The networks are single linear layers over one feature. The state is 0, so a network gives its bias there; the
next state is 1, where it gives its bias plus its first weight.
"""

from math import atanh, e, exp, log, pi, tanh

import numpy as np
import pytest
import torch

from timeloom.pipeline.formats.dataset import Actions, SummaryStats
from timeloom.pipeline.formats.feature import Feature
from timeloom.rl.algorithms.actor_critic.sac import gaussian_kl
from timeloom.rl.algorithms.registry import resolve_settings
from timeloom.rl.algorithms.value.c51 import project
from timeloom.rl.batch import Batch
from timeloom.rl.models.model import Model
from timeloom.rl.task import Task
from timeloom.rl.training.sources.returns import episode_returns

LOG_ROOT_2PI = 0.5 * log(2 * pi)


def build(algorithm, kind="discrete", **settings):
    number = Feature(id=0, name="0", type="untouched")
    actions = (
        Actions(kind=kind, names=tuple("abc"))
        if kind == "discrete"
        else Actions(kind=kind, features=[number])
    )
    reward = SummaryStats(low=0, high=1, mean=1, stddev=0)
    task = Task(features=[number], actions=actions, metrics=["clicks"], reward=reward, longest_episode=1)
    network = {"hidden": [], "dueling": False}
    return Model(task, resolve_settings({"algorithm": algorithm, "network": network, **settings}, kind))


def fix(network, now, following=None, slope=None):
    """Make `network` give `now` in the state and `following` in the next, plus `slope` times the action."""
    layer = next(module for module in network.modules() if isinstance(module, torch.nn.Linear))
    now = torch.tensor(now, dtype=torch.float32).flatten()
    layer.bias.data = now
    layer.weight.data[:, 0] = 0 if following is None else torch.tensor(following).flatten() - now
    layer.weight.data[:, 1:] = slope or 0


def losses(model, **columns):
    discrete = model.task.actions.kind == "discrete"
    row = {"state": [0.0], "next_state": [1.0], "reward": 1.0, "discount": 0.9}
    row |= {"action": 0, "next_action": 0} if discrete else {"action": [0.5], "next_action": [0.0]}
    batch = Batch(**{name: torch.tensor([value]) for name, value in (row | columns).items()})
    return {name: loss.item() for name, loss in model.losses(model.normalise(batch), delayed=True).items()}


@pytest.fixture
def noise(monkeypatch):
    """Every Gaussian draw is 1, and every uniform one 0.75."""
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    monkeypatch.setattr(torch, "rand_like", lambda like: torch.full_like(like, 0.75))


@pytest.mark.parametrize(
    ("settings", "columns", "target"),
    [
        ({"double": False}, {}, 1 + 0.9 * 100),
        ({"double": False}, {"reward": 0.0, "next_allowed": [True, False, True]}, 1.8),
        ({"double": True}, {}, 1 + 0.9 * 2),
        ({"double": True}, {"next_allowed": [True, True, False]}, 1 + 0.9 * 1),
        ({"maxq": False}, {"next_action": 1}, 1 + 0.9 * 100),
        ({"logged_share": 0.25}, {"next_action": 1}, 1 + 0.9 * (0.75 * 2 + 0.25 * 100)),
        ({"logged_share": 0.25}, {"next_action": 1, "has_next_action": False}, 1 + 0.9 * 2),
        ({"double": False, "gamma": 0.9}, {}, 1 + 0.9 * 10),
        ({"double": False, "gamma": 0.81, "time_unit": 2}, {}, 1 + 0.9 * 10),
        ({"double": False, "gamma": 0.9, "reward_boost": {"b": 1}}, {}, 1 + 0.9 * 20),
        ({"double": False, "gamma": 0.9, "bound_values": False}, {}, 1 + 0.9 * 100),
        ({"double": False, "gamma": 1}, {}, 1 + 0.9 * 100),
        ({"reward_boost": {"a": 3, "b": 50}}, {}, 4 + 0.9 * 2),
        ({}, {"discount": 0.0}, 1),
    ],
)
def test_dqn(settings, columns, target):
    model = build("dqn", **settings)
    fix(model.algorithm.q, [-1, 0, 0], [5, 4, 6])
    fix(model.algorithm.target_q, [0, 0, 0], [1, 100, 2])
    assert losses(model, **columns)["q"] == pytest.approx((target + 1) ** 2)


@pytest.mark.parametrize(("value", "loss"), [(0.5, 0.125), (4, 2.5)])
def test_huber(value, loss):
    model = build("dqn", loss="huber")
    fix(model.algorithm.q, [value, 0, 0])
    assert losses(model, discount=0.0)["q"] == pytest.approx(loss)


def test_discrete_cql_sums_over_the_allowed_actions_only():
    model = build("cql", cql_weight=2, narrow_weight=0)
    fix(model.algorithm.q, [0, 50, log(3)])
    assert losses(model, discount=0.0, allowed=[True, False, True])["q"] == pytest.approx(1 + 2 * log(4))


@pytest.mark.parametrize(("chance", "narrowness"), [(0.25, 0), (0.5, 0), (0.5**0.25, 0.75), (1 - 1e-9, 1)])
def test_discrete_cql_learns_how_narrow_the_log_is(chance, narrowness):
    model = build("cql")
    fix(model.algorithm.q, [-3, 50, -3])
    fix(model.algorithm.imitator, [log(chance), 0, log(1 - chance)])
    assert losses(model, allowed=[True, False, True])["narrowness"] == pytest.approx(narrowness, abs=1e-6)
    # A fiftieth of the way from 0, for a value of -3 of which the reward is 1.
    assert model.algorithm.caution.mean.item() == pytest.approx((narrowness * 4) ** 2 / 50, abs=1e-6)


@pytest.mark.parametrize(("caution", "next_value"), [(0, 7), (4, 5)])
def test_a_cautious_cql_neither_takes_nor_bootstraps_from_a_rare_action(caution, next_value):
    model = build("cql", narrow_weight=0.5, cql_weight=0, logged_share=0)
    fix(model.algorithm.q, [0, 1, 0])
    fix(model.algorithm.target_q, [5, 7, 0])
    fix(model.algorithm.imitator, [2, 1, 9])
    model.algorithm.caution.mean.fill_(caution)
    scores = model.scores(torch.zeros(1, 1), torch.tensor([[True, True, False]]))
    assert scores[0, :2].tolist() == [0, 1 - caution / 2]
    found = losses(model, next_allowed=[True, True, False])
    assert found["q"] == pytest.approx((1 + 0.9 * next_value) ** 2)


def test_bcq_neither_takes_nor_bootstraps_from_a_rare_action():
    model = build("bcq", drop_threshold=0.1)
    fix(model.algorithm.imitator, [log(0.6), log(0.05), log(0.35)])
    fix(model.algorithm.q, [0, 9, 1], [1, 100, 2])
    fix(model.algorithm.target_q, [0, 0, 0], [1, 100, 2])
    found = losses(model)
    assert (found["q"], found["imitator"], found["accuracy"]) == pytest.approx((2.8**2, -log(0.6), 1))
    assert model.probabilities(torch.zeros(1, 1)).tolist() == [[0, 0, 1]]


def test_qrdqn():
    model = build("qrdqn", atoms=2, double=False, bound_values=False)
    fix(model.algorithm.q, [[0, 2], [0, 0], [0, 0]])
    fix(model.algorithm.target_q, [[0, 0]] * 3, [[0, 0], [-1, 6], [4, 0]])
    # The targets are 0.5 and 4; the levels 1/4 and 3/4.
    pairs = [0.25 * 0.125, 0.25 * 3.5, 0.25 * 1.0, 0.75 * 1.5]
    assert losses(model, discount=0.5)["q"] == pytest.approx(sum(pairs) / 4)


def test_c51():
    model = build("c51", atoms=3, q_min=0, q_max=2, maxq=False)
    fix(model.algorithm.q, [[log(0.5), log(0.3), log(0.2)], [0] * 3, [0] * 3])
    fix(model.algorithm.target_q, [[log(0.2), log(0.4), log(0.4)], [0] * 3, [0] * 3])
    # The returns 1, 1.5 and 2 put 0.2 + 0.2 on the atom 1, and 0.2 + 0.4 on the atom 2.
    assert losses(model, discount=0.5)["q"] == pytest.approx(-0.4 * log(0.3) - 0.6 * log(0.2))


def test_c51_clips_returns_to_its_atoms():
    projected = project(
        torch.tensor([[-5, 0.25, 9]]), torch.tensor([[0.1, 0.4, 0.5]]), torch.tensor([0.0, 1, 2])
    )
    assert projected[0].tolist() == pytest.approx([0.4, 0.1, 0.5])


def test_cpe_heads_follow_the_policy():
    model = build("dqn", cpe_heads=True, metrics_to_score=["clicks"], policy={"epsilon": 0.5})
    fix(model.algorithm.q, [0, 0, 0], [0, 9, 1])
    fix(model.heads.cpe_reward, [[2, 0]] * 3)
    fix(model.heads.cpe_value, [[0, 0]] * 3)
    fix(model.heads.target_cpe_value, [[0, 0]] * 3, [[4, 0], [99, 99], [8, 4]])
    found = losses(model, metrics=[3.0], discount=0.5, next_allowed=[True, False, True])
    assert found["cpe_reward"] == pytest.approx((1 + 9) / 2)
    assert found["cpe_value"] == pytest.approx(((1 + 0.5 * 7) ** 2 + (3 + 0.5 * 3) ** 2) / 2)


def test_cloning():
    discrete, continuous = build("bc"), build("bc", "continuous")
    fix(discrete.algorithm.actor, [0, 9, log(3)])
    fix(continuous.algorithm.actor, [atanh(0.2)])
    assert losses(discrete, allowed=[True, False, True]) == pytest.approx({"actor": log(4), "accuracy": 0})
    assert losses(continuous)["actor"] == pytest.approx(0.09)


def test_discrete_crr():
    model = build("crr", beta=2, entropy_weight=0.1)
    fix(model.algorithm.actor, [0, 9, log(3)], [0, 0, 9])
    fix(model.algorithm.critic.each[0], [4, 99, 0])
    fix(model.algorithm.critic.each[1], [2, 0, 0])
    fix(model.algorithm.target_critic.each[0], [0, 0, 0], [2, 6, -99])
    fix(model.algorithm.target_critic.each[1], [0, 0, 0], [5, 5, -99])
    masks = {"allowed": [True, False, True], "next_allowed": [True, True, False]}
    found = losses(model, discount=0.5, action_probability=0.5, **masks)
    assert found["critic"] == pytest.approx(1)  # The target is 1 + 0.5 * 4.
    assert found["actor"] == pytest.approx(exp((4 - 1) / 2) * log(4) - 0.1 * 0.5 * log(4))


@pytest.mark.parametrize(
    ("settings", "target"), [({}, 1 + 0.9 * 1), ({"double": False}, 1 + 0.9 * 5), ({"maxq": False}, 3.7)]
)
def test_parametric_dqn(settings, target):
    model = build(
        "parametric_dqn", "parametric", reward_network=True, metrics_to_score=["clicks"], **settings
    )
    fix(model.algorithm.q, [0], slope=-1)
    fix(model.algorithm.target_q, [0], [3], slope=2)
    fix(model.algorithm.reward, [0, 1])
    found = losses(
        model, next_candidates=[[-1.0], [1.0], [50.0]], next_allowed=[True, True, False], metrics=[4.0]
    )
    assert (found["q"], found["reward"]) == pytest.approx(((target + 0.5) ** 2, 5))


def test_parametric_cross_entropy():
    model = build("parametric_dqn", "parametric", loss="bce", gamma=0)
    fix(model.algorithm.q, [log(3)])
    assert losses(model)["q"] == pytest.approx(-log(0.75))


@pytest.mark.parametrize(
    ("settings", "candidates", "loss"),
    [
        ({"cql_weight": 2}, [[0.0], [1.0], [50.0]], 4 + 2 * log(4 / 3)),
        ({"cql_weight": 2}, [[1.0], [1.0], [50.0]], 4 + 2 * log(2)),
        ({"cql_weight": 2}, [[0.0], [2.0], [1.0]], 4 + 2 * log(13 / 3)),
        ({"preset": "paper"}, [[0.0], [1.0], [50.0]], 1.5 + log(4 / 3)),
    ],
    ids=["among them", "twice among them", "not among them", "paper"],
)
def test_parametric_cql_sums_over_the_rows_candidates(settings, candidates, loss):
    model = build("cql", "parametric", narrow_weight=0, **settings)
    fix(model.algorithm.q, [3 - log(3)], slope=log(3))  # The logged action is worth 3, and exp Q is as 3^a.
    row = {"action": [1.0], "candidates": candidates, "allowed": [True, True, False], "discount": 0.0}
    assert losses(model, **row, next_candidates=[[0.0]], next_allowed=[True])["q"] == pytest.approx(loss)


@pytest.mark.parametrize(
    ("caution", "next_action", "next_value"), [(0, 1.0, 7), (4, 0.0, 5), (4, 1.0, 5.5), (4, 3.0, 5)]
)
def test_a_cautious_parametric_cql_does_not_bootstrap_from_a_rare_candidate(caution, next_action, next_value):
    model = build("cql", "parametric", narrow_weight=0.5, cql_weight=0)
    fix(model.algorithm.q, [0], slope=1)
    fix(model.algorithm.target_q, [5], slope=2)
    fix(model.algorithm.imitator, [0], slope=-1)
    model.algorithm.caution.mean.fill_(caution)
    offered, allowed = [[0.0], [1.0], [-9.0]], [True, True, False]
    scores = model.scores(torch.zeros(1, 1), torch.tensor([allowed]), torch.tensor([offered]))
    assert scores[0, :2].tolist() == [0, 1 - caution / 2]
    row = {"action": [0.0], "candidates": offered, "allowed": allowed}
    found = losses(model, **row, next_action=[next_action], next_candidates=offered, next_allowed=allowed)
    assert (found["q"], found["imitator"]) == pytest.approx(((1 + 0.9 * next_value) ** 2, log(1 + 1 / e)))


def continuous(algorithm, **settings):
    """Q is 1 + 2a and 3 + 2a; the targets' are 10 + a and 20 + a; a Gaussian actor draws tanh(0.5 + 1)."""
    model = build(algorithm, "continuous", **settings)
    for name, values, slope in (("critic", (1, 3), 2), ("target_critic", (10, 20), 1)):
        for critic, value in zip(
            getattr(getattr(model.algorithm, name, None), "each", ()), values, strict=False
        ):
            fix(critic, [value], slope=slope)
    for name in model.networks.keys() & {"actor", "target_actor"}:
        fix(model.networks[name], [0.5, 0] if model.algorithm.explores else [atanh(0.6)])
    for name in model.networks.keys() & {"state_value", "target_state_value"}:
        fix(model.networks[name], [1], [5])
    return model


def td_error(target):
    return ((2 - target) ** 2 + (4 - target) ** 2) / 2


DRAWN = tanh(1.5)
LOG_DRAWN = -0.5 - LOG_ROOT_2PI - log(1 - DRAWN**2)
LOG_LOGGED = -0.5 * (atanh(0.5) - 0.5) ** 2 - LOG_ROOT_2PI - log(1 - 0.25)


def test_sac(noise):
    found = losses(continuous("sac", entropy_temperature=0.2, target_entropy=-3))
    assert found["critic"] == pytest.approx(td_error(1 + 0.9 * (10 + DRAWN - 0.2 * LOG_DRAWN)))
    assert found["actor"] == pytest.approx(0.2 * LOG_DRAWN - (1 + 2 * DRAWN))
    assert found["temperature"] == pytest.approx(-log(0.2) * (LOG_DRAWN - 3))


@pytest.mark.parametrize(("uniform", "entropy"), [(True, 0), (False, -0.2 * LOG_DRAWN)])
def test_sac_with_a_value_network(noise, uniform, entropy):
    model = continuous(
        "sac", value_network=True, uniform_prior=uniform, entropy_temperature=0.2, learn_temperature=False
    )
    found = losses(model)
    assert found["critic"] == pytest.approx(td_error(1 + 0.9 * 5))
    assert found["state_value"] == pytest.approx((2 * DRAWN + entropy) ** 2, rel=1e-5)
    assert "temperature" not in found


def test_the_action_embedding_penalty():
    actions = torch.tensor([[0.0], [1.0]])  # The mean is 0.5, and the sample variance 0.5.
    penalty = gaussian_kl(actions, torch.tensor([-0.5]), torch.tensor([2.0]))
    assert penalty.item() == pytest.approx(0.5 * (1.5 / 2 - 1 + log(4)))


def test_continuous_cql(noise):
    found = losses(continuous("cql", cql_weight=2, cql_samples=1), discount=0.0)
    integral = (exp(1 + 2 * DRAWN - LOG_DRAWN) + exp(1 + 2 * 0.5) / 0.5) / 2
    assert found["critic"] == pytest.approx(td_error(1) + 2 * (log(integral) - 2))


def test_continuous_cql_stays_near_a_narrow_logger(noise):
    """The logger's 0.5 is imitated as 0, which avoids a quarter of a random guess's error of 1/3."""
    models = [continuous("cql", narrow_weight=weight) for weight in (0, 4)]
    fix(models[1].algorithm.imitator, [0])
    bold, cautious = map(losses, models)
    distance = (models[1].algorithm.actor(torch.zeros(1, 1)).item() - 0.5) ** 2
    assert distance > 0.001
    assert cautious["actor"] - bold["actor"] == pytest.approx(
        4 * 0.25**2 * abs(bold["value"] - 1) * distance, abs=1e-5
    )


@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        ({"beta": 1}, e),
        ({"beta": 0.1}, 20),
        ({"indicator_threshold": 0.5}, 1),
        ({"indicator_threshold": 2}, 0),
    ],
)
def test_continuous_crr(noise, settings, weight):
    found = losses(continuous("crr", **settings))
    assert found["actor"] == pytest.approx(-weight * LOG_LOGGED, rel=1e-5)
    assert (found["critic"], found["state_value"]) == pytest.approx(
        (td_error(5.5), (2 * DRAWN) ** 2), rel=1e-5
    )


@pytest.mark.parametrize(
    ("settings", "action"), [({}, 0.8), ({"noise_clip": 0.1}, 0.7), ({"target_noise": 0.5}, 1)]
)
def test_td3(noise, settings, action):
    found = losses(continuous("td3", **settings))
    assert (found["critic"], found["actor"]) == pytest.approx((td_error(1 + 0.9 * (10 + action)), -2.2))


def test_ddpg_has_one_critic_and_no_noise(noise):
    assert losses(continuous("ddpg"))["critic"] == pytest.approx((2 - (1 + 0.9 * 10.6)) ** 2)


def test_td3_bc():
    assert losses(continuous("td3_bc", q_weight=2.5))["actor"] == pytest.approx(-2.5 + 0.1**2)


@pytest.mark.parametrize(
    ("value", "side", "weight"), [(10, 0.7, exp(1.5)), (11.5, 0.3, exp(-3)), (1, 0.7, 100)]
)
def test_iql(value, side, weight):
    model = continuous("iql", expectile=0.7, inverse_temperature=3)
    fix(model.algorithm.state_value, [value], [5])
    found = losses(model)
    assert found["state_value"] == pytest.approx(side * (10.5 - value) ** 2)
    assert (found["critic"], found["actor"]) == pytest.approx((td_error(5.5), -weight * LOG_LOGGED), rel=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "settings", "returns", "loss"),
    [
        ("ppo", {}, 5.0, -1.2 * 3),
        ("ppo", {}, -1.0, 2 * 3),
        ("ppo", {"value_network": False, "entropy_weight": 0.5}, 5.0, -1.2 * 5 - 0.5 * log(2)),
        ("ppo", {"td_advantage": True}, 99.0, -1.2 * (1 + 0.9 * 10 - 2)),
        ("reinforce", {}, 5.0, 2 * log(2) * 3),
        ("reinforce", {"ratio_limit": 1.5}, 5.0, 1.5 * log(2) * 3),
    ],
)
def test_policy_gradients(algorithm, settings, returns, loss):
    model = build(algorithm, gamma=0, **settings)
    fix(model.algorithm.actor, [0, 0, 9])
    if model.algorithm.baseline:
        fix(model.algorithm.baseline, [2], [10])
    found = losses(model, returns=returns, action_probability=0.25, allowed=[True, True, False])
    assert found["actor"] == pytest.approx(loss)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [2, 2, 4, -3]),
        ({"reward_clip": 2, "floor_at_zero": True}, [1.5, 1, 2, 0]),
        ({"normalize": True}, [-(0.5**0.5), -(0.5**0.5), 2**0.5, 0]),
        ({"normalize": True, "subtract_mean": False}, [*(np.array([2, 2, 4]) / (8 / 9) ** 0.5), -3]),
    ],
)
def test_returns(settings, expected):
    chosen = resolve_settings({"algorithm": "ppo", **settings}, "discrete")
    returns = episode_returns(np.array([7, 7, 7, 2]), np.array([1.0, 0, 4, -3]), np.full(4, 0.5), 1.0, chosen)
    assert returns.tolist() == pytest.approx(expected)


def test_cqls_paper_preset_drops_our_additions_and_yields_to_settings():
    paper = resolve_settings({"algorithm": "cql", "preset": "paper", "cql_weight": 4}, "discrete")
    ours = (paper.narrow_weight, paper.logged_share, paper.bound_values, paper.weight_decay)
    assert (paper.cql_weight, ours) == (4, (0, 0, False, 0))
    paper = resolve_settings({"algorithm": "cql", "preset": "paper"}, "continuous")
    assert (paper.cql_weight, paper.cql_samples, paper.narrow_weight) == (5, 10, 0)
