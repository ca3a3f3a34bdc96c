"""A slate policy on held-out rows: its weights against the logger, and the slates that it would show."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from timeloom.pipeline.formats.dataset import NO_ACTION, Dataset
from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.actions.kind import Weigher
from timeloom.rl.cpe.data.discounting import Floats, Ints
from timeloom.rl.cpe.data.encoding import has_true_probabilities
from timeloom.rl.cpe.data.episodes import Episodes
from timeloom.rl.cpe.data.transitions import StateBatch
from timeloom.rl.cpe.inference.overlap import surely_unsupported
from timeloom.rl.cpe.slates import loggers
from timeloom.rl.cpe.slates.behaviour import FittedSlateLogger
from timeloom.rl.cpe.slates.encoding import ROOM, SlateEncoder
from timeloom.rl.cpe.slates.mix import SlateMix, slate_mix
from timeloom.rl.loading.decoding import padded, vector
from timeloom.rl.models.model import Model
from timeloom.rl.slates.choosing import position_probabilities, shown

_OTHER_POWERS = {"flatter": 0.5, "sharper": 2, "sorted": np.inf}
"""Other uses that a logger may have made of its weights. No classifier sees what only they hold."""
_RANKING_ROOM = 4
_UNKNOWN_LOGGER = "the logger is not uniform, and the log has no logger_weights that describe it"
_TOO_LARGE = (
    f"logger_weights are enumerated for at most {THRESHOLDS.max_slates:,} slates and "
    f"{THRESHOLDS.max_slate_cells} positions times candidates in a row"
)


def knows_probabilities(dataset: Dataset) -> bool:
    return _has_weights(dataset) or has_true_probabilities(dataset)


class SlateWeigher(Weigher):
    """The policy fills as many positions as the logger did.

    Without a `fitted` logger it computes only what model selection needs.
    """

    def __init__(
        self, dataset: Dataset, encoder: SlateEncoder, model: Model, fitted: FittedSlateLogger | None
    ) -> None:
        super().__init__(dataset.manifest.actions)
        self._dataset, self._encoder = dataset, encoder
        self.columns = ["logger_weights"] * _has_weights(dataset)
        self._model, self._fitted = model, fitted

    @property
    def _is_uniform(self) -> bool:
        return not self.tally["uneven rows"]

    @property
    def _has_marginals(self) -> bool:
        return not self.tally["batches without marginals"]

    @torch.no_grad()
    def __call__(self, batch: Batch, table: pa.Table) -> tuple[StateBatch, dict[str, Floats]]:
        encoder, policy, slate = self._encoder, self._model.settings.policy, batch.action
        allowed, candidates = batch.allowed, batch.candidates
        assert allowed is not None
        assert candidates is not None
        scorer, is_shown = encoder.scorer(self._model, batch), slate != NO_ACTION
        lengths = is_shown.sum(1)
        mix = slate_mix(
            scorer, allowed, policy, lengths, slate.shape[1], ROOM if self._fitted else _RANKING_ROOM
        )
        encoded = encoder.with_mix(encoder.encode(batch), candidates, mix)
        logged = torch.zeros(allowed.shape).scatter_add(1, slate.clamp(min=0), is_shown.float())
        self.counts.add_slates(
            torch.stack([logged, mix.marginals.sum(1).float()]) / lengths[:, None], candidates, batch.mass
        )
        if not knows_probabilities(self._dataset):
            return encoded, {}
        target = position_probabilities(scorer, allowed, policy, slate).double().log().sum(1).numpy()
        return encoded, self._compare(batch, table, encoded, mix, target, allowed.sum(1).numpy())

    def finish(self, episodes: Episodes, found: dict[str, Floats]) -> Episodes:
        lacking = _TOO_LARGE if _has_weights(self._dataset) else _UNKNOWN_LOGGER
        unsupported = found.get("unsupported")
        if "suspected" in found and found["suspected"].any() and not self._is_uniform:
            # The suspicion stands as far as rows that do show such items leave it open.
            takes = episodes.row_mass * found["refuted"]
            refuted = takes.sum() + THRESHOLDS.refutation_stderrs * np.linalg.norm(takes)
            credence = max(0.0, 1 - refuted / (episodes.row_mass @ found["suspected"]))
            unsupported = np.maximum(found["unsupported"], credence * found["suspected"])
        return replace(
            episodes,
            log_ratio=found.get("log_ratio"),
            unsupported=unsupported,
            may_lack_more=not self._is_uniform,
            has_fitted_support=not (self._is_uniform or _has_weights(self._dataset)),
            fitted_ratio=episodes.total(_clearest_misfit(found)) if "fitted" in found else None,
            pseudo_inverse=found.get("pseudo_inverse", lacking) if self._has_marginals else lacking,
        )

    def _compare(
        self, batch: Batch, table: pa.Table, encoded: StateBatch, mix: SlateMix, target: Floats, counts: Ints
    ) -> dict[str, Floats]:
        """`target` and `logged` are the logarithms of the logged slates' probabilities."""
        slate, weights = batch.action.numpy(), None
        if _has_weights(self._dataset):
            weights, inside = padded(table, "logger_weights", 1)
            weights = weights[..., 0] / weights.max(axis=1)
            is_uniform = ((weights == 1) == inside).all(axis=1)
            logged = _log_probability(weights, slate)
            unsupported = _probability_of(torch.from_numpy(weights == 0), mix)
        else:
            logged = np.log(vector(table, "action_probability"))
            even = loggers.uniform_log_probability(counts, (slate != NO_ACTION).sum(axis=1))
            is_uniform = np.abs(logged - even) <= THRESHOLDS.uniform_tolerance
            unsupported = surely_unsupported(np.exp(logged), np.exp(target))
        self.tally["uneven rows"] += np.count_nonzero(~is_uniform)
        columns = {"log_ratio": target - logged, "unsupported": unsupported}
        if self._fitted is None:
            return columns
        others = {"fitted": self._fitted.log_probability(encoded.state, batch).numpy()}
        if weights is None:
            never_shown = self._fitted.never_shows(encoded.state, batch)
            columns["suspected"] = _probability_of(never_shown, mix)
            columns["refuted"] = np.where(shown(never_shown, batch.action).any(1), np.exp(target - logged), 0)
        else:
            others |= {name: _log_probability(weights, slate, power) for name, power in _OTHER_POWERS.items()}
        for name, other in others.items():
            columns[name] = np.exp(np.minimum(other - logged, np.log(THRESHOLDS.max_fitted_ratio)))
        if self._has_marginals:
            found = loggers.pseudo_inverse(mix.marginals.numpy(), slate, counts, is_uniform, weights)
            self.tally["batches without marginals"] += found is None
            columns |= {} if found is None else {"pseudo_inverse": found}
        return columns


def _log_probability(weights: Floats, slate: Ints, power: float = 1) -> Floats:
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(loggers.step_probabilities(weights, slate[:, None], power)).sum((1, 2)))


def _clearest_misfit(found: dict[str, Floats]) -> Floats:
    """[rows] Probability over the logged one, for the alternative logger that explains the log best."""
    ratios = [found[name] for name in ("fitted", *_OTHER_POWERS) if name in found]
    stderrs = THRESHOLDS.weight_stderrs
    clear = [each for each in ratios if each.mean() - 1 > stderrs * each.std() / len(each) ** 0.5]
    return max(clear, key=np.mean, default=found["fitted"])


def _probability_of(marked: torch.Tensor, mix: SlateMix) -> Floats:
    """[rows] The probability that the policy shows one of the `marked` candidates."""
    has_one = shown(marked, mix.slates.flatten(1)).view(mix.slates.shape).any(2)
    return (mix.weights * has_one).sum(1).numpy()


def _has_weights(dataset: Dataset) -> bool:
    slates = dataset.manifest.actions.slates
    return slates is not None and "logger_weights" in slates.columns
