import numpy as np
import pytest

from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.replay.buffer import ReplayBuffer
from timeloom.pipeline.replay.columns import IdLists


def episode(buffer, rewards, end="terminal", start=1):
    for step, reward in enumerate(rewards):
        flags = {"terminal": False, end: step == len(rewards) - 1}
        buffer.append(state=[float(start + step)], action=step, reward=reward, **flags)


def test_returns_and_discounts_by_hand():
    buffer = ReplayBuffer(10, multi_steps=2, gamma=0.5)
    episode(buffer, [1, 2.5, 4])
    batch = buffer.transitions()
    assert batch["reward"].tolist() == [2.25, 4.5, 4]
    assert batch["discount"].tolist() == [0.25, 0, 0]
    assert batch["steps"].tolist() == [2, 2, 1]
    assert batch["next_state"].tolist() == [[3], [0], [0]]
    assert batch["state"].dtype == batch["reward"].dtype == np.float32


def test_a_truncated_step_bootstraps_once_its_final_state_arrives():
    buffer = ReplayBuffer(10, gamma=0.9)
    episode(buffer, [1], end="truncated")
    assert len(buffer) == 0
    buffer.append(state=[7.0], action=3, reward=0, terminal=False, closing=True)
    batch = buffer.transitions()
    assert (batch["next_state"].tolist(), batch["next_action"].tolist()) == ([[7]], [3])
    assert batch["reward"] + batch["discount"] * 10 == pytest.approx([10])


def test_stacks_go_on_the_last_axis_oldest_first():
    buffer = ReplayBuffer(10, stack=3, stack_everything=True)
    episode(buffer, [5, 6])
    batch = buffer.transitions()
    assert batch["state"].tolist() == [[[0, 0, 1]], [[0, 1, 2]]]
    assert batch["reward"].tolist() == [[0, 0, 5], [0, 5, 6]]


def test_every_action_is_allowed_after_a_terminal_step():
    buffer = ReplayBuffer()
    buffer.append(state=0.0, action=0, reward=0, terminal=True, allowed=[True, False])
    assert buffer.sample(1)["next_allowed"].tolist() == [[True, True]]


@pytest.mark.parametrize("dead_rows", [0, 100])
def test_sampling_is_uniform_over_transitions(dead_rows):
    buffer = ReplayBuffer(200)
    for _ in range(dead_rows):
        episode(buffer, [0], end="truncated")
    episode(buffer, [0, 1, 2, 3])
    assert np.bincount(buffer.sample(8000)["action"]) == pytest.approx([2000] * 4, abs=150)


def test_a_buffer_without_a_capacity_keeps_everything():
    buffer, steps = ReplayBuffer(None), np.arange(3000)
    for part in np.split(steps, 6):
        lists = IdLists(np.arange(501), part)
        buffer.add(state=part, action=part, reward=part, terminal=part == 2999, stream=part * 0, seen=lists)
    batch = buffer.transitions()
    assert batch["next_state"].tolist() == [*range(1, 3000), 0]
    assert batch["seen"].ids.tolist() == steps.tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": [1.0, 2.0]}, '"state" has shape'),
        ({"action": 0.5}, '"action" was first given as int64'),
        ({"action": "left"}, '"action" must be numbers'),
        ({"extra": 1}, "the buffer's fields are"),
        ({"closing": True}, "straight after a terminal or truncated row"),
        ({"stream": -1}, "between 0 and"),
        ({"seen": {"page": {1: 0.5}}}, "without scores"),
        ({"seen": {"page": [0.5]}}, "64-bit integers"),
    ],
)
def test_a_refused_row_changes_nothing(change, message):
    buffer, row = ReplayBuffer(), {"state": [1.0], "action": 0, "reward": 1, "seen": {"page": [4]}}
    buffer.append(**row, terminal=False)
    with pytest.raises(UsageError, match=message):
        buffer.append(**row | change, terminal=False)
    buffer.append(**row, terminal=True)
    assert (buffer.stored, len(buffer)) == (2, 2)


def test_wrong_use_is_named():
    with pytest.raises(UsageError, match="at least multi_steps"):
        ReplayBuffer(4, multi_steps=3, stack=2)
    buffer = ReplayBuffer(4)
    with pytest.raises(UsageError, match="needs action"):
        buffer.append(state=1.0, reward=0, terminal=False)
    with pytest.raises(UsageError, match="works out next_state itself"):
        buffer.append(state=1.0, action=0, reward=0, terminal=False, next_state=2.0)
    buffer.append(state=1.0, action=0, reward=0, terminal=False)
    with pytest.raises(UsageError, match="whole transition yet"):
        buffer.sample(1)
    with pytest.raises(UsageError, match="not whole transitions"):
        buffer.transitions([0])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"state": [0.0]}, "needs terminal"),
        ({"state": {"speed": 1.5}, "terminal": True}, '"state" must be an array.*buffer_inserter'),
        ({"state": [[1], [1, 2]], "terminal": True}, '"state" must be an array'),
    ],
)
def test_append_names_what_it_cannot_store(row, message):
    with pytest.raises(UsageError, match=message):
        ReplayBuffer(10).append(action=0, reward=0, **row)
