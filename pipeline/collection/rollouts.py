"""The true value of a policy, by playing it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from timeloom.pipeline.collection.environments import EnvLike
from timeloom.pipeline.collection.playing import play
from timeloom.pipeline.collection.policies import Policy, make_actor
from timeloom.pipeline.collection.settings import RolloutSettings
from timeloom.pipeline.collection.simulator import Simulator
from timeloom.pipeline.progress import log, progress
from timeloom.pipeline.settings import parse_settings

ENDLESS_LIMIT = 10_000
"""Where episodes are stopped if neither the environment nor the caller sets a limit."""


def rollout(env: EnvLike, policy: Policy | None, **settings: Any) -> dict[str, Any]:
    """Average the returns of `policy`, or of random play if it is None. See `RolloutSettings`.

    `stderr` is the standard error of `mean_return`, and `discounted_stderr` that of `mean_discounted_return`.
    """
    chosen = parse_settings(RolloutSettings, settings)
    unit, episodes = chosen.time_unit or 1, chosen.episodes
    steps = None if chosen.horizon is None else max(1, math.ceil(round(chosen.horizon * unit, 9)))
    returns, discounted, lengths = np.zeros((3, episodes))
    truncated = np.zeros(episodes, bool)
    with (
        Simulator(
            env,
            chosen.copies or min(math.ceil(episodes / 4), 64),
            native_copies=min(episodes, chosen.copies or 1024),
            seed=chosen.seed,
            time_limit=steps,
            endless_limit=ENDLESS_LIMIT,
            env_args=chosen.env_args,
        ) as simulator,
        progress(f"Playing {simulator.environment.id}", episodes) as advance,
    ):
        actor = make_actor(policy, simulator.environment, np.random.default_rng(chosen.seed))
        for rows in play(simulator, actor, episodes):
            episode, step = rows["mdp_id"], rows["sequence_number"]
            returns[episode] += rows["reward"]
            discounted[episode] += rows["reward"] * chosen.gamma ** (step / unit)
            lengths[episode] = step  # The closing row's is the last to be written.
            truncated[episode] |= rows["truncated"]
            advance(int(np.count_nonzero(rows["closing"])))

    limit = simulator.environment.time_limit
    if limit is None and (stopped := np.count_nonzero(truncated & (lengths == ENDLESS_LIMIT))):
        limit = ENDLESS_LIMIT
        log.warning(
            "%d episodes were stopped after %d steps. Choose the limit with --horizon.", stopped, limit
        )
    if steps and limit and limit < steps:
        log.warning(
            "%s ends its episodes after %d steps, before the horizon", simulator.environment.id, limit
        )
    own_horizon = limit / chosen.time_unit if limit and chosen.time_unit else limit
    return {
        "mean_return": float(returns.mean()),
        "mean_discounted_return": float(discounted.mean()),
        "stderr": _standard_error(returns),
        "discounted_stderr": _standard_error(discounted),
        "episodes": episodes,
        "truncated_episodes": int(truncated.sum()),
        "mean_length": float(lengths.mean()),
        "gamma": chosen.gamma,
        "horizon": chosen.horizon if limit == steps else own_horizon,
        "time_unit": chosen.time_unit,
    }


def _standard_error(values: NDArray[np.float64]) -> float | None:
    return float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else None
