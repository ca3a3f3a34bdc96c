"""The interface behind which evaluation treats discrete, parametric, continuous and slate actions alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.formats.dataset import Actions, Dataset
from timeloom.pipeline.formats.feature import Feature
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.checks import FailedCheck
from timeloom.rl.cpe.data.action_shares import ActionCounts, Tally
from timeloom.rl.cpe.data.discounting import Floats
from timeloom.rl.cpe.data.encoding import Actor, FeatureEncoder, has_true_probabilities
from timeloom.rl.cpe.data.episodes import Episodes
from timeloom.rl.cpe.data.row_sets import RowSet
from timeloom.rl.cpe.data.transitions import StateBatch, Transitions
from timeloom.rl.cpe.nuisance.ensemble import FitOptions
from timeloom.rl.cpe.policies.target import TargetPolicy
from timeloom.rl.cpe.settings import EvaluateSettings
from timeloom.rl.loading.decoding import Decoder
from timeloom.rl.models.files import SavedModel

_CHOICES_AT_ONCE = 2**14


class Weigher(ABC):
    """Applies a policy to held-out rows, batch by batch, and computes its importance weights."""

    columns: list[str]
    """The dataset's columns that it needs, besides the reward and `action_probability`."""

    def __init__(self, actions: Actions) -> None:
        self.tally = Tally(float)
        """All that it remembers of the rows, so that several weighers can share them."""
        self.counts = ActionCounts(actions, self.tally)

    @abstractmethod
    def __call__(self, batch: Batch, table: pa.Table) -> tuple[StateBatch, dict[str, Floats]]:
        """The encoded rows with the policy's choices, and the numbers to keep for each row."""

    @abstractmethod
    def finish(self, episodes: Episodes, found: dict[str, Floats]) -> Episodes:
        """`episodes` with their weights, from the numbers that were kept."""


class ActionKind(ABC):
    """A dataset's actions: how to encode them, how a policy and the logger choose them, and their weights."""

    has_choices = False
    """Whether a policy gives a probability to each of a row's choices, as marginal weights need."""
    can_recur = True
    """Whether the very same action is taken again, as tabular dynamics need."""
    why_no_dynamics: str | None = None
    """Why these actions cannot be simulated. If it is set, `actor` and `draw_action` are not needed."""

    def __init__(self, dataset: Dataset, borrowed: tuple[Feature, ...]) -> None:
        self.dataset, self.actions = dataset, dataset.manifest.actions
        self.encoder = FeatureEncoder(dataset, borrowed)

    @classmethod
    def check_request(cls, dataset: Dataset, models: list[SavedModel], settings: EvaluateSettings) -> None:
        """Raise if the models or the settings do not suit these actions."""
        if settings.trust_additivity:
            kind = dataset.manifest.actions.kind
            raise UsageError(f"trust_additivity is for slates, and these actions are {kind}")

    @abstractmethod
    def encode(self, raw: Batch, later: bool = False) -> StateBatch:
        """The rows, or their `later` steps, for the nuisance models. The logged action is the policy."""

    @abstractmethod
    def with_policy(
        self, policy: TargetPolicy, encoded: StateBatch, raw: Batch, later: bool = False
    ) -> StateBatch:
        """`encoded`, which holds the states of `raw` or its `later` ones, with this `policy`."""

    @abstractmethod
    def fit_logger(self, rows: RowSet, raw: Batch, data: Transitions, options: FitOptions) -> Any:
        """A model of the logging policy, for this kind's other methods. With dynamics it is an `Actor`.

        `raw` and `data` are as many of the `rows` as fit in memory.
        """

    def needs_logger(self, is_checked: bool) -> bool:
        """Whether `weigher` needs a fitted logger: to check the logged probabilities, or to replace them."""
        return is_checked or not has_true_probabilities(self.dataset)

    @abstractmethod
    def weigher(self, policy: TargetPolicy, logger: Any, rows: int, rarest: float | None) -> Weigher:
        """The `Weigher` for a split of so many `rows`, whose smallest true logged probability is `rarest`."""

    def with_ratios(self, data: Transitions, raw: Batch, logger: Callable[[], Any]) -> Transitions | None:
        """`data` with the importance ratios that multi-step Q models need. None if this kind has none."""
        return None

    def actor(self, policy: TargetPolicy) -> Actor:
        """The policy as it is served. It may defer: `NuisanceModels.actor` fills in the logger."""
        raise NotImplementedError

    def draw_action(self, decided: Tensor, candidates: Tensor | None, generator: torch.Generator) -> Tensor:
        """Raw actions, [members * rollouts, ...], from an actor's output as [members, rollouts, ...]."""
        raise NotImplementedError

    def check_models(self, episodes: Episodes, settings: EvaluateSettings) -> FailedCheck | None:
        """Fails if value and reward models cannot be trusted on these actions, however well they fit."""
        return None

    @classmethod
    def caveats(cls, episodes: Episodes, rows: int) -> list[str]:
        """Sentences that a report on these actions adds to its reasons."""
        return []

    def read(self, rows: RowSet, columns: Sequence[str]) -> Generator[tuple[Batch, pa.Table, Tensor]]:
        """The `rows` in batches: raw, their `columns`, and which of them have a next action."""
        decoder = Decoder(self.dataset.manifest, self.encoder.features, gamma=1)

        def decode(table: pa.Table) -> tuple[Batch, pa.Table, Tensor]:
            has_action = decoder.has_target(table, needs_next_action=True)
            return decoder.decode(table), table.select(columns), has_action

        with closing(rows.read(self.dataset, [*decoder.columns, *columns], decode)) as groups:
            for batch, table, has_action in groups:
                size = self.rows_at_once(batch.allowed)
                for start in range(0, len(batch), size):
                    some = slice(start, start + size)
                    yield batch[some], table[some], has_action[some]

    def act(self, actor: Actor, state: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
        """Apply `actor` to any number of rows, in batches."""
        size = self.rows_at_once(allowed)
        pieces = (slice(start, start + size) for start in range(0, len(state), size))
        return torch.cat(
            [actor(state[rows], _take(allowed, rows), _take(candidates, rows)) for rows in pieces]
        )

    def rows_at_once(self, allowed: Tensor | None) -> int:
        choices = len(self.actions.names) if allowed is None else allowed.shape[1]
        return max(16, _CHOICES_AT_ONCE // max(choices, 8))


def _take(column: Tensor | None, rows: slice) -> Tensor | None:
    return None if column is None else column[rows]
