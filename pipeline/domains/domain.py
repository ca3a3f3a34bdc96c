"""A domain is dynamics on arrays of states, a row for each episode."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

Array = NDArray[Any]
FromFeatures = Callable[[Array], Array]
"""A function of observations as Timeloom logs them, [rows, features]."""


class Domain(Protocol):
    @property
    def observation_space(self) -> spaces.Space[Any]: ...

    @property
    def actions(self) -> int: ...

    @property
    def guide(self) -> FromFeatures:
        """The action of a good policy."""

    @property
    def image(self) -> FromFeatures | None:
        """The pixel form, as float32 from 0 to 1."""

    def start(self, count: int, random: np.random.Generator) -> Array: ...

    def step(self, states: Array, actions: Array, random: np.random.Generator) -> tuple[Array, Array, Array]:
        """The next states, the rewards, and which steps were terminal."""

    def observe(self, states: Array) -> Array: ...

    def features(self, states: Array) -> Array: ...
