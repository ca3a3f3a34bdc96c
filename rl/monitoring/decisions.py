"""Logged decisions in the model's terms, and what the model would have done in their place."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from timeloom.pipeline.formats.dataset import NO_ACTION
from timeloom.rl.choices import action_probabilities
from timeloom.rl.cpe.data.discounting import Bools, Floats
from timeloom.rl.loading.decoding import matrix, padded, vector
from timeloom.rl.models.model import Model
from timeloom.rl.monitoring.alignment import Alignment
from timeloom.rl.slates.choosing import draw_slates, position_probabilities

DECISION_COLUMNS = ("action", "allowed", "candidate_values", "action_probability")

_CHOICES_AT_ONCE = 2**14


@dataclass(frozen=True)
class Decisions:
    state: Tensor
    action: Tensor
    """Discrete and parametric: [rows, choices], which equal the logged one. Else as in a `Batch`."""
    allowed: Tensor | None = None
    candidates: Tensor | None = None
    values: Tensor | None = None

    def __len__(self) -> int:
        return len(self.state)

    def __getitem__(self, rows: slice | Tensor) -> "Decisions":
        return replace(self, **{name: each[rows] for name, each in vars(self).items() if each is not None})

    def pieces(self) -> Iterator["Decisions"]:
        size = max(16, _CHOICES_AT_ONCE // max(8, 0 if self.allowed is None else self.allowed.shape[1]))
        return (self[start : start + size] for start in range(0, len(self), size))


@dataclass(frozen=True)
class Odds:
    """[rows, positions] The probability of some choices without epsilon, and under epsilon alone."""

    own: Floats
    uniform: Floats

    def __getitem__(self, rows: Bools) -> "Odds":
        return Odds(self.own[rows], self.uniform[rows])

    def at(self, epsilon: float | Floats) -> Floats:
        """[rows] At one epsilon, or at one for each row."""
        return np.asarray((self.own + np.reshape(epsilon, (-1, 1)) * (self.uniform - self.own)).prod(1))


@dataclass(frozen=True)
class Choices:
    logged: Odds
    favourite: Odds
    """Of the model's likeliest action; in a slate, of its likeliest first item."""
    took_favourite: Bools


def read_decisions(alignment: Alignment, table: pa.Table, offers_absent: bool = True) -> Decisions:
    """`offers_absent`: a row that bars no action also allows the model's that the log never names."""
    actions, state = alignment.layout.actions, torch.from_numpy(alignment.state(table))
    if actions.kind == "discrete":
        place = {name: at for at, name in enumerate(actions.names)}
        places = np.array([place.get(name, NO_ACTION) for name in alignment.task.actions.names])
        allowed = allowed_actions(alignment, table, offers_absent)
        return Decisions(
            state, torch.from_numpy(vector(table, "action")[:, None] == places), torch.from_numpy(allowed)
        )
    if actions.kind == "continuous":
        return Decisions(
            state, torch.from_numpy(alignment.action_vectors(matrix(table, "action", len(actions.features))))
        )
    stored, inside = padded(table, "candidates", len(actions.features))
    offer = torch.from_numpy(inside), torch.from_numpy(alignment.action_vectors(stored))
    if actions.kind == "parametric":
        taken = np.nan_to_num(matrix(table, "action", len(actions.features)))
        return Decisions(
            state, torch.from_numpy((np.nan_to_num(stored) == taken[:, None]).all(-1) & inside), *offer
        )
    slates, is_filled = padded(table, "action", 1)
    values = torch.from_numpy(padded(table, "candidate_values", 1)[0][..., 0])
    return Decisions(
        state, torch.from_numpy(np.where(is_filled, slates[..., 0], NO_ACTION)).long(), *offer, values
    )


