"""Which class an algorithm's name stands for, and its settings with their defaults."""

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from timeloom.pipeline.errors import UsageError, did_you_mean, listing
from timeloom.pipeline.formats.schema import ActionKind
from timeloom.pipeline.settings import merged, parse_settings
from timeloom.rl.settings import TrainSettings

if TYPE_CHECKING:
    from timeloom.rl.algorithms.algorithm import Algorithm

ALGORITHMS: dict[str, dict[ActionKind, str]] = {
    "bc": {"discrete": "bc:DiscreteBC", "continuous": "bc:ContinuousBC"},
    "bcq": {"discrete": "value.bcq:BCQ"},
    "c51": {"discrete": "value.c51:C51"},
    "cql": {
        "discrete": "value.cql:DiscreteCQL",
        "parametric": "value.cql:ParametricCQL",
        "continuous": "value.cql:ContinuousCQL",
    },
    "crr": {"discrete": "actor_critic.crr:DiscreteCRR", "continuous": "actor_critic.crr:ContinuousCRR"},
    "ddpg": {"continuous": "actor_critic.ddpg:DDPG"},
    "dqn": {"discrete": "value.dqn:DQN"},
    "effect_net": dict.fromkeys(("discrete", "parametric"), "effects.network:EffectNet"),
    "effect_trees": dict.fromkeys(("discrete", "parametric"), "effects.trees:EffectTrees"),
    "iql": {"continuous": "actor_critic.iql:IQL"},
    "mdn_rnn": dict.fromkeys(("discrete", "continuous"), "auxiliary.mdn_rnn:MdnRnn"),
    "parametric_dqn": {"parametric": "value.parametric_dqn:ParametricDQN"},
    "ppo": {"discrete": "actor_critic.ppo:PPO"},
    "qrdqn": {"discrete": "value.qrdqn:QRDQN"},
    "reinforce": {"discrete": "actor_critic.reinforce:Reinforce"},
    "reward": dict.fromkeys(("discrete", "parametric", "continuous", "slate"), "auxiliary.reward:Reward"),
    "sac": {"continuous": "actor_critic.sac:SAC"},
    "seq2slate": {"slate": "slate.seq2slate:Seq2Slate"},
    "slateq": {"slate": "slate.slateq:SlateQ"},
    "synthetic_reward": dict.fromkeys(
        ("discrete", "parametric", "continuous"), "auxiliary.synthetic_reward:SyntheticReward"
    ),
    "td3": {"continuous": "actor_critic.td3:TD3"},
    "td3_bc": {"continuous": "actor_critic.td3_bc:TD3BC"},
}
OFFLINE_DEFAULTS: dict[ActionKind, tuple[str, ...]] = {
    "discrete": ("cql", "effect_trees", "effect_net"),
    "parametric": ("cql", "parametric_dqn", "effect_trees", "effect_net"),
    "continuous": ("cql",),
    "slate": ("seq2slate",),
}
"""Where no algorithm is named, settings belong to the first of these that takes them all."""
ONLINE_DEFAULTS: dict[ActionKind, str] = {
    "discrete": "dqn",
    "parametric": "parametric_dqn",
    "continuous": "sac",
}


def default_algorithm(values: Mapping[str, Any], kind: ActionKind, preferred: str | None = None) -> str:
    """The offline default that takes these settings. If none does, the one that knows the most of them."""

    def misfits(name: str) -> tuple[int, bool, bool]:
        unknown = values.keys() - algorithm_class(name, kind).settings_class.model_fields.keys()
        try:
            resolve_settings({**values, "algorithm": name}, kind)
        except UsageError:
            return len(unknown), True, name != preferred
        return 0, False, name != preferred

    return min(OFFLINE_DEFAULTS[kind], key=misfits)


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


def is_boosted(name: str) -> bool:
    return algorithm_class(name, action_kinds(name)[0]).is_boosted


def resolve_settings(
    values: Mapping[str, Any], kind: ActionKind, *, online: bool = False, where: str = ""
) -> TrainSettings:
    """The user's settings over the algorithm's defaults."""
    name = values.get("algorithm") or (ONLINE_DEFAULTS[kind] if online else default_algorithm(values, kind))
    algorithm = algorithm_class(name, kind)
    if online and (algorithm.is_boosted or not algorithm.is_policy):
        raise UsageError(f"{name} learns from a dataset only. Collect and prepare one, and give --data.")
    preset = algorithm.presets.get(str(values.get("preset")), {})
    defaults = (algorithm.defaults, algorithm.online_defaults if online else {}, preset)
    layers = (*defaults, values, {"algorithm": name})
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
