"""What a model is for: its inputs, its actions and the rewards that it saw."""

import math

from timeloom.pipeline.artifacts import Record
from timeloom.pipeline.dataset import Actions, DatasetManifest, Spread
from timeloom.pipeline.errors import DataError, listing
from timeloom.pipeline.features.feature import Feature
from timeloom.pipeline.progress import log
from timeloom.pipeline.schema import Environment


class Task(Record):
    features: tuple[Feature, ...]
    actions: Actions
    metrics: tuple[str, ...] = ()
    reward: Spread
    longest_episode: int
    environment: Environment | None = None
    image_shape: tuple[int, ...] = ()
    """If the networks convolve the state, its shape."""

    @classmethod
    def of_dataset(cls, dataset: DatasetManifest) -> "Task":
        return cls(
            features=dataset.features,
            actions=dataset.actions,
            metrics=dataset.metrics,
            reward=dataset.reward,
            longest_episode=dataset.splits["train"].longest_episode,
            environment=dataset.environment,
        )

    @property
    def typical_reward(self) -> float:
        """The root mean square, or 1 if all rewards are 0."""
        return math.hypot(self.reward.mean, self.reward.stddev) or 1.0

    def check_fits(self, other: "Task", what: str) -> None:
        """Refuse data that a model for this task cannot act on. `what` names the data."""
        if reason := self._other_actions(other.actions) or self._other_features(other):
            raise DataError(f"the model does not fit {what}: {reason}")
        ours = {feature.id for feature in self.features}
        if unused := [feature.name for feature in other.features if feature.id not in ours]:
            log.warning("The model does not use these features of %s: %s", what, listing(unused))

    def _other_actions(self, theirs: Actions) -> str | None:
        if self.actions.kind != theirs.kind:
            return f"the model's actions are {self.actions.kind}, and these are {theirs.kind}"
        ours, names = (
            actions.names or tuple(feature.name for feature in actions.features)
            for actions in (self.actions, theirs)
        )
        return None if ours == names else f"the model's actions are {listing(ours)}, not {listing(names)}"

    def _other_features(self, other: "Task") -> str | None:
        theirs = {feature.id for feature in other.features}
        if absent := [feature.name for feature in self.features if feature.id not in theirs]:
            return f"the model needs features that are not there: {listing(absent)}"
        if self.environment and len(theirs) != len(self.features):
            return f"the model takes the {len(self.features)} features of {self.environment.id}, not {len(theirs)}"
        ours, lists = ([each.name for each in task.features if each.is_list] for task in (self, other))
        if ours and ours != lists:
            return f"the model's id lists are {listing(ours)}, not {listing(lists)}"
        return None
