"""The stored form of a monitoring report: monitor.json."""

from typing import Any, ClassVar, Literal

from timeloom.pipeline.storage.artifacts import Manifest, Record
from timeloom.pipeline.storage.kinds import MONITORING
from timeloom.rl.report.schema import Interval

DriftKind = Literal["absent", "type", "missing", "categories", "unit", "distribution"]


class Alert(Record):
    kind: Literal["drift", "skew", "value", "metric", "holdout"]
    name: str | None = None
    """The feature or the metric."""
    message: str


class Bin(Record):
    """The share of some values of a feature, in training and in the later log."""

    label: str
    before: float
    now: float


class Drift(Record):
    feature: str
    kind: DriftKind
    size: float
    """The share of its values that moved, from 0 to 1."""
    importance: float
    """The share of the policy's choices that depend on the feature."""
    of_candidates: bool
    excused: Literal["policy", "ignored"] | None
    """Why it raises no alert: the policy may have moved it, or the setting `ignore` lists it."""
    alert: bool
    message: str
    bins: list[Bin] = []


class Mismatch(Record):
    """A logged decision that the model would not have made so."""

    mdp_id: str
    sequence_number: int
    detail: str


class Agreement(Record):
    """The served decisions against the model's, on a sample of the rows."""

    rows: int
    share: float
    """Of the rows whose action, with its probability, is one that the model gives for the logged features."""
    policy: dict[str, Any]
    """The exploration that they are held against."""
    favourite_share: float | None = None
    expected_favourite_share: float | None = None
    """How often the model's likeliest action was taken, and should have been. Null for continuous actions."""
    by_day: dict[str, float] = {}
    served_as_missing: list[str] = []
    """Features without which the model gives the logged decisions."""
    examples: list[Mismatch] = []


class Outcome(Interval):
    """A mean discounted return with its 95% interval, beside the report's."""

    promised: Interval | None = None
    compared: Interval | None = None
    """The interval, widened to what the report's mix of new and running episodes would give. Null if the
    episodes are too few, or are the last steps of a cohort."""
    status: Literal["below", "within", "above"] | None = None
    """`within` if the two intervals overlap. Null if they cannot be compared."""


class Contrast(Record):
    """The held-out group's return, and the served group's minus that."""

    held_out: Interval
    difference: Outcome


class Holdout(Contrast):
    marker: str | None
    """The setting that marks the group. Null if it was recognised by its logged probabilities."""
    episodes: int
    metrics: dict[str, Contrast]


class Day(Record):
    """The means of one day's served decisions, without discount."""

    ds: str
    rows: int
    reward: Interval
    metrics: dict[str, Interval]
    held_out_reward: Interval | None = None


class Realised(Outcome):
    """What the served episodes earned."""

    gamma: float
    horizon: int | None
    time_unit: float | None
    episodes: int
    rows: int
    sampled_share: float
    """Of the log's episodes. The counts are of that sample."""
    cut_off_share: float
    metrics: dict[str, Outcome]
    non_negative_metrics: list[str] = []
    """Those that are never below 0 in the log, so that a longer horizon can only add to them."""
    by_day: list[Day]
    holdout: Holdout | None


class Monitoring(Manifest):
    file_name: ClassVar[str] = MONITORING.manifest

    kind: str = "monitoring report"
    format_version: int = 1
    model_id: str
    """Of the policy as it was served."""
    dataset_id: str
    ds_range: tuple[str, str] | None
    rows: int
    features: int
    reference: Literal["model", "training_data", "manifest"]
    """Where the statistics of the training rows come from."""
    alerts: list[Alert]
    drift: list[Drift]
    """Most important first."""
    unused_features: list[str]
    agreement: Agreement | None
    realised: Realised | None
    notes: list[str]
    config: dict[str, Any]
