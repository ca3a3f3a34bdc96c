"""Choosing among the allowed actions. Scores are [rows, actions]; `allowed` is the same shape, or None."""

import torch
from torch import Tensor

from timeloom.rl.settings import PolicySettings


def masked(scores: Tensor, allowed: Tensor | None) -> Tensor:
    """Barred actions get the lowest finite score, so that 0 times it is still 0."""
    return scores if allowed is None else scores.masked_fill(~allowed, torch.finfo(scores.dtype).min)


def masked_argmax(scores: Tensor, allowed: Tensor | None) -> Tensor:
    return masked(scores, allowed).argmax(-1)


def pick(values: Tensor, action: Tensor) -> Tensor:
    """`values[row, action[row]]`. Values are [rows, actions] or [rows, actions, more]."""
    if values.dim() == 2:
        return values.gather(1, action[:, None]).squeeze(1)
    return values.gather(1, action[:, None, None].expand(-1, 1, values.shape[2])).squeeze(1)


def action_probabilities(scores: Tensor, allowed: Tensor | None, policy: PolicySettings) -> Tensor:
    """The policy's distribution. A barred action has probability exactly 0."""
    scores = masked(scores, allowed)
    if policy.kind == "softmax":
        chosen = ((scores - scores.amax(-1, keepdim=True)) / policy.temperature).softmax(-1)
    else:
        chosen = torch.zeros_like(scores).scatter(-1, scores.argmax(-1, keepdim=True), 1.0)
    if not policy.epsilon:
        return chosen
    uniform = torch.ones_like(scores) if allowed is None else allowed.to(scores.dtype)
    return torch.lerp(chosen, uniform / uniform.sum(-1, keepdim=True), policy.epsilon)
