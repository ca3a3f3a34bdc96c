"""What `cql` learns over candidates. test_losses.py has its loss, and the contract tests cover the rest."""

import numpy as np
import pytest

from timeloom.rl import load_policy, train

QUICK = {"steps": 300, "batch_size": 64, "learning_rate": 0.01, "network": {"hidden": [16]}}
DISCOUNTS = np.array([[-1.0], [-0.5], [0], [1]])


@pytest.mark.parametrize(
    ("settings", "choices"),
    [
        ({"algorithm": "parametric_dqn"}, [3]),
        ({"algorithm": "cql"}, [2]),
        ({"algorithm": "cql", "preset": "paper"}, [0, 1, 2]),  # So heavy a penalty drowns their differences.
    ],
    ids=["parametric_dqn", "default", "paper"],
)
def test_it_avoids_a_candidate_that_the_logger_never_takes(settings, choices, make_dataset, tmp_path):
    """The reward rises with the discount. The deepest is always on offer and never given."""
    random, rows = np.random.default_rng(0), 600
    state, action = random.normal(size=(rows, 1)), DISCOUNTS[random.integers(0, 3, rows)]
    log = {"state": state, "action": action, "candidates": [DISCOUNTS.ravel()] * rows}
    train(make_dataset(log | {"reward": 1 + 0.3 * action[:, 0]}), tmp_path, **QUICK | settings)
    chosen = load_policy(tmp_path)(state, None, [DISCOUNTS] * rows).argmax(axis=1)
    assert np.isin(chosen, choices).mean() > 0.95
