"""A trained policy as a plain callable on NumPy arrays, which is what collection and rollouts take."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from timeloom.pipeline.errors import DataError, UsageError, listing
from timeloom.pipeline.schema import Environment
from timeloom.pipeline.settings import parse_settings
from timeloom.pipeline.storage import PathLike
from timeloom.rl.model import Model, check_exploration
from timeloom.rl.model_files import SavedModel, load_model
from timeloom.rl.settings import PolicySettings

Decide = Callable[[NDArray[np.float32], NDArray[np.bool_] | None], NDArray[np.float64]]


class Policy:
    """From raw features and allowed actions to a decision. `load_policy` gives one."""

    def __init__(self, saved: SavedModel) -> None:
        self._model = saved.model
        actions = saved.manifest.actions
        self.model_id = saved.model_id
        self.gamma, self.time_unit = saved.manifest.gamma, saved.manifest.time_unit
        self.noise = saved.model.settings.policy.noise
        self.feature_names = [feature.name for feature in saved.manifest.features if not feature.is_list]
        self.action_names = list(actions.names) or [feature.name for feature in actions.features]

    def __call__(
        self, features: ArrayLike, allowed: ArrayLike | None = None, candidates: ArrayLike | None = None
    ) -> NDArray[np.float64]:
        """Each action's probability, as [rows, actions]; for continuous actions, the actions.

        `features` is [rows, `feature_names`], NaN where missing. `allowed` is [rows, actions]. A parametric
        policy takes `candidates`, [rows, candidates, `action_names`], and gives each its probability.
        """
        state = _checked("features", features, np.float32, (None, len(self.feature_names)))
        if (self._model.task.actions.kind == "parametric") != (candidates is not None):
            raise UsageError("a parametric policy needs candidates, and no other takes them")
        vectors = mask = None
        if candidates is not None:
            vectors = _checked(
                "candidates", candidates, np.float32, (len(state), None, len(self.action_names))
            )
        if allowed is not None:
            choices = len(self.action_names) if vectors is None else vectors.shape[1]
            mask = _checked("allowed", allowed, np.bool_, (len(state), choices))
            if len(empty := np.flatnonzero(~mask.any(axis=1))):
                raise DataError(f"no action is allowed in row {listing(empty)}")
        return decide(self._model, state, mask, vectors)

    def for_environment(self, environment: Environment) -> Decide:
        """This policy on an environment's features and actions, or an error if it does not fit them."""
        return environment_policy(self._model, environment)


def load_policy(model: PathLike, **exploration: Any) -> Policy:
    """The policy of a trained model.

    `kind`, `temperature`, `epsilon` and `noise` replace the exploration that was saved with it. That makes
    another policy, with a `model_id` of its own.
    """
    saved = load_model(model)
    policy = parse_settings(PolicySettings, dict(saved.manifest.policy) | exploration)
    check_exploration(saved.model.task, policy)
    saved.model.settings = saved.model.settings.model_copy(update={"policy": policy})
    return Policy(saved)


@torch.no_grad()
def decide(
    model: Model,
    state: NDArray[np.float32],
    allowed: NDArray[np.bool_] | None,
    candidates: NDArray[np.float32] | None = None,
) -> NDArray[np.float64]:
    if empty_lists := model.states.raw_width - state.shape[1]:
        state = np.pad(state, ((0, 0), (0, empty_lists)), constant_values=np.nan)
    mask, vectors = (None if array is None else torch.tensor(array) for array in (allowed, candidates))
    if model.task.actions.kind == "continuous":
        return model.actions(torch.tensor(state)).double().numpy()
    probabilities = model.probabilities(torch.tensor(state), mask, vectors).double()
    return (probabilities / probabilities.sum(dim=1, keepdim=True)).numpy()


def environment_policy(model: Model, environment: Environment) -> Decide:
    """State keys, action names and action keys are positions in the environment's vectors."""
    task = model.task
    width = int(np.prod(environment.observation_shape))
    columns = [feature.id for feature in task.features]
    trained_on = int(np.prod(task.environment.observation_shape)) if task.environment else len(columns)
    if trained_on != width or not set(columns) <= set(range(width)):
        names = listing(feature.name for feature in task.features)
        raise _misfit(environment, f"it takes the features {names}, and this has features 0 to {width - 1}")
    count = environment.action_count or len(environment.action_low)
    labels = list(task.actions.names) or [str(feature.id) for feature in task.actions.features]
    if (task.actions.kind == "continuous") != (environment.action_count is None):
        raise _misfit(environment, f"its actions are {task.actions.kind}")
    if sorted(labels) != sorted(map(str, range(count))):
        raise _misfit(environment, f"its actions are {listing(labels)}, and this has 0 to {count - 1}")
    ours = np.array(labels, dtype=np.int64)
    theirs, one_hot = np.argsort(ours), np.eye(count, dtype=np.float32)

    def act(features: NDArray[np.float32], allowed: NDArray[np.bool_] | None) -> NDArray[np.float64]:
        mask = None if allowed is None else allowed[:, ours]
        is_parametric = task.actions.kind == "parametric"
        candidates = np.broadcast_to(one_hot, (len(features), count, count)) if is_parametric else None
        return decide(model, features[:, columns], mask, candidates)[:, theirs]

    return act


def _misfit(environment: Environment, reason: str) -> DataError:
    return DataError(f"the model does not fit {environment.id}: {reason}")


def _checked(name: str, values: ArrayLike, kind: type, shape: tuple[int | None, ...]) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.asarray(values, dtype=kind)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be an array of numbers: {error}") from None
    if array.ndim != len(shape) or any(
        want not in (None, got) for want, got in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise UsageError(f"{name} has the shape {array.shape}, and this policy takes ({wanted})")
    return array
