from collections import defaultdict

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Shows [step, the episode's length, the last action], and pays the step's number."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, lengths=(3,), actions=None, end="terminal", on_step=None, mask=None):
        self.lengths, self.end, self.on_step, self.mask = lengths, end, on_step, mask
        self.action_space = actions or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, self.np_random.choice(self.lengths)
        return np.array([0, self.length, 0], np.float32), self.info()

    def step(self, action):
        assert self.time < self.length
        assert self.action_space.contains(action)
        self.time += 1
        state = np.array([self.time, self.length, np.ravel(action)[0]], np.float32)
        is_over = self.time == self.length
        result = (
            state,
            self.time,
            is_over and self.end != "truncated",
            is_over and self.end != "terminal",
            self.info(),
        )
        return self.on_step(self, result) if self.on_step else result

    def info(self):
        return {"action_mask": self.mask(self.time)} if self.mask else {}


@pytest.fixture(scope="session")
def counter():
    """Makes a factory of environments whose every step can be told from the table alone."""
    return lambda **arguments: lambda: Counter(**arguments)


@pytest.fixture(scope="session")
def episodes_of():
    """A table as lists of rows, episode by episode."""

    def split(table):
        episodes = defaultdict(list)
        ordered = table.sort_by([("mdp_id", "ascending"), ("sequence_number", "ascending")])
        for row in ordered.to_pylist(maps_as_pydicts="strict"):
            episodes[row["mdp_id"]].append(row)
        return list(episodes.values())

    return split
