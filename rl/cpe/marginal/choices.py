"""Rows with a policy's view of their choices."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from timeloom.rl.cpe.data.discounting import Floats, Ints
from timeloom.rl.cpe.marginal.regression import Inputs


@dataclass(frozen=True)
class Choices:
    states: Inputs
    raw: Inputs
    """The dense features as they were logged."""
    elapsed: Floats
    vectors: Inputs
    """[rows, choices, action entries]"""
    logged: Ints
    policy: Inputs
    """[rows, choices] A row of zeros leaves the choice to the logger."""

    @cached_property
    def taken(self) -> Inputs:
        return np.asarray(self.vectors[np.arange(len(self.logged)), self.logged])

    def head(self, count: int) -> "Choices":
        return Choices(*(getattr(self, each.name)[:count] for each in fields(self)))
