"""One feature, with all that is needed to transform it."""

from typing import Literal

from timeloom.pipeline.artifacts import Record

FeatureType = Literal[
    "binary",
    "probability",
    "continuous",
    "boxcox",
    "enum",
    "quantile",
    "continuous_action",
    "discrete_action",
    "clip_log",
    "untouched",
    "id_list",
    "id_score_list",
]


class Feature(Record):
    id: int
    name: str
    type: FeatureType
    reason: str = ""
    """Why it has this type."""
    low: float = 0.0
    high: float = 0.0
    """The range of the raw values; for a continuous action, its bounds."""
    mean: float = 0.0
    stddev: float = 1.0
    categories: dict[str, float] = {}
    """If its values are text, the number that stands for each."""

    @property
    def is_list(self) -> bool:
        return self.type in ("id_list", "id_score_list")
