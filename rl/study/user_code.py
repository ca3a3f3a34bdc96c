"""The functions, models and environments that a config names, in forms that can go to another process."""

import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import gymnasium

from timeloom.pipeline.artifacts import content_id
from timeloom.pipeline.collection.environments import EnvLike, import_module
from timeloom.pipeline.errors import UsageError, did_you_mean
from timeloom.pipeline.storage import Location

_MAIN = "__main__:"


@dataclass(frozen=True)
class _Imported:
    """Each process imports it for itself."""

    text: str
    setting: str

    @property
    def __name__(self) -> str:
        return self.text

    def __call__(self, *arguments: Any) -> Any:
        return _find(self.text, self.setting)(*arguments)


def named_function(text: str, setting: str) -> Callable[..., Any]:
    """What a script or a notebook defines cannot be imported, so it travels by value."""
    found = _find(text, setting)
    return found if text.startswith(_MAIN) else _Imported(text, setting)


def named_environment(text: str) -> EnvLike:
    """So does an id that this process has registered."""
    return _find(text, "env") if text.startswith(_MAIN) else gymnasium.registry.get(text, text)


def trained_policy(folder: str, temperature: float | None) -> "TrainedPolicy":
    place = Location.of(folder)
    path = place.path if place.is_local else place.url
    return TrainedPolicy(path, temperature, _load.__wrapped__(path, temperature, "").model_id)


@dataclass(frozen=True)
class TrainedPolicy:
    """Each process loads it once."""

    folder: str
    temperature: float | None
    model_id: str

    def for_environment(self, environment: Any) -> Any:
        return _load(self.folder, self.temperature, self.model_id).for_environment(environment)


def source_id(module: str) -> str:
    """A digest of a module's file. One without a file never gives the same twice."""
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    return content_id(file.read_bytes()) if file.is_file() else secrets.token_hex(10)


@lru_cache(maxsize=8)
def _load(folder: str, temperature: float | None, model_id: str) -> Any:
    from timeloom.rl.policy import load_policy

    policy = load_policy(folder, **({"kind": "softmax", "temperature": temperature} if temperature else {}))
    if model_id and policy.model_id != model_id:
        raise UsageError(f"the model at {Location.of(folder)} changed while the study ran")
    return policy


def _find(text: str, setting: str) -> Callable[..., Any]:
    module_name, _, name = text.partition(":")
    if not module_name or not name:
        raise UsageError(f'{setting} must name a function as module:name, not "{text}"')
    module = sys.modules.get(module_name) or import_module(module_name, setting)
    found: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(found):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise UsageError(f'{setting}: {module_name} has no function "{name}". {did_you_mean(name, known)}')
    return found
