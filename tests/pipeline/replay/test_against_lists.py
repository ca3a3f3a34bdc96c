"""The buffers against lists of episodes that forget nothing, across wrap-around and every kind of end."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from timeloom.pipeline.replay.buffer import ReplayBuffer
from timeloom.pipeline.replay.columns import IdLists
from timeloom.pipeline.replay.prioritized import PrioritizedReplayBuffer

GAMMA = 0.5
NOTHING = {"number": 0, "ids": []}

# A row is its stream, its end, and whether it is a closing row if it can be.
rows = st.tuples(
    st.integers(0, 2), st.sampled_from([None, None, None, "terminal", "truncated"]), st.booleans()
)
batches = st.lists(st.tuples(st.lists(rows, min_size=1, max_size=4), st.booleans()), min_size=3, max_size=16)
shapes = {"spare": st.integers(2, 9), "steps": st.integers(1, 4), "stack": st.integers(1, 3)}


class Lists:
    """Rows are numbered from 1, and every field of a row follows from its number."""

    def __init__(self, capacity, steps, stack):
        self.capacity, self.steps, self.stack = capacity, steps, stack
        self.episodes, self.rows = defaultdict(list), []

    def add(self, stream, end, closes):
        episode = self.episodes[stream]
        closing = bool(closes and episode and episode[-1]["end"])
        if episode and not closing and (episode[-1]["end"] or episode[-1]["closing"]):
            episode = self.episodes[stream] = []
        number = len(self.rows) + 1
        row = {"number": number, "ids": [number] * (number % 3), "stream": stream, "closing": closing}
        row |= {"end": None if closing else end, "episode": episode, "place": len(episode)}
        episode.append(row)
        self.rows.append(row)
        return row

    def frames(self, row):
        numbers = [old["number"] for old in row["episode"][: row["place"] + 1]] if row["number"] else []
        return ([0] * self.stack + numbers)[-self.stack :]

    def transitions(self):
        for row in self.rows[-self.capacity :]:
            ahead = row["episode"][row["place"] :]
            window = [step for step in ahead[: self.steps] if not step["closing"]]
            following = [*ahead, NOTHING][1 : len(window) + 1]
            is_lost = any(0 < number <= len(self.rows) - self.capacity for number in self.frames(row))
            if window and not is_lost and (window[-1]["end"] == "terminal" or following[-1] is not NOTHING):
                yield row, window, following


def add(buffer, added, **more):
    numbers = np.array([row["number"] for row in added])
    ids = np.array([number for row in added for number in row["ids"]], np.int64)
    buffer.add(
        state=numbers * 1.0,
        action=-numbers,
        reward=numbers * 2.0,
        seen=IdLists(np.cumsum([0, *(len(row["ids"]) for row in added)]), ids, ids / 2),
        terminal=[row["end"] == "terminal" for row in added],
        truncated=[row["end"] == "truncated" for row in added],
        closing=[row["closing"] for row in added],
        stream=[row["stream"] for row in added],
        **more,
    )


def unpacked(lists):
    assert lists.scores.tolist() == (lists.ids / 2).tolist()
    return [part.tolist() for part in np.split(lists.ids, lists.offsets[1:])[:-1]]


def assert_same(batch, lists, as_timeline):
    expected, next_ids = defaultdict(list), []
    for row, window, following in lists.transitions():
        rewards, padding = [2 * step["number"] for step in window], lists.steps - len(window)
        shown = following + [NOTHING] * padding if as_timeline else following[-1:]
        is_terminal = window[-1]["end"] == "terminal"
        next_ids += [step["ids"] for step in shown]
        for name, value in {
            "state": lists.frames(row),
            "action": [-row["number"]],
            "reward": rewards + [0] * padding if as_timeline else [np.polyval(rewards[::-1], GAMMA)],
            "steps": [len(window)],
            "discount": [0 if is_terminal else GAMMA ** len(window)],
            "terminal": [is_terminal],
            "truncated": [window[-1]["end"] == "truncated"],
            "next_state": [number for step in shown for number in lists.frames(step)],
            "next_action": [-step["number"] for step in shown],
        }.items():
            expected[name] += value
    assert len(batch["index"]) == len(expected["steps"])
    assert {name: batch[name].ravel().tolist() for name in expected} == expected
    assert unpacked(batch["seen"]) == [row["ids"] for row, _, _ in lists.transitions()]
    assert unpacked(batch["next_seen"]) == next_ids


@settings(max_examples=200)
@given(batches, st.booleans(), st.fixed_dictionaries(shapes))
def test_transitions_match(batches, as_timeline, shape):
    steps, stack = shape["steps"], shape["stack"]
    lists = Lists(steps + stack + shape["spare"], steps, stack)
    options = {"multi_steps": steps, "stack": stack, "gamma": GAMMA, "timeline_format": as_timeline}
    buffer = ReplayBuffer(lists.capacity, **options)
    for batch, look in batches:
        add(buffer, [lists.add(*row) for row in batch])
        if look:
            assert_same(buffer.transitions(), lists, as_timeline)
    actions = {-row["number"] for row, _, _ in lists.transitions()}
    assert len(buffer) == len(actions)
    assert not actions or set(buffer.sample(400)["action"].tolist()) == actions

    restored = ReplayBuffer(lists.capacity, **options)
    restored.restore(buffer.snapshot())
    add(restored, [lists.add(stream, None, True) for stream in range(3)])
    assert_same(restored.transitions(), lists, as_timeline)


@settings(max_examples=100)
@given(batches, st.fixed_dictionaries(shapes))
def test_prioritised_draws_follow_the_priorities_of_whole_transitions(batches, shape):
    steps, stack = shape["steps"], shape["stack"]
    lists = Lists(steps + stack + shape["spare"], steps, stack)
    buffer = PrioritizedReplayBuffer(lists.capacity, multi_steps=steps, stack=stack, alpha=0.5, beta=1)
    for batch, look in batches:
        added = [lists.add(*row) for row in batch]
        add(buffer, added, priority=[(row["number"] % 4) ** 2 for row in added])
        masses = {row["number"]: row["number"] % 4 for row, _, _ in lists.transitions() if row["number"] % 4}
        if look and masses:
            # With a stratum for each unit of mass, each transition is drawn exactly as often as its mass.
            total = sum(masses.values())
            sample = buffer.sample(total)
            drawn = (-sample["action"]).tolist()
            assert {number: drawn.count(number) for number in drawn} == masses
            assert sample["sampling_probability"] == pytest.approx(
                [masses[number] / total for number in drawn]
            )
            assert sample["weight"] == pytest.approx(
                [min(masses.values()) / masses[number] for number in drawn]
            )
