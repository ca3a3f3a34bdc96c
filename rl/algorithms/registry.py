"""Which class an algorithm's name stands for, and its settings with their defaults."""

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from timeloom.pipeline.dataset import DatasetManifest
from timeloom.pipeline.errors import UsageError, did_you_mean, listing
from timeloom.pipeline.schema import ActionKind
from timeloom.pipeline.settings import merged, parse_settings
from timeloom.rl.settings import TrainSettings

if TYPE_CHECKING:
    from timeloom.rl.algorithms.algorithm import Algorithm

ALGORITHMS: dict[str, dict[ActionKind, str]] = {
    "bc": {"discrete": "bc:DiscreteBC", "continuous": "bc:ContinuousBC"},
    "bcq": {"discrete": "bcq:BCQ"},
    "c51": {"discrete": "c51:C51"},
    "cql": {"discrete": "cql:DiscreteCQL", "continuous": "cql:ContinuousCQL"},
    "crr": {"discrete": "crr:DiscreteCRR", "continuous": "crr:ContinuousCRR"},
    "ddpg": {"continuous": "ddpg:DDPG"},
    "dqn": {"discrete": "dqn:DQN"},
    "iql": {"continuous": "iql:IQL"},
    "mdn_rnn": dict.fromkeys(("discrete", "continuous"), "mdn_rnn:MdnRnn"),
    "parametric_dqn": {"parametric": "parametric_dqn:ParametricDQN"},
    "ppo": {"discrete": "ppo:PPO"},
    "qrdqn": {"discrete": "qrdqn:QRDQN"},
    "reinforce": {"discrete": "reinforce:Reinforce"},
    "reward": dict.fromkeys(("discrete", "parametric", "continuous", "slate"), "reward:Reward"),
    "sac": {"continuous": "sac:SAC"},
    "seq2slate": {"slate": "seq2slate:Seq2Slate"},
    "slateq": {"slate": "slateq:SlateQ"},
    "synthetic_reward": dict.fromkeys(
        ("discrete", "parametric", "continuous"), "synthetic_reward:SyntheticReward"
    ),
    "td3": {"continuous": "td3:TD3"},
    "td3_bc": {"continuous": "td3_bc:TD3BC"},
}
OFFLINE_DEFAULTS: dict[ActionKind, str] = {
    "discrete": "cql",
    "parametric": "parametric_dqn",
    "continuous": "cql",
    "slate": "seq2slate",
}
ONLINE_DEFAULTS: dict[ActionKind, str] = {
    "discrete": "dqn",
    "parametric": "parametric_dqn",
    "continuous": "sac",
}


def offline_default(dataset: DatasetManifest) -> str:
    """SlateQ needs each position's reward, and pays where a slate has a future."""
    slates, has_future = dataset.actions.slates, dataset.splits["train"].longest_episode > 1
    if slates and has_future and "position_rewards" in slates.columns:
        return "slateq"
    return OFFLINE_DEFAULTS[dataset.actions.kind]


def action_kinds(name: object) -> list[ActionKind]:
    if not isinstance(name, str) or name not in ALGORITHMS:
        raise UsageError(f'unknown algorithm "{name}". {did_you_mean(str(name), ALGORITHMS)}')
    return list(ALGORITHMS[name])


def algorithm_class(name: str, kind: ActionKind) -> "type[Algorithm[Any]]":
    if kind not in (kinds := action_kinds(name)):
        fitting = [other for other, classes in ALGORITHMS.items() if kind in classes]
        raise UsageError(
            f"{name} takes {' or '.join(kinds)} actions, and these are {kind}. "
            f"Choose from: {listing(fitting, most=20)}."
        )
    module, _, attribute = ALGORITHMS[name][kind].partition(":")
    found: type[Algorithm[Any]] = getattr(importlib.import_module(f"{__package__}.{module}"), attribute)
    return found


def is_policy(name: str) -> bool:
    return algorithm_class(name, action_kinds(name)[0]).is_policy


def resolve_settings(
    values: Mapping[str, Any], kind: ActionKind, *, online: bool = False, where: str = ""
) -> TrainSettings:
    """The user's settings over the algorithm's defaults."""
    name = values.get("algorithm") or (ONLINE_DEFAULTS if online else OFFLINE_DEFAULTS)[kind]
    algorithm = algorithm_class(name, kind)
    if online and not algorithm.is_policy:
        raise UsageError(f"{name} learns from a dataset only. Collect and prepare one, and give --data.")
    layers = (algorithm.defaults, algorithm.online_defaults if online else {}, values, {"algorithm": name})
    return parse_settings(algorithm.settings_class, merged(*layers), where)


def check_settings(values: Mapping[str, Any], where: str) -> None:
    """Refuse settings that suit no kind of action, for when the kind is not known yet."""
    errors = []
    for kind in action_kinds(values["algorithm"]) if values.get("algorithm") else OFFLINE_DEFAULTS:
        try:
            resolve_settings(values, kind, where=where)
        except UsageError as error:
            errors.append(error)
        else:
            return
    raise min(errors, key=lambda error: str(error).count("\n"))
