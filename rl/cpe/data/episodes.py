"""What the estimators read: logged steps in episode order, and the scores of one reward or metric on them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.cpe.checks import FailedCheck
from timeloom.rl.cpe.data.discounting import Bools, Discounting, Floats, Ints

_UNKNOWN_ERROR = FailedCheck(
    "unknown_error", "the error of the model behind it is unknown, and is not in its interval"
)


@dataclass(frozen=True)
class Episodes:
    """Ragged episodes, end to end. Every row lies before the horizon."""

    discounting: Discounting
    first: Ints
    """[episodes] The row at which each starts."""
    unit: Ints
    """[episodes] Each one's unit, from 0 up. Episodes of one unit, such as a user, are not independent."""
    terminal: Bools
    """[episodes] Nothing that counts comes after its last row."""
    elapsed: Floats
    """[rows] Ticks since the episode's first row."""
    log_ratio: Floats | None = None
    """[rows] log(target probability / logged probability) of the logged action."""
    unsupported: Floats | None = None
    """[rows] The target's probability of actions that the logger does not take. None if unknown."""
    may_lack_more: bool = False
    """`unsupported` is only a lower bound: what the probabilities of the logged actions prove."""
    has_fitted_support: bool = False
    """Nothing but a model of the dense features tells which actions the logger does not take."""
    is_fitted: bool = False
    """The log has no true probabilities, and those behind `log_ratio` are fitted."""
    fitted_ratio: Floats | None = None
    """[episodes] The sum of fitted over logged probability. If the logged ones are true, it is 1 a row."""
    smoothing: float | None = None
    """Continuous actions: `log_ratio` is of the policy with this much noise, which is more than its own."""
    pseudo_inverse: Floats | str | None = None
    """Slates: [rows] the pseudo-inverse weights, or why there are none. None for other actions."""
    sample_weight: Floats | None = None
    """[episodes] How many each stands for, where the log was sampled unevenly."""
    shows_late_ends: bool = True
    """Episodes are seen to end even as the log stops, as with end flags. Otherwise those count as cut off."""
    favourite_ratio: Floats | None = None
    """[rows] The ratios of the policy that always takes the logger's likeliest action."""

    @cached_property
    def mass(self) -> Floats:
        """[episodes] The sample weights, scaled to a mean of 1."""
        given = self.sample_weight
        return np.ones(len(self.first)) if given is None else given / given.mean()

    @property
    def row_mass(self) -> Floats:
        return np.repeat(self.mass, self.lengths)

    @property
    def rows(self) -> int:
        return len(self.elapsed)

    @cached_property
    def lengths(self) -> Ints:
        return np.diff(self.first, append=self.rows)

    @cached_property
    def last(self) -> Ints:
        return self.first + self.lengths - 1

    @cached_property
    def step(self) -> Ints:
        return np.arange(self.rows) - np.repeat(self.first, self.lengths)

    @cached_property
    def discount(self) -> Floats:
        return self.discounting.discount(self.elapsed)

    @cached_property
    def units(self) -> int:
        return int(self.unit.max()) + 1

    @property
    def groups(self) -> int:
        return min(self.units, THRESHOLDS.max_groups)

    @cached_property
    def group(self) -> Ints:
        """[episodes] What is resampled: the units, dealt into `max_groups` groups if there are more."""
        return (np.random.default_rng(0).permutation(self.units) % THRESHOLDS.max_groups)[self.unit]

    @cached_property
    def ratio(self) -> Floats:
        """[rows] The importance ratios: target over logged probability."""
        assert self.log_ratio is not None
        return np.exp(self.log_ratio)

    @cached_property
    def log_weight(self) -> Floats:
        """[rows] The log of the product of an episode's ratios, up to and including each row."""
        assert self.log_ratio is not None
        if not (impossible := self.log_ratio == -np.inf).any():
            return self.running_sum(self.log_ratio)
        finite = self.running_sum(np.where(impossible, 0, self.log_ratio))
        return np.where(self.running_sum(impossible.astype(np.float64)) > 0, -np.inf, finite)

    @cached_property
    def shortest_gap(self) -> float:
        if self.rows == len(self.first):
            return self.discounting.unit
        gaps = np.diff(self.elapsed)
        gaps[self.last[:-1]] = np.inf
        return float(gaps.min())

    def steps_left(self, elapsed: Floats | float) -> Floats:
        """The most discounted decisions that can come from tick `elapsed` on."""
        left = self.discounting.end - elapsed
        return self.discounting.steps_within(left, self.shortest_gap, int(self.lengths.max()))

    @cached_property
    def unseen_steps(self) -> Floats:
        """[episodes] The most discounted decisions that the log's end can hide. Above 0: it was cut off."""
        found, is_open = np.zeros(len(self.first)), ~self.terminal
        following = self.elapsed[self.last[is_open]] + self.shortest_gap
        found[is_open] = self.discounting.discount(following) * self.steps_left(following)
        return found

    @property
    def is_cut_short(self) -> bool:
        """Cut-off episodes hide a share of the mean return that is too large to ignore."""
        return bool(self.unseen_steps.mean() > THRESHOLDS.max_unseen_share * self.steps_left(0))

    @property
    def is_one_step(self) -> bool:
        """Whether each return is the reward of one row."""
        return self.rows == len(self.first) and not self.unseen_steps.any()

    def head(self, rows: int) -> "Episodes":
        """The first episodes, of about so many rows, without any policy's weights."""
        count = max(1, int(np.searchsorted(self.first, rows)))
        unit = np.unique(self.unit[:count], return_inverse=True)[1]
        own = self.first[:count], unit, self.terminal[:count], self.elapsed[: self.last[count - 1] + 1]
        return Episodes(self.discounting, *own, sample_weight=self.mass[:count])

    def total(self, values: Floats) -> Floats:
        """[rows] to [episodes]."""
        return np.add.reduceat(values, self.first, dtype=np.float64)

    def running_sum(self, values: Floats) -> Floats:
        """[rows] The sum within each episode, up to and including each row."""
        # Taking each episode's total off again keeps the sum small, and so exact, however long the table is.
        restarting = values.copy()
        restarting[self.first[1:]] -= self.total(values)[:-1]
        return np.cumsum(restarting, out=restarting)