def allowed_actions(alignment: Alignment, table: pa.Table, offers_absent: bool) -> Bools:
    """[rows, the model's discrete actions]"""
    names = alignment.layout.actions.names
    allowed = (
        matrix(table, "allowed", len(names))
        if alignment.layout.masked
        else np.ones((len(table), len(names)), bool)
    )
    place = {name: at for at, name in enumerate(names)}
    with_absent = np.column_stack([allowed, allowed.all(1) & offers_absent])
    return np.ascontiguousarray(
        with_absent[:, [place.get(name, -1) for name in alignment.task.actions.names]]
    )


@torch.no_grad()
def model_choices(model: Model, rows: Decisions) -> Choices:
    """For all but continuous actions."""
    parts = [_choices(model, piece) for piece in rows.pieces()]
    own, uniform, best, best_uniform, took = (torch.cat(each).numpy() for each in zip(*parts, strict=True))
    return Choices(Odds(own, uniform), Odds(best, best_uniform), took)


@torch.no_grad()
def model_centres(model: Model, rows: Decisions) -> Floats:
    """Continuous actions before their noise."""
    return torch.cat([model.actions(piece.state) for piece in rows.pieces()]).double().numpy()


@torch.no_grad()
def behaviour(model: Model, rows: Decisions) -> Tensor:
    """[rows, n] Half the L1 distance between two of these is the share of the decision that differs."""
    if rows.allowed is None:
        spans = torch.tensor([each.high - each.low for each in model.task.actions.features])
        return torch.from_numpy(model_centres(model, rows)) * (2 / len(spans) / spans).where(spans > 0, 0.0)
    if not model.task.actions.slates:
        return torch.cat(
            [model.probabilities(each.state, each.allowed, each.candidates) for each in rows.pieces()]
        )
    return torch.cat([_likeliest_slates(model, piece) for piece in rows.pieces()])


def _likeliest_slates(model: Model, rows: Decisions) -> Tensor:
    assert rows.allowed is not None
    assert rows.candidates is not None
    scorer, lengths = (
        model.slate_scorer(rows.state, rows.allowed, rows.candidates, rows.values),
        (rows.action != NO_ACTION).sum(1),
    )
    greedy = model.settings.policy.model_copy(update={"kind": "greedy", "epsilon": 0.0})
    slates = draw_slates(scorer, rows.allowed, greedy, torch.zeros(rows.action.shape), lengths)[0]
    return (slates[..., None] == torch.arange(rows.allowed.shape[1])).flatten(1) / lengths[:, None]


def _choices(model: Model, rows: Decisions) -> tuple[Tensor, ...]:
    assert rows.allowed is not None
    policy, allowed = model.settings.policy.model_copy(update={"epsilon": 0.0}), rows.allowed
    count = allowed.sum(1, keepdim=True).clamp(min=1).double()
    if model.task.actions.slates:
        assert rows.candidates is not None
        scorer, slates = model.slate_scorer(rows.state, allowed, rows.candidates, rows.values), rows.action
        own = position_probabilities(lambda prefix: scorer(prefix).double(), allowed, policy, slates)
        uniform = (1 / (count - torch.arange(slates.shape[1]))).where(slates != NO_ACTION, 1.0)
        shares = action_probabilities(scorer(slates[:, :0]).double(), allowed, policy)
        return own, uniform, shares.amax(1, keepdim=True), 1 / count, shares.argmax(1) == slates[:, 0]
    shares = (
        action_probabilities(model.scores(rows.state, allowed, rows.candidates).double(), allowed, policy)
        * allowed
    )
    best = shares.argmax(1, keepdim=True)
    is_best = torch.arange(allowed.shape[1]) == best
    if rows.candidates is not None:  # Equal candidates are one action.
        vectors = rows.candidates.gather(1, best[..., None].expand(-1, 1, rows.candidates.shape[2]))
        is_best = (rows.candidates == vectors).all(-1)
    odds = [
        (each * chosen).sum(1, keepdim=True)
        for chosen in (rows.action, is_best)
        for each in (shares, allowed / count)
    ]
    return *odds, (rows.action & is_best).any(1)
