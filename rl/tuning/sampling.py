"""All use of Optuna's studies: proposing a trial, and weighing the settings.

A study is rebuilt in memory from the trials' records whenever it is needed, so it needs no database.
"""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.importance import PedAnovaImportanceEvaluator
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import TrialState, create_trial

from timeloom.pipeline.storage.artifacts import content_id
from timeloom.rl.tuning.records import DEFAULT, Importance, Trial
from timeloom.rl.tuning.space import Space, Values

_RANDOM_TRIALS = 6
_ATTEMPTS = 200
"""After so many draws without a new combination, the space counts as exhausted."""
_FEWEST_WEIGHED = 8
_GOOD_SHARE = 0.3
_DIGITS = 3


def propose(space: Space, earlier: Sequence[Trial], seed: int) -> Values | None:
    """The next trial's settings, by TPE. None if every combination has been tried."""
    if (number := len(earlier)) == DEFAULT:
        return {}
    if number <= len(space.at_defaults):
        name = space.at_defaults[number - 1]
        fixed = {key: each for key, each in space.described()[name].items() if len(each) == 1}
        return {"algorithm": name} | {key: each[0] for key, each in fixed.items()}
    seed = int(content_id(seed, number)[:8], 16)
    with _quiet():
        # One setting at a time: a joint model needs more trials than a search usually has.
        sampler = TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed, multivariate=False)
        study, random = _study(space, earlier, sampler), RandomSampler(seed)
        for _ in range(_ATTEMPTS):
            if (values := _draw(space, study)) not in [each.settings for each in earlier]:
                return values
            study.sampler = random
    return None


def importances(space: Space, trials: Sequence[Trial]) -> list[Importance]:
    """How much each setting sets the best trials apart, by PED-ANOVA, most first. They sum to 1."""
    scored = [each for each in trials if each.number != DEFAULT and each.score is not None]
    if len(scored) < _FEWEST_WEIGHED or len({each.score for each in scored}) == 1:
        return []
    with _quiet():
        evaluator = PedAnovaImportanceEvaluator(target_quantile=_GOOD_SHARE)
        shares = optuna.importance.get_param_importances(_study(space, scored), evaluator=evaluator)
    named = ((*name.rpartition("/")[::2], share) for name, share in shares.items() if share > 0)
    return [Importance(setting=key, algorithm=owner or None, importance=x) for owner, key, x in named]


def _study(space: Space, trials: Sequence[Trial], sampler: BaseSampler | None = None) -> optuna.Study:
    """Its values are ranks, so that pruned and failed trials count too, below the complete ones."""
    study = optuna.create_study(direction="maximize", sampler=sampler)
    standings = sorted({each.standing for each in trials})
    ranks = {standing: float(rank) for rank, standing in enumerate(standings)}
    for each in (each for each in trials if each.number != DEFAULT):
        name, is_running = each.settings["algorithm"], each.state == "running"
        params: dict[str, Any] = {"algorithm": name}
        known: dict[str, BaseDistribution] = {"algorithm": CategoricalDistribution(list(space.algorithms))}
        for key, distribution in space.algorithms[name].items():
            if key in each.settings and not distribution.single():
                value, is_choice = each.settings[key], isinstance(distribution, CategoricalDistribution)
                params[f"{name}/{key}"] = json.dumps(value) if is_choice else value
                known[f"{name}/{key}"] = distribution
        state = TrialState.RUNNING if is_running else TrialState.COMPLETE
        rank = None if is_running else ranks[each.standing]
        study.add_trial(create_trial(state=state, value=rank, params=params, distributions=known))
    return study


def _draw(space: Space, study: optuna.Study) -> Values:
    trial = study.ask()
    name = trial.suggest_categorical("algorithm", list(space.algorithms))
    values: Values = {"algorithm": name}
    for key, own in space.algorithms[name].items():
        label = f"{name}/{key}"
        if isinstance(own, CategoricalDistribution):
            values[key] = json.loads(str(trial.suggest_categorical(label, own.choices)))
        elif isinstance(own, optuna.distributions.IntDistribution):
            values[key] = trial.suggest_int(label, own.low, own.high, log=own.log)
        elif isinstance(own, optuna.distributions.FloatDistribution):
            drawn = trial.suggest_float(label, own.low, own.high, log=own.log)
            values[key] = _short(drawn, own.low, own.high)
    return values


def _short(value: float, low: float, high: float) -> float:
    """With few digits, for a person to copy, unless the range is too narrow for that."""
    rounded = float(f"{value:.{_DIGITS}g}")
    return rounded if low <= rounded <= high and abs(rounded - value) < (high - low) / 100 else value


@contextmanager
def _quiet() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
            warnings.filterwarnings("ignore", category=UserWarning)  # Of settings that few trials have.
            yield
    finally:
        optuna.logging.set_verbosity(before)
