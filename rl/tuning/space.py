"""The search space: for each algorithm, the ranges and choices of its settings."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import model_validator

from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.formats.dataset import DatasetManifest
from timeloom.pipeline.formats.schema import ActionKind
from timeloom.pipeline.redaction import redact_settings
from timeloom.pipeline.settings import Settings, merged, parse_settings
from timeloom.rl.algorithms.registry import action_kinds, is_policy, resolve_settings
from timeloom.rl.settings import TrainSettings
from timeloom.rl.training.choice.defaults import sole_default
from timeloom.rl.tuning.default_spaces import default_algorithms, default_ranges

Values = dict[str, Any]
"""Settings by their dotted keys, as `--set` takes them."""

_NOT_SEARCHED = {
    **dict.fromkeys(("gamma", "time_unit", "reward_boost", "constraints"), "defines what trials aim for"),
    "warm_start": "names an input",
    "algorithm": "is the key above the settings",
    "online": "applies to training in an environment",
}
_FORM = "{cql: {cql_weight: {low: 0.01, high: 1, log: true}, batch_size: [128, 512]}}"


class _Range(Settings):
    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be less than high")
        if self.log and self.low <= 0:
            raise ValueError("a range with `log` must lie above 0")
        return self


@dataclass(frozen=True)
class Space:
    algorithms: dict[str, dict[str, BaseDistribution]]
    """Each algorithm's distributions, by dotted key. A choice is the JSON text of its value."""
    at_defaults: tuple[str, ...] = ()
    """The algorithms that first get a trial with their own defaults."""

    @classmethod
    def of(cls, given: Mapping[str, Any] | None, shared: Mapping[str, Any], dataset: DatasetManifest) -> Self:
        """The user's space, or else the default one. `shared` are the settings of `train` for all trials."""
        kind, named = dataset.actions.kind, shared.get("algorithm")
        if given is None:
            names = [named] if named else default_algorithms(dataset)
            names = [name for name in names if _takes(name, shared, kind)]
            own = dict.fromkeys(names or [resolve_settings(shared, kind).algorithm])
        else:
            own = _by_algorithm(given)
        algorithms = {}
        for name, ranges in own.items():
            if ranges is None:
                ranges = {k: v for k, v in default_ranges(name, dataset).items() if not _has(shared, k)}
            algorithms[name] = _distributions(name, ranges, shared, kind)
        if given is not None:
            return cls(algorithms)
        usual = named or (sole_default(dataset, shared) or list(own))[0]
        return cls(algorithms, tuple(name for name in own if name != usual))

    def described(self) -> dict[str, Values]:
        """In the form that a user writes."""
        return {
            name: {key: _described(each) for key, each in own.items()}
            for name, own in self.algorithms.items()
        }


def check_space(given: Mapping[str, Any] | None, shared: Mapping[str, Any]) -> None:
    """Refuse an algorithm's ranges if they suit no kind of action, for when the kind is not known yet."""
    for name, ranges in ({} if given is None else _by_algorithm(given)).items():
        errors = []
        for kind in action_kinds(name):
            try:
                _distributions(name, ranges or {}, shared, kind)
            except UsageError as error:
                errors.append(error)
        if len(errors) == len(action_kinds(name)):
            raise errors[0]


def check_policy(algorithm: str) -> None:
    if not is_policy(algorithm):
        raise UsageError(f"{algorithm} learns no policy, and tune compares policies. Use train.")


def nested(values: Values) -> dict[str, Any]:
    """Dotted keys as the nested settings that `train` takes."""
    layers = (reduce(lambda inner, part: {part: inner}, key.split(".")[::-1], values[key]) for key in values)
    return merged(*layers)


def _by_algorithm(given: Mapping[str, Any]) -> dict[str, Any]:
    if not given:
        raise UsageError(f"the space is empty. Give each algorithm its settings, as in {_FORM}.")
    for name, ranges in given.items():
        if not isinstance(ranges, Mapping | None) or name in TrainSettings.model_fields:
            raise UsageError(f'in the space, "{name}" must be an algorithm with its settings, as in {_FORM}')
        check_policy(name)
    return dict(given)


def _distributions(
    algorithm: str, ranges: Mapping[str, Any], shared: Mapping[str, Any], kind: ActionKind
) -> dict[str, BaseDistribution]:
    resolve_settings(base := {**shared, "algorithm": algorithm}, kind, where=f"space.{algorithm}.")
    return {key: _distribution(key, each, base, kind) for key, each in _leaves(ranges)}


def _takes(algorithm: str, settings: Mapping[str, Any], kind: ActionKind) -> bool:
    try:
        resolve_settings({**settings, "algorithm": algorithm}, kind)
    except UsageError:
        return False
    return True


def _has(settings: Any, key: str) -> bool:
    for part in key.split("."):
        if part not in (settings := dict(settings)):
            return False
        settings = settings[part]
    return True


def _leaves(ranges: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in ranges.items():
        if isinstance(value, Mapping) and value and not value.keys() & _Range.model_fields.keys():
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _distribution(key: str, given: Any, base: dict[str, Any], kind: ActionKind) -> BaseDistribution:
    """Every choice and both ends of a range are checked, so that a mistake shows before any trial."""
    where, top = f"space.{base['algorithm']}.", key.partition(".")[0]
    if top in _NOT_SEARCHED:
        raise UsageError(f'"{where}{key}" cannot be searched: {top} {_NOT_SEARCHED[top]}. Leave it out.')

    def checked(value: Any) -> Any:
        if redact_settings(text := json.loads(json.dumps(nested({key: value})))) != text:
            raise UsageError(f'"{where}{key}" holds a credential, which the trials would store. Use --set.')
        try:
            settings = resolve_settings(merged(base, nested({key: value})), kind, where=where)
        except UsageError as error:
            if f'"{where}{top}' in str(error):
                raise
            return value  # It does not go with another setting, which may be searched too.
        return reduce(lambda inner, part: inner[part], key.split("."), settings.model_dump(mode="json"))

    if isinstance(given, Mapping) and given:
        ends = parse_settings(_Range, given, f"{where}{key}.")
        if {type(checked(ends.low)), type(checked(ends.high))} == {int}:
            return IntDistribution(int(ends.low), int(ends.high), log=ends.log)
        return FloatDistribution(ends.low, ends.high, log=ends.log)
    if not (choices := given if isinstance(given, list | tuple) else [given]):
        raise UsageError(f'"{where}{key}" has no choices. Give a value, a list, or low and high.')
    for each in choices:
        checked(each)
    return CategoricalDistribution(list(dict.fromkeys(map(json.dumps, choices))))


def _described(distribution: BaseDistribution) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return [json.loads(str(each)) for each in distribution.choices]
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    return {"low": distribution.low, "high": distribution.high, "log": distribution.log}
