"""What a command has to log. It is gathered in memory, so that no stage waits for the tracker."""

import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from timeloom.pipeline.redaction import redact, redact_settings
from timeloom.pipeline.storage.artifacts import content_id

_NEVER_LOGGED = ("conf", "options")
"""Settings for Spark and its connectors, whose credentials go by too many names to recognise."""
_LONGEST_KEY, _LONGEST_VALUE = 250, 6000
"""MLflow's limits."""


class Point(NamedTuple):
    key: str
    value: float
    milliseconds: int
    step: int


class Policy(NamedTuple):
    """A policy that has passed the gate."""

    model_id: str
    save: Callable[[Path, Any], None]
    """Writes it to a new folder as an MLflow model, given MLflow's description of that model."""
    register_as: str | None


@dataclass
class RunRecord:
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    points: list[Point] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    policy: Policy | None = None

    def add_settings(self, settings: Mapping[str, Any] | BaseModel, prefix: str = "") -> None:
        """Each setting under its dotted key, without credentials. A later value replaces an earlier."""
        for key, value in flattened(redact_settings(_plain(settings), keep=()), prefix):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            self.params[valid_key(key)] = redact(text)[:_LONGEST_VALUE]

    def add_tags(self, **tags: object) -> None:
        self.tags |= {key: redact(str(value))[:_LONGEST_VALUE] for key, value in tags.items() if value}

    def add_figures(
        self, stage: str, figures: Mapping[str, Any], step: int = 0, at: float | None = None
    ) -> None:
        """The finite numbers among `figures`, at any depth, as the metrics `stage/dotted.key`."""
        milliseconds = int(1000 * (at or time.time()))
        for key, value in flattened(figures, f"{stage}/"):
            if isinstance(value, int | float) and math.isfinite(value):
                self.points.append(Point(valid_key(key), float(value), milliseconds, step))

    def add_json(self, name: str, content: Any) -> None:
        self.files[name] = json.dumps(redact_settings(content, keep=()), indent=1).encode()

    def add_page(self, name: str, page: bytes) -> None:
        """A page shows a network's `arguments`, which a model must store whole."""
        self.files[name] = redact(page.decode()).encode()


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def valid_key(key: str) -> str:
    """`key` as MLflow accepts it. One that had to change ends in its digest, so that no two become one."""
    parts = (re.sub(r"[^\w.\- ]", "_", part).lstrip(".") or "_" for part in key.split("/"))
    valid = "/".join(parts)
    if valid == key and len(key) <= _LONGEST_KEY:
        return key
    return f"{valid[: _LONGEST_KEY - 9]}-{content_id(key)[:8]}"


def _plain(value: Any) -> Any:
    """JSON values. Any other object becomes its name, since its text may hold anything."""
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json", exclude_unset=True, by_alias=True)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if key not in _NEVER_LOGGED}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike | date | timedelta):
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    is_plain = isinstance(value, str | int | float | None)
    return value if is_plain else getattr(value, "__qualname__", type(value).__qualname__)
