"""Models as each format version saved them. Later code must read them to the same ids and decisions."""

from pathlib import Path

import numpy as np
import pytest

from timeloom.rl import load_policy

STORED = Path(__file__).parent / "stored"


def test_a_discrete_model_of_version_1():
    assert load_policy(STORED / "discrete-1").model_id == "c80b3a122d59dd0a2d6f"
    policy = load_policy(STORED / "discrete-1", kind="softmax")
    chances = policy(np.float32([[0, 0.1, 0.01, -0.2], [0.5, -1, -0.1, 0.3]]), None)
    assert chances[:, 0] == pytest.approx([0.5186952, 0.5144870], abs=1e-5)


def test_a_continuous_model_of_version_1():
    policy = load_policy(STORED / "continuous-1")
    assert policy.model_id == "a329037cb91ef107c916"
    actions = policy(np.float32([[1, 0, 0.5], [-0.6, 0.8, -3]]), None)
    assert actions[:, 0] == pytest.approx([-0.2039657, -0.1562521], abs=1e-5)
