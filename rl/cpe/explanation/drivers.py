"""Permutation importance: how much the policy's choice changes when one feature is another row's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from timeloom.pipeline.features.id_slots import state_width
from timeloom.pipeline.formats.dataset import NO_ACTION
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.actions.kind import ActionKind
from timeloom.rl.cpe.policies.target import TargetPolicy
from timeloom.rl.cpe.policies.trained import ModelPolicy
from timeloom.rl.cpe.slates.encoding import SlateEncoder
from timeloom.rl.cpe.slates.mix import slate_mix
from timeloom.rl.report.schema import Driver
from timeloom.rl.settings import PolicySettings

Decide = Callable[[Batch], Tensor]
"""From raw rows to [rows, n]. Half the L1 distance between two such rows is the share that differs."""
Swap = Callable[[Batch, Batch], Batch]
"""Some rows, with one feature taken from as many others."""

_DECISIONS = 25_000
"""About so many are made to screen all features, and at most as many again to rank the strongest."""
_LEAST_ROWS, _MOST_ROWS = 64, 2048
_STRONGEST = 12
_ROUNDING = 1e-6


def find_drivers(
    kind: ActionKind, policy: TargetPolicy, raw: Batch, seed: int
) -> tuple[list[Driver], list[Driver]]:
    """The features of the state, and those of the candidates, that change some choice in the `raw` rows."""
    features, mass = kind.encoder.features, raw.mass.double().numpy()
    edges = pairwise(accumulate((state_width([each]) for each in features), initial=0))
    entries = () if raw.candidates is None else kind.actions.features
    swaps = [_state_swap(slice(*each)) for each in edges] + [*map(_candidate_swap, range(len(entries)))]
    drawn = np.random.default_rng(seed).choice(len(raw), (2, _MOST_ROWS), p=mass / mass.sum())
    decide, decisions = _decider(kind, policy), _DECISIONS / _cost(raw)

    def rows_for(count: int) -> int:
        return int(np.clip(decisions / max(count, 1), _LEAST_ROWS, _MOST_ROWS))

    def changes(chosen: Sequence[Swap]) -> list[float]:
        own, others = (raw[torch.from_numpy(each[: rows_for(len(chosen))])] for each in drawn)
        before = decide(own)
        return [float((decide(swap(own, others)) - before).abs().sum(1).mean()) / 2 for swap in chosen]

    found = np.array(changes(swaps))
    strongest = np.argsort(-found, kind="stable")[: min(_STRONGEST, np.count_nonzero(found > _ROUNDING))]
    if len(strongest) and rows_for(len(strongest)) > rows_for(len(swaps)):
        found[strongest] = changes([swaps[at] for at in strongest])
    names = [each.name for each in (*features, *entries)]
    ranked = [at for at in np.argsort(-found, kind="stable") if found[at] > _ROUNDING]
    drivers = {at: Driver(feature=names[at], importance=found[at]) for at in ranked}
    return (
        [each for at, each in drivers.items() if at < len(features)],
        [each for at, each in drivers.items() if at >= len(features)],
    )


def _cost(raw: Batch) -> float:
    """The work of one decision, in those among discrete actions."""
    if raw.candidates is None:
        return 1
    positions = 1 if raw.action.dim() == 1 else raw.action.shape[1]
    return max(1, raw.candidates.shape[1] / 4) * positions


def _state_swap(columns: slice) -> Swap:
    def swap(own: Batch, others: Batch) -> Batch:
        state = own.state.clone()
        state[:, columns] = others.state[:, columns]
        return replace(own, state=state)

    return swap


def _candidate_swap(entry: int) -> Swap:
    def swap(own: Batch, others: Batch) -> Batch:
        assert own.candidates is not None
        assert others.candidates is not None
        values, candidates = others.candidates[..., entry], own.candidates.clone()
        pool = values.flatten() if others.allowed is None else values[others.allowed]
        candidates[..., entry] = pool[torch.randint(len(pool), values.shape)]
        return replace(own, candidates=candidates)

    return swap


def _decider(kind: ActionKind, policy: TargetPolicy) -> Decide:
    if kind.actions.slates:
        assert isinstance(policy, ModelPolicy)
        return lambda raw: torch.cat(
            [_likeliest_slates(kind, policy, each) for each in raw.split(kind.rows_at_once(raw.allowed))]
        )
    actor, scale = policy.actor(kind.encoder), torch.ones(1)
    if not kind.has_choices:  # A move from one bound to the other in every entry changes the whole action.
        spans = torch.tensor([each.high - each.low for each in kind.actions.features])
        scale = (2 / len(spans) / spans).where(spans > 0, 0.0)
    return lambda raw: scale * kind.act(actor, raw.state, raw.allowed, raw.candidates)


def _likeliest_slates(kind: ActionKind, policy: ModelPolicy, raw: Batch) -> Tensor:
    """The candidate in each position without any exploration, whose draws would count as changes."""
    assert raw.allowed is not None
    scorer, lengths = SlateEncoder(kind.encoder).scorer(policy.model, raw), (raw.action != NO_ACTION).sum(1)
    mix = slate_mix(scorer, raw.allowed, PolicySettings(), lengths, raw.action.shape[1], 1)
    return mix.marginals.flatten(1) / lengths[:, None]
