"""Models as each format version saved them. Later code must read them to the same ids and decisions."""

from pathlib import Path

import numpy as np
import pytest

from timeloom.rl import load_policy

STORED = Path(__file__).parent / "stored"


def test_a_discrete_model_of_version_1():
    assert load_policy(STORED / "discrete-1").model_id == "52940091c8df14987d3c"
    policy = load_policy(STORED / "discrete-1", kind="softmax")
    chances = policy(np.float32([[0, 0.1, 0.01, -0.2], [0.5, -1, -0.1, 0.3]]), None)
    assert chances[:, 0] == pytest.approx([0.5186952, 0.5144870], abs=1e-5)


def test_a_continuous_model_of_version_1():
    policy = load_policy(STORED / "continuous-1")
    assert policy.model_id == "37881dc1c75459ae8b7f"
    actions = policy(np.float32([[1, 0, 0.5], [-0.6, 0.8, -3]]), None)
    assert actions[:, 0] == pytest.approx([-0.1874005, -0.1574460], abs=1e-5)
