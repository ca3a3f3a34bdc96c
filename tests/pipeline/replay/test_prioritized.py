import numpy as np
import pytest

from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.replay.prioritized import PrioritizedReplayBuffer


def filled(priorities, capacity=8, **settings):
    buffer, rows = PrioritizedReplayBuffer(capacity, **settings), np.arange(len(priorities))
    buffer.add(state=rows, action=rows, reward=rows, terminal=rows >= 0, priority=priorities)
    return buffer


def test_weights_undo_the_bias():
    sample = filled([1, 2, 3, 14], alpha=1, beta=1).sample(2000)
    assert sample["reward"].mean() == pytest.approx(2.5, abs=0.01)
    assert np.average(sample["reward"], weights=sample["weight"]) == pytest.approx(1.5, abs=0.01)


def test_updates_take_effect_and_new_rows_get_the_highest_priority():
    buffer = filled([1, 1, 1], alpha=1)
    buffer.update_priorities([0, 2], [0, 5])
    assert np.bincount(buffer.sample(6)["action"]).tolist() == [0, 1, 5]
    index = buffer.append(state=3, action=3, reward=0, terminal=True)
    assert buffer.priorities([1, index]).tolist() == [1, 5]


def test_priorities_survive_growth():
    buffer, rows = filled([3000], capacity=None, alpha=1), np.ones(3000, int)
    assert len(buffer) == 1
    buffer.add(state=rows, action=rows, reward=rows, terminal=rows, priority=1)
    assert np.bincount(buffer.sample(10)["action"]).tolist() == [5, 5]


@pytest.mark.parametrize("priority", [-1, np.nan, np.inf, [1, 2], "high"])
def test_bad_priorities_are_refused(priority):
    buffer = filled([2])
    with pytest.raises(UsageError, match="priorit"):
        buffer.update_priorities([0], priority)
    assert buffer.priorities([0]).tolist() == [2]


def test_nothing_to_draw():
    with pytest.raises(UsageError, match="priority 0"):
        filled([0, 0], alpha=0).sample(1)
