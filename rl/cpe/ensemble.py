"""Several small networks that run as one, each fitted to its own resample of the log."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, leaky_relu

from timeloom.rl.cpe.transitions import Situations

MEMBERS = 5
_BATCH_SIZE = 128
_STEPS_AT_ONCE = 50
_VALUES_AT_ONCE = 2**22
_LEARNING_RATE = 1e-2
_BETAS = (0.9, 0.99)


class Ensemble(nn.Module):
    """From a state, and `extra` further inputs, to `outputs` numbers for each choice."""

    def __init__(
        self, like: Situations, extra: int, outputs: int, width: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self._outputs = outputs
        inputs = like.state.shape[-1] + extra
        self.row_size = inputs + (like.policy if like.candidates is None else like.candidates)[0].numel()
        if like.candidates is None:
            sizes = (inputs, width, width, like.policy.shape[-1] * outputs)
        else:
            sizes = (inputs + like.candidates.shape[-1], width, width, outputs)

        def drawn(fan_in: int, *shape: int) -> Tensor:
            bound = max(fan_in, 1) ** -0.5
            return torch.empty(MEMBERS, *shape).uniform_(-bound, bound, generator=generator)

        self.weights = nn.ParameterList(drawn(above, above, below) for above, below in pairwise(sizes))
        self.biases = nn.ParameterList(drawn(above, 1, below) for above, below in pairwise(sizes))

    def forward(self, inputs: Tensor, candidates: Tensor | None) -> Tensor:
        """[members, rows, choices, outputs]. Inputs without a members axis go to every member."""
        rows = inputs.shape[-2]
        hidden = inputs.expand(MEMBERS, -1, -1)
        if candidates is not None:
            candidates = candidates.expand(MEMBERS, -1, -1, -1)
            beside = hidden[:, :, None].expand(-1, -1, candidates.shape[2], -1)
            hidden = torch.cat([beside, candidates], -1).flatten(1, 2)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if layer:  # LayerNorm keeps the outputs bounded far from the data, and bootstrapping stable.
                hidden = leaky_relu(layer_norm(hidden, hidden.shape[-1:]))
            hidden = torch.baddbmm(bias, hidden, weight)
        return hidden.view(MEMBERS, rows, -1, self._outputs)


def descend(
    network: Ensemble,
    losses: Callable[[Tensor], Iterator[Tensor]],
    unit: Tensor,
    steps: int,
    generator: torch.Generator,
    emphasis: Tensor | float = 1.0,
) -> Iterator[int]:
    """Take a step on each of `losses(rows)`, where rows is [steps, members, batch]. Yields the steps done.

    Each member draws rows by its own random weights on the units: the Bayesian bootstrap (Rubin 1981).
    """
    weights = torch.empty(MEMBERS, int(unit.max()) + 1, dtype=torch.float64).exponential_(generator=generator)
    cumulative = (weights[:, unit] * emphasis).cumsum(1)
    optimizer = torch.optim.Adam(network.parameters(), betas=_BETAS, fused=True)
    at_once = max(1, min(_STEPS_AT_ONCE, _VALUES_AT_ONCE // (MEMBERS * _BATCH_SIZE * network.row_size)))
    for start in range(0, steps, at_once):
        count = min(at_once, steps - start)
        drawn = torch.rand(MEMBERS, count * _BATCH_SIZE, dtype=torch.float64, generator=generator)
        rows = torch.searchsorted(cumulative, drawn * cumulative[:, -1:]).view(MEMBERS, count, -1)
        for step, loss in enumerate(losses(rows.transpose(0, 1).contiguous()), start):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            yield step + 1
