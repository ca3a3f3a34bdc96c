"""Which settings of a command or a config name something to read."""

from collections.abc import Iterator, Mapping
from typing import Any

from timeloom.pipeline.redaction import FREE_FORM

ARTIFACTS = (
    "data",
    "model",
    "baseline",
    "policy",
    "require",
    "report",
    "training_data",
    "warm_start",
    "path",
)
TABLES_AND_FILES = (
    *("input", "dataset", "scores", "decisions", "outcomes", "snapshots"),
    *("space", "reagent_file", "reagent_action_file"),
)
_NOT_PATHS = ("logged", "tabular", "linear", "mlp", "conv")
"""Values of `baseline` and of a study's `model` that are keywords, not paths."""


def named_inputs(
    settings: Any, keys: tuple[str, ...] = ARTIFACTS + TABLES_AND_FILES, key: str = ""
) -> Iterator[str]:
    """The paths and URLs that are given under `keys`, at any depth of `settings`."""
    if isinstance(settings, Mapping):
        for name in settings.keys() - {*FREE_FORM, "map"}:
            yield from named_inputs(settings[name], keys, str(name).rpartition(".")[2])
    elif isinstance(settings, list | tuple):
        for item in settings:
            yield from named_inputs(item, keys, key)
    elif key in keys and not isinstance(settings, bool | None) and settings not in _NOT_PATHS:
        yield str(settings)