@dataclass(frozen=True)
class ModelError:
    """The estimated error of a nuisance model. By default it is unknown, as for a score table."""

    margin: float = 0.0
    """Half the width of a 95% interval for the error of its mean prediction."""
    failed: FailedCheck | None = _UNKNOWN_ERROR
    """Why estimates that rest on it are unreliable."""
    below: float = 0.0
    above: float = 0.0
    """How much lower or higher the truth may also be, for what the log does not show."""


@dataclass(frozen=True)
class MarginalScores:
    """A policy's returns by doubly robust marginal importance weights. `cpe.marginal` computes them."""

    returns: Floats
    """[episodes] The first state's value, plus the weighted TD errors. Their mean is the estimate."""
    weights: Floats
    """[rows] The estimated ratio of the policy's to the logger's distribution of states and actions."""
    noise: Floats
    """[rows, 2] The size of each discounted TD error: as the training rows predict it, and as it was before
    anything was fitted to it."""
    fit: ModelError
    hides_state: bool = False
    """The Markov test failed, so the weights reach back along the episode."""


@dataclass(frozen=True)
class Scores:
    """The estimators' input for one reward or metric. Arrays are [rows], as the score table's columns."""

    episodes: Episodes
    reward: Floats
    q_logged: Floats | None = None
    v_target: Floats | None = None
    reward_logged: Floats | None = None
    reward_target: Floats | None = None
    rest_target: Floats | float = 0.0
    """[episodes] What the target would earn after a cut-off episode's last row, discounted to that row."""
    rest_logged: Floats | float = 0.0
    """[episodes] The same for the logger."""
    value_fit: ModelError = ModelError()
    reward_fit: ModelError = ModelError()
    logged_fit: ModelError = ModelError()
    """The errors of the value model, the reward model, and the model behind `rest_logged`."""
    simulated: Floats | None = None
    """[episodes] The target's return from each start in learned dynamics. NaN where that was not tried."""
    simulation_fit: ModelError = ModelError()
    why_not_simulated: str = "the scores hold no dynamics"
    unknown: float | None = None
    """The discounted chance that such an episode comes to a step that is unlike the log."""
    replayed: Floats | None = None
    """[episodes] As `simulated`, for the fitted logger."""
    replay_fit: ModelError = ModelError()
    marginal: MarginalScores | None = None
    logged_marginal: MarginalScores | None = None
    """Discrete and parametric actions: the policy's and the logger's returns by marginal weights."""
    why_no_marginal: str | None = None
    """If the actions allow those, but the log does not."""
    other_rewards: tuple[float, ...] = ()
    """Rewards seen outside these rows, which widen the range of what is possible."""
    unread_state: FailedCheck | None = None
    """If the models lack a part of the state: why no estimate that needs them to be right is reliable."""

    @cached_property
    def reward_range(self) -> tuple[float, float]:
        extremes = (float(self.reward.min()), float(self.reward.max()), *self.other_rewards)
        return min(extremes), max(extremes)

    def payoff(self, rest: Floats | float) -> Floats:
        """[rows] Rewards discounted to the episode's start, with `rest` added where it was cut off."""
        payoff = self.reward * self.episodes.discount
        payoff[self.episodes.last] += self._completion(rest)
        return payoff

    def returns(self, rest: Floats | float) -> Floats:
        """[episodes] The totals of `payoff`."""
        return self._seen_returns + self._completion(rest)

    @cached_property
    def _seen_returns(self) -> Floats:
        return self.episodes.total(self.reward * self.episodes.discount)

    def _completion(self, rest: Floats | float) -> Floats:
        """[episodes] `rest` where the episode was cut off, discounted to its start."""
        episodes, found = self.episodes, np.zeros(len(self.episodes.first))
        cut = np.flatnonzero(episodes.unseen_steps > 0)
        found[cut] = np.broadcast_to(rest, found.shape)[cut] * episodes.discount[episodes.last[cut]]
        return found


