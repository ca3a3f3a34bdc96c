"""The stored form of a report: report.json."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from timeloom.pipeline.storage.artifacts import Manifest, Record

Verdict = Literal["better", "worse", "inconclusive"]


class Interval(Record):
    value: float | None
    lower: float | None
    upper: float | None
    """Null where there is no such number. That never happens to a reliable estimate."""


class Estimate(Interval):
    reliable: bool
    reason: str | None
    sampled_difference: Interval | None = None
    """The paired difference from the logged value, with an interval for sampling error alone."""
    description: str = Field(default="", exclude=True)
    """The estimator's own description, for report.html. It is not stored."""


class Headline(Interval):
    estimator: str
    is_model_only: bool = Field(default=False, exclude=True)
    """Whether the estimator rests on a fitted model alone, for report.html. It is not stored."""


class Difference(Interval):
    baseline: str = "logged"
    """What it is measured against: `logged`, or the `model_id` of the baseline model."""
    parts: dict[str, float] = {}
    """The interval's half-width by source, such as `sampling`, `fit` and `unseen`. Empty in older reports."""


class Reference(Record):
    """The policy against a simple one that needs no model."""

    difference: Difference | None
    """The policy minus the reference. Null if there is no reliable estimate: the verdict is inconclusive."""
    verdict: Verdict
    reason: str


class ConstantReference(Reference):
    action: str


class References(Record):
    """Each is null where it does not exist, as for continuous actions and score tables."""

    best_constant: ConstantReference | None = None
    logged_without_exploration: Reference | None = None


class Findings(Record):
    """The estimates for the reward or for one metric, and its difference from the baseline."""

    estimates: dict[str, Estimate]
    headline: Headline | None
    baseline: Headline | None = None
    """The value that `difference` is measured from: `logged`, or an estimate for the baseline model."""
    difference: Difference | None


class Candidate(Record):
    """One of several models, as ranked on the select split."""

    model: str
    model_id: str
    score: float
    chosen: bool


class ActionShare(Record):
    """How often an action is taken in the logged states. Action vectors are counted by entry and range."""

    action: str
    logged: float
    target: float


class WeightBin(Record):
    """The share of rows whose ratio of target to logged probability is above `low` and at most `high`."""

    low: float
    high: float | None
    """The first bin holds exactly 0, and the last has no upper end."""
    share: float


class Driver(Record):
    feature: str
    importance: float
    """The share of the policy's choices that change when this feature is taken from another row."""


class Condition(Record):
    """A test of one feature, as it was logged."""

    feature: str
    operator: Literal["<=", ">", "in", "not in"]
    values: list[str | float]
    """The threshold, or the values that are listed."""
    or_missing: bool
    """Whether a missing value passes."""


class Segment(Record):
    """The episodes whose first state meets a rule."""

    rule: str
    conditions: list[Condition]
    """The rule for programs. All must hold."""
    share: float
    logged_actions: dict[str, float]
    actions: dict[str, float]
    """As `ActionShare`, over all steps of these episodes."""
    baseline: float | None
    """The value that `difference` is measured from."""
    difference: Difference | None
    """Its interval is widened so that those of all segments hold together. Null if none is reliable."""
    verdict: Verdict
    reason: str | None = None
    """Why it has no difference, or why its verdict is withheld."""


class Experiment(Record):
    """The A/B test that would confirm the estimated gain. Its sizes are null where there is no gain."""

    units_per_arm: int | None = None
    units_per_arm_at_lower: int | None = None
    """For a gain at the lower end of the interval."""
    power: float


class ExplorationLevel(Record):
    """The same policy at one epsilon."""

    epsilon: float
    cost: Interval | None
    """The value that it loses against an epsilon of 0. Null if there is no reliable estimate."""
    gain: float | None
    """What would be left of the report's `difference`."""
    detectable_gain: float | None
    """The least that a successor must gain for a log as large as the judged one to show it. Null if no such
    log could, or if that is unknown."""


class Exploration(Record):
    explores: bool
    """Whether the policy ever takes another action than its best, as its log needs to judge a successor."""
    epsilon: float | None = None
    levels: list[ExplorationLevel] = []


class Report(Findings, Manifest):
    file_name: ClassVar[str] = "report.json"

    kind: str = "report"
    format_version: int = 1
    model_id: str | None = None
    dataset_id: str | None = None
    ds_range: tuple[str, str] | None = None
    gamma: float
    horizon: int | None
    time_unit: float | None
    episodes: int
    rows: int
    omitted: dict[str, str]
    """Why each estimator that is not among `estimates` was left out."""
    diagnostics: dict[str, int | float | None]
    metrics: dict[str, Findings]
    guardrails: list[dict[str, Any]] = []
    candidates: list[Candidate] = []
    """Best first. Empty if there was one model."""
    probabilities: Literal["logged", "fitted", "missing"] = "logged"
    action_shares: list[ActionShare] = []
    weight_histogram: list[WeightBin] = []
    overrides: list[str] = []
    """The `trust_` settings by which the user overrode a check."""
    thresholds: dict[str, int | float] = {}
    """The values of `pipeline.thresholds.Thresholds` that decided the verdict. Empty in older reports."""
    references: References = References()
    drivers: list[Driver] = []
    action_drivers: list[Driver] = []
    """The features of the state, and of the candidates, that the policy's choice depends on. Most first."""
    segments: list[Segment] = []
    experiment: Experiment | None = None
    exploration: Exploration | None = None
    """These two are null in older reports."""
    unexplained: dict[str, str] = {}
    """Why `drivers`, `segments` or the levels of `exploration` are absent."""
    verdict: Verdict
    reasons: list[str]
    caution: str | None = None
    """A reason that must be read with the verdict, such as that a constant action does as well."""
    segment_warning: str | None = None
    """Another such reason: the segments in which the policy clearly loses."""
    config: dict[str, Any]
