"""Slates as a kind of action. Nothing is simulated, and the models are trusted only if the user says so."""

from collections.abc import Generator, Sequence
from dataclasses import replace

import pyarrow as pa
import torch
from torch import Tensor

from timeloom.pipeline.errors import DataError, UsageError
from timeloom.pipeline.formats.dataset import NO_ACTION, Dataset
from timeloom.pipeline.formats.feature import Feature
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.actions.kind import ActionKind, Weigher
from timeloom.rl.cpe.checks import FailedCheck
from timeloom.rl.cpe.data.encoding import raw_step
from timeloom.rl.cpe.data.episodes import Episodes
from timeloom.rl.cpe.data.row_sets import RowSet
from timeloom.rl.cpe.data.transitions import StateBatch, Transitions
from timeloom.rl.cpe.nuisance.ensemble import FitOptions
from timeloom.rl.cpe.policies.target import TargetPolicy
from timeloom.rl.cpe.policies.trained import ModelPolicy
from timeloom.rl.cpe.settings import EvaluateSettings
from timeloom.rl.cpe.slates.behaviour import FittedSlateLogger
from timeloom.rl.cpe.slates.encoding import ROOM, SlateEncoder
from timeloom.rl.cpe.slates.mix import slate_mix
from timeloom.rl.cpe.slates.weigher import SlateWeigher, knows_probabilities
from timeloom.rl.models.files import SavedModel
from timeloom.rl.models.model import Model

_TRAINING_ROOM = 2
_VALUES_AT_ONCE = 2**22


class SlateActions(ActionKind):
    """Slate actions. Each raw candidate that it reads ends with its entry of `candidate_values`."""

    why_no_dynamics = "no dynamics are learned for slates"

    def __init__(self, dataset: Dataset, borrowed: tuple[Feature, ...]) -> None:
        super().__init__(dataset, borrowed)
        self._slates = SlateEncoder(self.encoder)

    @classmethod
    def check_request(cls, dataset: Dataset, models: list[SavedModel], settings: EvaluateSettings) -> None:
        logged = dataset.manifest.actions.slates
        assert logged is not None
        for saved in models:
            if (own := saved.model.task.actions.slates) and own.size < logged.size:
                raise DataError(
                    f"the model at {saved.folder} fills at most {own.size} positions, and the dataset's "
                    f"slates have up to {logged.size}. Train it on slates as long as these."
                )
            if saved.model.algorithm.needs_candidate_values and "candidate_values" not in logged.columns:
                raise DataError(
                    f"the model at {saved.folder} acts on candidate_values, which the dataset lacks"
                )
        if settings.q_model != "fqe":
            raise UsageError(f"q_model {settings.q_model} does not take slates. Use fqe.")

    def read(self, rows: RowSet, columns: Sequence[str]) -> Generator[tuple[Batch, pa.Table, Tensor]]:
        for batch, table, has_action in super().read(rows, columns):
            now = _with_values(batch.candidates, batch.candidate_values)
            later = _with_values(batch.next_candidates, batch.next_candidate_values)
            yield replace(batch, candidates=now, next_candidates=later), table, has_action

    def encode(self, raw: Batch, later: bool = False) -> StateBatch:
        return self._slates.encode(raw, later)

    @torch.no_grad()
    def with_policy(
        self, policy: TargetPolicy, encoded: StateBatch, raw: Batch, later: bool = False
    ) -> StateBatch:
        model, pieces, size = (
            _model_of(policy),
            [],
            self.rows_at_once(raw.next_allowed if later else raw.allowed),
        )
        for start in range(0, len(raw), size):
            batch = raw[start : start + size]
            _, slate, allowed, candidates = raw_step(batch, later)
            assert allowed is not None
            assert candidates is not None
            lengths, own = ((each != NO_ACTION).sum(1) for each in (slate, batch.action))
            lengths = lengths.where(lengths > 0, own.minimum(allowed.sum(1)))  # No next slate was logged.
            scorer, exploration = self._slates.scorer(model, batch, later), model.settings.policy
            mix = slate_mix(scorer, allowed, exploration, lengths, slate.shape[1], _TRAINING_ROOM)
            pieces.append(vars(self._slates.with_mix(encoded[start : start + size], candidates, mix)))
        names = [name for name, column in pieces[0].items() if column is not None]
        return StateBatch(**{name: torch.cat([piece[name] for piece in pieces]) for name in names})

    def fit_logger(
        self, rows: RowSet, raw: Batch, data: Transitions, options: FitOptions
    ) -> FittedSlateLogger:
        return FittedSlateLogger(self._slates, raw, data, options)

    def needs_logger(self, is_checked: bool) -> bool:
        """A fitted logger only checks the probabilities of slates, and never replaces them."""
        return is_checked and knows_probabilities(self.dataset)

    def weigher(
        self, policy: TargetPolicy, logger: FittedSlateLogger | None, rows: int, rarest: float | None
    ) -> Weigher:
        return SlateWeigher(self.dataset, self._slates, _model_of(policy), logger)

    def check_models(self, episodes: Episodes, settings: EvaluateSettings) -> FailedCheck | None:
        """Most slates are never logged, so a small error on held-out rows says little about the policy's."""
        if episodes.log_ratio is None:
            why = "the log lacks true probabilities of its slates, so nothing can check the model"
            return FailedCheck("unchecked_model", why)
        why = "it extrapolates to slates that the log may never show"
        failed = FailedCheck("extrapolation", f"{why}. To accept that, set trust_extrapolation=true")
        return None if settings.trust_extrapolation else failed

    @classmethod
    def caveats(cls, episodes: Episodes, rows: int) -> list[str]:
        caveats = ["In each row the policy is taken to fill as many positions as the logger did."]
        if rows > len(episodes.first) and (episodes.discounting.gamma == 0 or episodes.is_one_step):
            caveats.append(
                "With this gamma and horizon only an episode's first slate counts, so nothing here is "
                "a long-term gain. Set --gamma and --horizon to judge whole episodes."
            )
        return caveats

    def rows_at_once(self, allowed: Tensor | None) -> int:
        assert self.actions.slates is not None
        item_width = self.encoder.action_vectors.width + 2
        inputs = self.encoder.states.width + self.actions.slates.size * item_width
        return max(1, min(super().rows_at_once(allowed), _VALUES_AT_ONCE // (ROOM * inputs)))


def _model_of(policy: TargetPolicy) -> Model:
    assert isinstance(policy, ModelPolicy), "only a model gives the probability of a slate"
    return policy.model


def _with_values(candidates: Tensor | None, values: Tensor | None) -> Tensor:
    assert candidates is not None
    assert values is not None
    return torch.cat([candidates, values[..., None]], -1)
