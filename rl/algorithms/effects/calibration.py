"""How far held-out rows bear out an ensemble's effects, measured while it learns."""

import torch
from torch import Tensor, nn

_DOUBT = 0.5
"""The prior standard deviation of the factor on the effects, around 1."""
_FASTEST_RATE = 0.01
_RECENT = 5
"""The running means reach back over no more than about one in this many of the updates so far."""


class Calibration(nn.Module):
    """A mix of the effects and the logger's probability, by a running regression on held-out rows.

        outcome = scale * contrast . effects + credit * contrast . probabilities

    The contrast is the taken choice's indicator less the logger's probabilities. Where the effects are mostly
    noise and the logger chooses well, this hands the decision back to it. The state is frozen parameters, so
    that it is saved with the networks, and all processes share it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)
        self.credit = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.moments = nn.Parameter(torch.zeros(7), requires_grad=False)
        self.updates = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, effects: Tensor, probabilities: Tensor) -> Tensor:
        """[rows, choices, members], from the same and the logger's [rows, choices]."""
        return self.scale * effects + self.credit * probabilities[..., None]

    @torch.no_grad()
    def add(
        self,
        outcome: Tensor,
        contrast: Tensor,
        effects: Tensor,
        probabilities: Tensor,
        weight: Tensor,
        rows: int,
    ) -> None:
        """Take in a batch from a log of `rows`. `effects`, [rows, choices], were learned without the row."""
        explained, favoured = (contrast * effects).sum(-1), (contrast * probabilities).sum(-1)
        left, size = outcome - explained, contrast.square().sum(-1)
        products = [explained * explained, explained * favoured, favoured * favoured]
        products += [explained * left, favoured * left, size, weight * size * left * left]
        # The means span one pass over the log, once the effects have stopped changing fast.
        rate = (_RECENT / (self.updates + _RECENT)).clamp(min=min(len(outcome) / rows, _FASTEST_RATE))
        self.moments.lerp_((torch.stack(products) * weight).mean(-1), rate)
        self.updates.add_(1)
        self._solve((len(outcome) / rate).clamp(max=rows))

    def _solve(self, rows: Tensor) -> None:
        """The posterior means, by Cramer's rule: torch's solvers read their status back from the device."""
        explained, shared, favoured, to_scale, to_credit, size, noise = self.moments.double().unbind()
        # The variance of an estimate from so many rows, times the mean square of its regressor.
        doubt = (noise / (size + 1e-30) / rows).clamp(min=1e-12)
        # Under the prior, being the favourite is worth about as much as a typical effect.
        first, second = explained + doubt / _DOUBT**2, favoured + doubt * (size + 1e-12) / (explained + 1e-12)
        determinant = (first * second - shared**2).clamp(min=1e-60)
        change = ((to_scale * second - to_credit * shared) / determinant).clamp(min=-1)
        self.scale.copy_(1 + change)
        self.credit.copy_((to_credit - change * shared) / second)
