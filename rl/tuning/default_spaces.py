"""What is searched for each kind of action, unless the user gives a space."""

from typing import Any

from timeloom.pipeline.formats.dataset import DatasetManifest
from timeloom.pipeline.formats.schema import ActionKind
from timeloom.rl.algorithms.registry import is_boosted
from timeloom.rl.training.choice.defaults import steps_for_size


def _log(low: float, high: float) -> dict[str, Any]:
    return {"low": low, "high": high, "log": True}


_LEARNING = {"learning_rate": _log(3e-4, 5e-3)}
_BOOTSTRAPPED = _LEARNING | {"target_rate": _log(0.01, 0.15), "network.hidden": [[64, 64], [128, 128]]}
_CAUTION = {"caution": {"low": 0, "high": 2}}
_Q_LEARNING = _BOOTSTRAPPED | {"weight_decay": _log(0.03, 1), "logged_share": {"low": 0, "high": 0.75}}
_CHOICES: dict[str, dict[str, Any]] = {
    "effect_trees": _CAUTION | {"improvements": {"low": 1, "high": 5}},
    "effect_net": _CAUTION | _LEARNING | {"units": [16, 32, 64]},
    "cql": _Q_LEARNING | {"cql_weight": _log(0.003, 1), "narrow_weight": _log(0.004, 0.4)},
}
_SPACES: dict[ActionKind, dict[str, dict[str, Any]]] = {
    "discrete": _CHOICES | {"bcq": _Q_LEARNING | {"drop_threshold": {"low": 0.02, "high": 0.5}}},
    "parametric": _CHOICES,
    "continuous": {
        "cql": _BOOTSTRAPPED | {"cql_weight": _log(0.01, 3), "narrow_weight": _log(0.01, 3)},
        "td3_bc": _BOOTSTRAPPED | {"q_weight": _log(2, 300)},
        "iql": _BOOTSTRAPPED | {"expectile": {"low": 0.7, "high": 0.97}, "inverse_temperature": _log(3, 100)},
    },
    "slate": {
        "seq2slate": _LEARNING | {"width": [16, 32, 64], "layers": [1, 2], "clamp_max": _log(2, 50)},
        "slateq": _BOOTSTRAPPED | {"maxq": [False, True]},
    },
}


def default_algorithms(dataset: DatasetManifest) -> list[str]:
    """Those that can learn from this log, with the usual default first."""
    names, slates = list(_SPACES[dataset.actions.kind]), dataset.actions.slates
    if slates and "position_rewards" not in slates.columns:
        return ["seq2slate"]
    return names[::-1] if slates and dataset.splits["train"].longest_episode > 1 else names


def default_ranges(algorithm: str, dataset: DatasetManifest) -> dict[str, Any]:
    """In the form that a user writes. A network also gets enough steps for several passes over the log."""
    kind = dataset.actions.kind
    ranges = _SPACES[kind].get(algorithm, _BOOTSTRAPPED)
    if is_boosted(algorithm):
        return ranges
    return ranges | steps_for_size(algorithm, dataset)
