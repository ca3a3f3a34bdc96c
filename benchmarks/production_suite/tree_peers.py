"""Two peers that a data scientist might write with LightGBM. They share no code with Timeloom's learners."""

import lightgbm
import numpy as np

from production_suite.transitions import Scores, Transitions

_FOLDS, _ROUNDS, _PATIENCE = 4, 200, 10
_TREES = {"objective": "l2", "max_bin": 63, "force_col_wise": True, "num_threads": 1, "verbose": -1}
_VALUE = _TREES | {"num_leaves": 12, "learning_rate": 0.2, "min_data_in_leaf": 100}
_EFFECT = _TREES | {"num_leaves": 4, "learning_rate": 0.15, "min_data_in_leaf": 100}
_LOGGER = _TREES | {"num_leaves": 31, "learning_rate": 0.5, "min_data_in_leaf": 20}
_LOGGER_ROUNDS = 25
"""A logged probability has no noise, so that nothing else would stop its fit."""
_LEAST_GAIN, _SCREENING_ROWS = 0.002, 20_000
_TRACE, _TD_ROUNDS, _LEAN = 0.7, 3, 0.01


def reward_trees(log: Transitions, gamma: float) -> Scores:
    """One model of the reward, from the features and the action. It does not look ahead, so has no gamma."""
    texts, plain = [*log.texts, len(log.features)], _TREES | {"max_bin": 255}
    model = _fit(np.column_stack([log.state, np.float32(log.action)]), log.reward, log.user, texts, plain)

    def scores(state: np.ndarray) -> np.ndarray:
        actions = (np.full(len(state), action, np.float32) for action in range(len(log.actions)))
        return np.column_stack([model.predict(np.column_stack([state, each])) for each in actions])

    return scores


def prototype(log: Transitions, gamma: float) -> Scores:
    """One step of policy improvement, from each action's effect on the logger's TD residual."""
    returns = _returns(log, np.zeros(len(log.reward)), gamma, 1)
    surprise, by_action = np.log(log.probability), [log.action == each for each in range(len(log.actions))]

    # 1. Keep the features that help to predict the reward, the return or the logger's choice.
    helpful = _helpful(log.state, log.reward, log.user, log.texts, _VALUE)
    if log.has_next.any():
        helpful |= _helpful(log.state, returns, log.user, log.texts, _VALUE)
    for own in by_action:
        helpful |= _helpful(log.state[own], surprise[own], log.user[own], log.texts, _LOGGER, _LOGGER_ROUNDS)
    kept = sorted(helpful) or [0]
    state, texts = log.state[:, kept], [place for place, column in enumerate(kept) if column in log.texts]

    # 2. Fit the logger's value by TD(lambda), starting from the returns.
    whole = log.is_whole
    for _ in range(1 + _TD_ROUNDS * log.has_next.any()):
        value = _fit(state[whole], returns[whole], log.user[whole], texts, _VALUE).predict(state)
        returns = _returns(log, value, gamma, _TRACE)
    residual = log.reward + gamma * log.has_next * np.roll(value, -1) - value

    # 3. Fit each action's effect on the residual, stopping on each fold of the users in turn.
    effects = [
        [_fit(state[own], residual[own], log.user[own] + fold, texts, _EFFECT) for fold in range(_FOLDS)]
        for own in (taken & whole for taken in by_action)
    ]

    # 4. Lean towards the logger. Only the chosen action's probability is logged, so each has a model.
    lean = _LEAN * residual[whole].std()
    logger = [
        _fit(state[own], surprise[own], log.user[own], texts, _LOGGER, _LOGGER_ROUNDS) for own in by_action
    ]

    def scores(state: np.ndarray) -> np.ndarray:
        seen = state[:, kept]
        effect = np.column_stack([np.mean([each.predict(seen) for each in folds], 0) for folds in effects])
        return effect + lean * np.column_stack([each.predict(seen) for each in logger])

    return scores


def _returns(log: Transitions, value: np.ndarray, gamma: float, trace: float) -> np.ndarray:
    """G = r + gamma ((1 - trace) V(s') + trace G'). In a row that was cut off, G = V(s)."""
    returns, rows = np.where(log.is_whole, log.reward, value), np.flatnonzero(~log.has_next)
    while len(rows := rows[log.has_next[rows - 1]] - 1):
        returns[rows] += gamma * ((1 - trace) * value[rows + 1] + trace * returns[rows + 1])
    return returns


def _fit(
    inputs: np.ndarray,
    target: np.ndarray,
    user: np.ndarray,
    texts: list[int],
    trees: dict,
    most: int = _ROUNDS,
) -> lightgbm.Booster:
    """Stopped on one user in `_FOLDS`."""
    held = user % _FOLDS == 0
    fitted = lightgbm.Dataset(inputs[~held], target[~held], categorical_feature=texts)
    stopping = lightgbm.early_stopping(_PATIENCE, verbose=False)
    return lightgbm.train(
        trees, fitted, most, [fitted.create_valid(inputs[held], target[held])], callbacks=[stopping]
    )


def _helpful(
    inputs: np.ndarray,
    target: np.ndarray,
    user: np.ndarray,
    texts: list[int],
    trees: dict,
    most: int = _ROUNDS,
) -> set[int]:
    """The columns whose shuffling raises the loss of held-out users by over two standard errors."""
    model = _fit(inputs, target, user, texts, trees, most)
    held, random = np.flatnonzero(user % _FOLDS == 0)[:_SCREENING_ROWS], np.random.default_rng(0)
    gains, loss = model.feature_importance("gain"), (model.predict(inputs[held]) - target[held]) ** 2

    def helps(column: int) -> bool:
        shuffled = inputs[held]
        shuffled[:, column] = random.permutation(shuffled[:, column])
        rise = np.bincount(user[held], (model.predict(shuffled) - target[held]) ** 2 - loss)
        return rise.sum() > 2 * np.linalg.norm(rise)

    return set(filter(helps, np.flatnonzero(gains > _LEAST_GAIN * gains.sum()).tolist()))
