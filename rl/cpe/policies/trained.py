"""A trained model as a target policy."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.settings import parse_settings
from timeloom.rl.algorithms.effects.trees import SHARE, TreeSettings
from timeloom.rl.cpe.data.encoding import Actor, FeatureEncoder
from timeloom.rl.cpe.policies.target import TargetPolicy, among_known
from timeloom.rl.limits import REPRICING, Guardrails
from timeloom.rl.models.files import SavedModel
from timeloom.rl.models.model import Model, check_exploration
from timeloom.rl.settings import PolicySettings


class ModelPolicy(TargetPolicy):
    """It runs the model's weights as they are at the time, so it also serves during training."""

    def __init__(self, model: Model) -> None:
        self.model, self.features = model, model.task.features
        self.noise, self.action_features = model.settings.policy.noise, model.task.actions.features

    def actor(self, encoder: FeatureEncoder) -> Actor:
        model = self.model
        own_state, own_candidates = encoder.state_for(model.task), encoder.candidates_for(model.task)

        @torch.no_grad()
        def act(state: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
            state = own_state(state).to(model.device)
            if model.task.actions.kind == "continuous":
                return model.actions(state).cpu()
            choices = (allowed, None if candidates is None else own_candidates(candidates))
            moved = (None if each is None else each.to(model.device) for each in choices)
            return model.probabilities(state, *moved).cpu()

        return among_known(act, model.task.action_names, encoder)


def is_exploring(policy: PolicySettings) -> bool:
    """Whether a model with these settings ever takes another action than its best."""
    return bool(policy.epsilon or policy.noise or policy.kind == "softmax")


def with_exploration(model: Model, changes: Mapping[str, Any]) -> Model:
    """A model that shares these weights, with `changes` to its `policy` settings."""
    policy = parse_settings(PolicySettings, dict(model.settings.policy) | dict(changes), "policy.")
    check_exploration(model.task, policy)
    changed = copy.copy(model)
    changed.settings = model.settings.model_copy(update={"policy": policy})
    return changed


def saved_with_exploration(saved: SavedModel, changes: Mapping[str, Any]) -> SavedModel:
    """The same for a saved model, whose `model_id` follows."""
    return replace(saved, model=with_exploration(saved.model, changes)) if changes else saved


def limits_at_risk(saved: SavedModel) -> Guardrails:
    """A model's constraints, if it now explores otherwise than when its prices were set."""
    if not saved.manifest.budget or saved.model.settings.policy == saved.manifest.policy:
        return {}
    settings = saved.model.settings
    assert isinstance(settings, TreeSettings)
    if shares := [name for name in settings.constraints if name.startswith(SHARE)]:
        raise UsageError(f"at another exploration the model may break its limit on {shares[0]}. {REPRICING}")
    return settings.constraints
