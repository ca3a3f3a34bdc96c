import pytest

from timeloom.pipeline.errors import UsageError
from timeloom.rl.study.grid import expand

RANDOM = {"logging": {"epsilon": 1}, "target": {"epsilon": 1}}


def test_the_grid_is_every_combination(plans):
    cells = plans(episodes=[8, 16], grid={"env_args.slip": [0, 0.5]}, env_args={"labels": 3}, seeds=2, seed=7)
    found = [(cell.experiment.settings.env_args, cell.experiment.settings.episodes) for cell in cells]
    assert found == [({"labels": 3, "slip": slip}, size) for slip in (0, 0.5) for size in (8, 16)]
    assert {tuple(cell.trials) for cell in cells} == {(7, 8)}
    assert len({task.id for cell in cells for task in cell.trials.values()}) == 8
    assert len({cell.values["target"].id for cell in cells}) == 2


def test_a_policy_in_the_grid_replaces_the_other_whole(plans):
    [cell] = plans(grid={"target": [{"epsilon": 0.5}]})
    assert cell.values["target"].work()["value"] == pytest.approx(0.5 * (1 - 0.98**4) / 0.02)


def test_an_override_takes_its_axis_out_of_the_grid():
    config = {"env": "x", **RANDOM, "episodes": [8, 16], "grid": {"gamma": [0.5, 0.9]}}
    _, cells = expand(config, {"gamma": 0.7})
    assert [(cell.settings.gamma, cell.place) for cell in cells] == [(0.7, {"episodes": n}) for n in (8, 16)]


def test_a_method_takes_the_shared_fit_settings_that_it_does_not_give(experiment):
    settings = experiment(**{"lambda": 0.5, "epochs": 3, "retrace": {"lambda": 0.1, "model": "mlp"}}).settings
    fits = [settings.fit(method) for method in ("retrace", "q_lambda")]
    assert [(fit.model, fit.lambda_, fit.epochs) for fit in fits] == [("mlp", 0.1, 3), ("tabular", 0.5, 3)]


def test_a_target_without_support_gets_a_warning(plans, caplog):
    plans(logging={"probabilities": [1, 0]})
    assert "actions that the logger never does" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"episode": 5}, 'unknown setting "episode".*episodes'),
        ({"methods": ["retrase"]}, 'unknown method "retrase".*retrace'),
        ({"retrace": {"lambda": 2}}, r"retrace\.lambda"),
        ({"env": "timeloom/Grph-v0"}, "unknown environment.*Graph"),
        ({"env": "Pendulum-v1"}, "needs discrete actions"),
        ({"env": "CartPole-v1", "target": {}}, "no policy of its own"),
        ({"env": "CliffWalking", **RANDOM}, "needs a horizon"),
        ({"env": "CartPole-v1", "model": "tabular"}, "bins with process_state"),
        ({"target": {"probabilities": [0.5, 0.6]}}, "sum to 1"),
        ({"target": {"probabilities": [0.5, 0.25, 0.25]}}, "3 entries.*2 actions"),
        ({"target": {"function": "math:tau"}}, 'no function "tau"'),
        ({"target": {"function": "math:sqrt"}}, '"math:sqrt" failed'),
        ({"process_state": "numpy:sum"}, "a row for each"),
        ({"fqe": {"model": "conv"}}, "fqe has the model conv, which needs images"),
        ({"images": True}, "no pixel form"),
        ({"absorbing_state": 99}, "absorbing_state is not an observation"),
        ({"grid": {"env_args.slip": [0.1, 7]}}, r"with env_args\.slip=7"),
        ({"grid": {"gamma": [0.9, 0.9]}}, "twice"),
        ({"grid": {"gamma": []}}, r"grid\.gamma"),
        ({"grid": {"seeds": [1, 2]}}, "cannot vary"),
        ({"grid": ["gamma"]}, "grid must map"),
        ({"episodes": [8, 16], "seeds": 60_000}, "100,000 runs"),
        ({"episodes": 10**7, "horizon": 100}, "too large"),
        ({"episodes": 10**5, "horizon": 100, "fqe": {"model": "mlp"}}, "200 features for a network"),
    ],
)
def test_a_wrong_config_is_named_before_anything_runs(plans, settings, message):
    with pytest.raises(UsageError, match=message):
        plans(**settings)
