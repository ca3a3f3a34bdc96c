import pytest

from timeloom.rl.study.grid import expand
from timeloom.rl.study.plan import plan_study

GRAPH = {
    "env": "timeloom/Graph-v0",
    "logging": {"probabilities": [0.6, 0.4]},
    "target": {"probabilities": [0.2, 0.8]},
}


@pytest.fixture(scope="session")
def plans():
    """The cells of a study of the Graph. A setting replaces the Graph's whole."""
    return lambda **settings: plan_study(*expand(GRAPH | {"seeds": 1} | settings, {}))


@pytest.fixture(scope="session")
def experiment(plans):
    return lambda **settings: plans(**settings)[0].experiment


@pytest.fixture(scope="session")
def estimates(plans):
    """The truth, and each estimate of one run."""

    def run(**settings):
        [plan] = plans(**settings)
        found = plan.trials[0].work()
        assert not {name: each["error"] for name, each in found.items() if each["error"]}
        return plan.values["target"].work()["value"], {name: each["estimate"] for name, each in found.items()}

    return run
