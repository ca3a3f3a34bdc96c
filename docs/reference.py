"""Writes reference.md from the schema and the settings classes: make docs."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import pyarrow as pa
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from timeloom.jobs.run_config import RunConfig
from timeloom.pipeline.collection.settings import (
    CollectSettings,
    MinariExportSettings,
    MinariImportSettings,
    RolloutSettings,
)
from timeloom.pipeline.etl_settings import PrepareSettings, TimelineSettings, ValidateSettings
from timeloom.pipeline.features.settings import ReagentFileSettings
from timeloom.pipeline.predict_settings import PredictSettings
from timeloom.pipeline.replay.settings import PrioritizedSettings, ReplaySettings
from timeloom.pipeline.schema import columns
from timeloom.rl.algorithms.registry import ALGORITHMS, algorithm_class
from timeloom.rl.cpe.settings import EvaluateSettings, ScoreSettings
from timeloom.rl.serving.settings import ExportSettings, PublishSettings
from timeloom.rl.settings import TrainSettings
from timeloom.rl.study.settings import StudySettings

PAGE = Path(__file__).with_suffix(".md")

INTRODUCTION = """\
# Reference: columns and settings

`make docs` writes this page from the code.

A setting is a keyword argument in Python, `--set key=value` on the command line, and a key of the stage's
section in a run config. A dot stands for nesting: `network.hidden` is `network={"hidden": ...}` in Python."""

SECTIONS: dict[str, type[BaseModel]] = {
    "collect": CollectSettings,
    "validate": ValidateSettings,
    "timeline": TimelineSettings,
    "prepare": PrepareSettings,
    "features": ReagentFileSettings,
    "train": TrainSettings,
    "evaluate": EvaluateSettings,
    "evaluate --scores": ScoreSettings,
    "rollout": RolloutSettings,
    "export": ExportSettings,
    "publish": PublishSettings,
    "predict": PredictSettings,
    "study": StudySettings,
    "import-minari": MinariImportSettings,
    "export-minari": MinariExportSettings,
    "ReplayBuffer": ReplaySettings,
    "PrioritizedReplayBuffer": PrioritizedSettings,
    "run": RunConfig,
}


def page() -> str:
    parts = [INTRODUCTION, "## Logs and timelines", column_table()]
    for title, settings in SECTIONS.items():
        parts += [f"## {title}", *section(settings)]
        if settings is TrainSettings:
            parts += algorithm_sections()
    return "\n\n".join(parts) + "\n"


def column_table() -> str:
    rows = [
        (
            f"`{column.name}`",
            " or ".join(dict.fromkeys(f"`{type_name(each.type)}`" for each in (column, with_vectors))),
            column.in_log,
            column.meaning + (". A list with `multi_steps`" if column.per_step else ""),
        )
        for column, with_vectors in zip(columns("discrete"), columns("continuous"), strict=True)
    ]
    return table(("Column", "Type", "In a log", "Meaning"), rows)


def type_name(kind: pa.DataType) -> str:
    if pa.types.is_map(kind):
        return f"map<{type_name(kind.key_type)},{type_name(kind.item_type)}>"
    if pa.types.is_list(kind):
        return f"array<{type_name(kind.value_type)}>"
    return {"int64": "long", "bool": "boolean"}.get(str(kind), str(kind))


def section(settings: type[BaseModel]) -> Iterator[str]:
    """What a class inherits from one with a section of its own is not listed again."""
    titles = {kind: title for title, kind in SECTIONS.items()}
    parent = next((kind for kind in settings.__mro__[1:] if kind in titles), None)
    own = [name for name in settings.model_fields if not parent or name not in parent.model_fields]
    if parent and parent is not TrainSettings:
        yield f"Those of `{titles[parent]}`, and:"
    yield table(("Setting", "Default", "Meaning"), setting_rows(settings, own))


def algorithm_sections() -> Iterator[str]:
    for name, kinds in ALGORITHMS.items():
        for kind in kinds:
            algorithm = algorithm_class(name, kind)
            yield f"### {name}, for {kind} actions"
            if algorithm.settings_class is TrainSettings:
                yield "It has no settings of its own."
            else:
                yield from section(algorithm.settings_class)
            for title, values in (
                ("Its own defaults", algorithm.defaults),
                ("Online", algorithm.online_defaults),
            ):
                if values:
                    yield f"{title}: {', '.join(assignments(values))}."


def setting_rows(
    settings: type[BaseModel], names: Iterable[str], prefix: str = ""
) -> Iterator[tuple[str, ...]]:
    for name in names:
        field = settings.model_fields[name]
        if isinstance(field.default, BaseModel) and settings is not RunConfig:
            nested = type(field.default)
            yield from setting_rows(nested, nested.model_fields, f"{prefix}{name}.")
            continue
        meaning = " ".join((field.description or "").split())
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        if not all(f"`{choice}`" in meaning for choice in choices):
            meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        has_default = not field.is_required() and not isinstance(field.default, BaseModel | None)
        yield (
            f"`{prefix}{field.alias or name}`",
            f"`{as_text(field.default)}`" if has_default else "",
            meaning,
        )


def assignments(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from assignments(value, f"{prefix}{key}.")
        else:
            yield f"`{prefix}{key}={as_text(value)}`"


def as_text(value: object) -> str:
    return value if value and isinstance(value, str) else json.dumps(to_jsonable_python(value))


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows))
    first, *rest = (f"| {line} |" for line in lines)
    return "\n".join([first, "|---" * len(header) + "|", *rest])


if __name__ == "__main__":
    PAGE.write_text(page())
