"""The logged action of a parametric batch, as one choice among the row's candidates."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import functional

from timeloom.rl.batch import Batch


def same_action(action: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
    """[rows, candidates] Which have the logged action's features."""
    assert allowed is not None
    assert candidates is not None
    return (candidates == action[:, None]).all(-1) & allowed


def as_choices(batch: Batch) -> Batch:
    """A batch whose `action` is a place among the choices, as in a discrete one, which stays as it is.

    The logged vector becomes the first candidate, and its first match is barred. So an action that is not
    among the candidates joins them, and no shape depends on the values.
    """
    if batch.candidates is None or batch.allowed is None:
        return batch
    matches = same_action(batch.action, batch.allowed, batch.candidates)
    others = batch.allowed & ~(matches & (matches.cumsum(1) == 1))
    return dataclasses.replace(
        batch,
        action=torch.zeros_like(batch.reward, dtype=torch.int64),
        allowed=functional.pad(others, (1, 0), value=True),
        candidates=torch.cat([batch.action[:, None], batch.candidates], 1),
    )
