"""The settings of `export`."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from timeloom.pipeline.settings import Settings
from timeloom.rl.cpe.settings import ExplorationSettings
from timeloom.rl.limits import Guardrails

ONNX, PT2 = ".onnx", ".pt2"


def _as_text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _names_a_format(path: str) -> str:
    if not path.lower().endswith((ONNX, PT2)):
        raise ValueError(f"the file's name gives its format, so it must end in {ONNX} or {PT2}")
    return path


Path = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]


class _SharedSettings(Settings):
    sparse: bool = False
    """Export the sparse form, which takes features as lengths, keys and values rather than as a matrix."""
    policy: ExplorationSettings = ExplorationSettings()
    """Export at another level of exploration, which is another `model_id` and needs its own report."""
    guardrails: Guardrails = {}
    """Further limits that the report must meet, by metric, such as `{unsubscribe: {max_rise: 1%}}`."""


class ExportSettings(_SharedSettings):
    require: Path | None = None
    """The path of a report. The file is written only if the report is of this model and its verdict is
    "better"."""


class PublishSettings(_SharedSettings):
    output: Annotated[Path, AfterValidator(_names_a_format)]
    """The `.onnx` or `.pt2` file to write, or replace, when a model passes the gate."""
