"""The config of `run`: one section for each stage, with that stage's own settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, model_validator

from timeloom.jobs.config.yaml_text import config_file, read_yaml
from timeloom.jobs.stages.tune import check_search
from timeloom.pipeline.collection.recording.settings import CollectSettings, Count, RolloutSettings
from timeloom.pipeline.config.etl import PrepareSettings, TimelineSettings
from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.settings import Seed, Settings, merged, parse_settings
from timeloom.pipeline.storage.location import PathLike
from timeloom.rl.algorithms.registry import check_settings, is_policy
from timeloom.rl.cpe.settings import EvaluateSettings
from timeloom.rl.serving.settings import PublishSettings
from timeloom.rl.tracking.commands import check_registry
from timeloom.rl.tuning.settings import TuneSettings

_BUILT_IN = Path(__file__).parent / "built_in"
_OF_A_POLICY = ("evaluate", "rollout", "publish")


class CollectStage(CollectSettings):
    """The `collect` section of a run: the settings of `collect`, with its environment and policy."""

    env: str
    """A Gymnasium id, or `module:Name`."""
    rows: Count
    """How many steps to log."""
    policy: str | None = None
    """The path of the model that acts. By default actions are uniformly random."""
    temperature: PositiveFloat | None = None
    """Sample actions from the softmax of that model's scores, at this temperature."""


class RolloutStage(RolloutSettings):
    """The `rollout` section of a run."""

    env: str | None = None
    """The environment to roll out in. By default the one that was collected from."""


class EvaluateStage(EvaluateSettings):
    """The `evaluate` section of a run."""

    model: str | Annotated[list[str], Field(min_length=1)] | None = None
    """A policy to evaluate, or several to choose among, as for `--model`. Then nothing is trained."""


class PublishStage(PublishSettings):
    """The `publish` section of a run."""

    register_as: Annotated[str, Field(min_length=1)] | None = None
    """With MLflow, the registered model of which a published policy becomes a version."""


class RunConfig(Settings):
    """The config of `run`: the shared settings, and a section for each stage."""

    seed: Seed = 0
    """The seed of each stage that sets none of its own."""
    master: str | None = None
    """Spark's master, for each Spark stage that sets none of its own."""
    conf: dict[str, str | int | float | bool] = {}
    """Spark settings for each Spark stage."""
    input: Annotated[str, Field(min_length=1)] | None = None
    """The log or timeline to start from, as for `--input`."""
    collect: CollectStage | None = None
    """In place of `input`, collect a timeline from an environment."""
    timeline: TimelineSettings | None = None
    """With this section, `input` first becomes a timeline. Without it, `prepare` reads `input` itself."""
    prepare: PrepareSettings = PrepareSettings()
    """The settings of `prepare`."""
    train: dict[str, Any] = {}
    """The settings of `train`."""
    tune: dict[str, Any] | None = None
    """With this section, `tune` makes the model. It takes the settings of `train` too."""
    evaluate: EvaluateStage = EvaluateStage()
    """The settings of `evaluate`."""
    rollout: RolloutStage | None = None
    """With this section, the model's true value is measured too."""
    publish: PublishStage | None = None
    """With this section, the policy is exported if it passes the gate."""

    @model_validator(mode="after")
    def _starts_somewhere(self) -> Self:
        if (self.input is None) == (self.collect is None):
            raise ValueError(
                "a run needs either `input`, a log to read, or `collect`, an environment to play"
            )
        if self.timeline and self.collect:
            raise ValueError("`collect` already writes a timeline, so leave out the section `timeline`")
        if "online" in self.train:
            raise ValueError("a run learns from its dataset, so leave out `train.online`")
        if self.evaluate.model and (self.train or self.rollout or self.publish):
            raise ValueError(
                "with `evaluate.model` a run trains nothing, so leave out `train`, `rollout` and `publish`"
            )
        if self.evaluate.model and self.tune is not None:
            raise ValueError("with `evaluate.model` a run trains nothing, so leave out `tune`")
        if self.rollout and not (self.rollout.env or self.collect):
            raise ValueError("`rollout` needs an `env`")
        if self.publish and self.publish.guardrails and self.evaluate.guardrails:
            raise ValueError("give the `guardrails` once, under `publish` or under `evaluate`")
        evaluated = self.evaluate.policy.changes
        if evaluated and self.publish and self.publish.policy.changes not in ({}, evaluated):
            raise ValueError(
                "what is published is what was evaluated, so give `policy` once, under `publish` or under "
                "`evaluate`"
            )
        return self

    @property
    def exploration(self) -> dict[str, Any]:
        """The changes to the model's `policy` with which it is evaluated, rolled out and published."""
        return self.evaluate.policy.changes or (self.publish.policy.changes if self.publish else {})

    def has_stage(self, name: str) -> bool:
        """Whether the run includes this stage. If the model is not a policy, the run ends with `train`."""
        algorithm = self.train.get("algorithm")
        if name in _OF_A_POLICY and algorithm and not is_policy(algorithm):
            return False
        if name == "train":
            return not self.evaluate.model and self.tune is None
        return getattr(self, name) is not None

    def stage(self, name: str) -> dict[str, Any]:
        """The settings that were given for a stage, over those that the stages share."""
        section = getattr(self, name)
        own = section if isinstance(section, dict) else section.model_dump(mode="json", exclude_unset=True)
        spark = {"master": self.master, "conf": self.conf} if name in ("timeline", "prepare") else {}
        if name == "evaluate" and self.publish and self.publish.guardrails:  # So that the report shows them.
            own |= self.publish.model_dump(mode="json", exclude_unset=True, include={"guardrails"})
        if name == "evaluate" and self.exploration:
            own |= {"policy": self.exploration}
        if name == "tune":  # Its trials run on Spark only if its own section says so.
            on_spark = own.get("master") or own.get("conf")
            return merged(
                self.stage("train"), {"master": self.master, "conf": self.conf} if on_spark else {}, own
            )
        return merged({"seed": self.seed}, spark, {"keep": "best"} if name == "train" else {}, own)


def load_config(config: PathLike | Mapping[str, Any], overrides: Mapping[str, Any]) -> RunConfig:
    """Read a run's config and check every stage's settings, so that a mistake shows before any work."""
    given = config if isinstance(config, Mapping) else read_yaml(config_file(config, _BUILT_IN))
    # A section with nothing under it is YAML's null, and means the stage with its defaults.
    sections = RunConfig.model_fields.keys() - {"seed", "master", "input"}
    given = {key: {} if value is None and key in sections else value for key, value in given.items()}
    checked = parse_settings(RunConfig, merged(given, overrides))
    check_settings(checked.train, "train.")
    check_registry(checked.publish and checked.publish.register_as, "publish.register_as")
    if checked.tune is not None:
        own = {key: value for key, value in checked.tune.items() if key in TuneSettings.model_fields}
        shared = merged(checked.train, {key: checked.tune[key] for key in checked.tune.keys() - own.keys()})
        check_search(parse_settings(TuneSettings, own, "tune."), shared)
    for name in _OF_A_POLICY:
        if name in checked.model_fields_set and getattr(checked, name) and not checked.has_stage(name):
            raise UsageError(
                f"{checked.train['algorithm']} learns no policy, so its run ends with `train`. "
                f"Leave out the section `{name}`."
            )
    return checked
