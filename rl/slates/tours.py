"""The travelling salesman's reward: an example of a `reward_function`, and that of `sample tours`."""

import torch
from torch import Tensor


def reward(state: Tensor, candidates: Tensor, slate: Tensor) -> Tensor:
    """Minus the length of the closed tour. A candidate's features are its coordinates."""
    stops = slate.where(slate >= 0, slate[:, :1])  # The padding waits at the start.
    cities = candidates.gather(1, stops.unsqueeze(-1).expand(-1, -1, candidates.shape[2]))
    legs: Tensor = torch.linalg.vector_norm(cities - cities.roll(1, 1), dim=-1)
    return -legs.sum(1)
