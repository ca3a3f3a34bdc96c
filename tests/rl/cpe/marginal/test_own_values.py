"""A count of messages, under a logger that sends on 8 days of 10. A message tires the user for a day."""

import numpy as np
import pytest

from timeloom.rl.cpe.data.discounting import Discounting
from timeloom.rl.cpe.data.episodes import Episodes
from timeloom.rl.cpe.marginal.choices import Choices
from timeloom.rl.cpe.marginal.logger_values import LoggedSteps
from timeloom.rl.cpe.marginal.models import MarginalModels
from timeloom.rl.cpe.marginal.scores import DescribedRows

USERS, DAYS, MESSAGES = 600, 12, 1


def logged(seed, lingering=0.0):
    """With the chance `lingering` a message tires for a second day, which no feature foretells."""
    random = np.random.default_rng(seed)
    sent = random.random((USERS, DAYS)) < 0.8
    earlier = np.pad(sent, ((0, 0), (2, 0)))
    tired = earlier[:, 1:-1] | (earlier[:, :-2] & (random.random(sent.shape) < lingering))
    first, elapsed = DAYS * np.arange(USERS), np.tile(np.arange(DAYS, dtype=float), USERS)
    episodes = Episodes(Discounting(1), first, np.arange(USERS), np.ones(USERS, bool), elapsed)
    action, outcomes = (
        sent.ravel().astype(int),
        np.column_stack([random.normal(size=sent.size), sent.ravel()]),
    )
    return LoggedSteps(episodes, tired.reshape(-1, 1).astype("f4"), np.eye(2, dtype="f4")[action], outcomes)


def choices(steps, sends):
    """`sends` is the chance of a message when rested and when tired. None leaves it to the logger."""
    table = np.array([(0, 0) if each is None else (1 - each, each) for each in sends], "f4")
    policy, action = table[steps.states[:, 0].astype(int)], steps.actions.argmax(1)
    vectors = np.broadcast_to(np.eye(2, dtype="f4"), (len(action), 2, 2))
    ratios = np.where(policy.any(1), (policy * steps.actions).sum(1) / np.where(action, 0.8, 0.2), 1)
    return Choices(steps.states, steps.states, steps.episodes.elapsed, vectors, action, policy), ratios


@pytest.fixture(scope="module")
def models():
    return MarginalModels(steps := logged(0), steps.states, seed=0)


@pytest.mark.parametrize(
    ("sends", "count"),
    [
        ((0, 0), 0),
        ((1, 0), 6),  # Every other day. In the logged states it would send only 1 + 11 * 0.2.
        ((None, 0), sum(4 / 9 * (1 - (-0.8) ** day) for day in range(1, DAYS + 1))),
    ],
)
def test_a_count_far_from_the_loggers_is_found(models, sends, count):
    own, held_out = models.for_policy(*choices(logged(0), sends), [MESSAGES]), logged(1)
    rows, ratios = choices(held_out, sends)
    given = held_out.episodes, held_out.outcomes[:, MESSAGES], models.describe(rows, own), MESSAGES
    found = DescribedRows(*given, models.output(MESSAGES), False, own.own_values[MESSAGES]).of_policy(ratios)
    half_width = np.hypot(1.96 * found.returns.std() / np.sqrt(USERS), found.fit.margin)
    assert abs(found.returns.mean() - count) < min(half_width, 0.04 * count) + 0.001
    assert not own.hides_state[MESSAGES]
    assert found.fit.failed is None
    assert (found.fit.margin < 0.001) == (count == 0), "only a shift of the states leaves any doubt"


def test_moves_that_depend_on_the_past_fail_the_markov_test_of_a_count():
    steps = logged(0, lingering=0.7)
    assert MarginalModels(steps, steps.states, seed=0).output(MESSAGES).hides_state