def arrange(
    episode: Ints,
    sequence_number: Ints,
    unit: Ints,
    terminal: Bools,
    truncated: Bools,
    discounting: Discounting,
    sample_weight: Floats | None = None,
    order: Ints | None = None,
) -> tuple[Ints, Episodes]:
    """Order rows that come in any order. Returns the rows that count, and their episodes.

    An episode counts up to the horizon, while it is worth anything, and up to a truncated row, after which
    some rows are lost. `order` is that of `episode_order`, if it is known.
    """
    order = episode_order(episode, sequence_number) if order is None else order
    first = np.flatnonzero(np.append(True, ~repeats(episode[order])))
    lengths = np.diff(first, append=len(order))
    ticks = sequence_number[order] if discounting.time_unit else np.arange(len(order))
    ticks -= np.repeat(ticks[first], lengths)
    # Unsigned, so that the gap between any two sequence numbers fits.
    elapsed = ticks.view(np.uint64).astype(np.float64)
    counts, is_cut = elapsed < discounting.end, truncated[order]
    is_cut[first + lengths - 1] = False
    if is_cut.any():
        earlier_cuts: Ints = np.cumsum(is_cut) - is_cut
        counts &= earlier_cuts == np.repeat(earlier_cuts[first], lengths)
    if lengths.max() > THRESHOLDS.long_episode_steps:
        counts &= ~discounting.is_worthless(np.arange(len(order)) - np.repeat(first, lengths), elapsed)
    kept = np.add.reduceat(counts, first, dtype=np.int64)
    last = order[first + kept - 1]
    ended = terminal[last] | ((kept < lengths) & ~truncated[last])
    weight = None if sample_weight is None else sample_weight[last]
    if not counts.all():
        order, elapsed = order[counts], elapsed[counts]
    return order, Episodes(
        discounting, np.cumsum(kept) - kept, unit[last], ended, elapsed, sample_weight=weight
    )


def episode_order(episode: Ints, sequence_number: Ints) -> Ints:
    """The rows by episode and then by sequence number. One key sorts much faster than two, if it fits."""
    low = int(sequence_number.min())
    span = int(sequence_number.max()) - low + 1
    if (int(episode.max()) + 1) * span >= 2**63:
        return np.lexsort((sequence_number, episode))
    key = np.multiply(episode, span, dtype=np.int64)
    key += sequence_number - low
    return key.argsort(kind="stable")


def repeats(values: Ints) -> Bools:
    """[rows - 1] Whether the next value is the same."""
    return np.asarray(values[:-1] == values[1:])


def codes(labels: pa.ChunkedArray) -> Ints:
    """Each label's place among the distinct ones. It does not depend on the order of the rows."""
    encoded = pc.dictionary_encode(labels, null_encoding="encode").combine_chunks()
    places = np.asarray(pc.rank(encoded.dictionary), np.int64) - 1
    return places.take(np.asarray(encoded.indices, np.int32))
