"""The evaluation data page: one pass over a split, which keeps a few numbers for each row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from timeloom.pipeline.dataset import Dataset, Split
from timeloom.pipeline.progress import progress
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.behaviour import logger_probabilities
from timeloom.rl.cpe.clock import Clock, Floats, Ints
from timeloom.rl.cpe.ensemble import Ensemble
from timeloom.rl.cpe.episodes import Episodes, arrange, codes
from timeloom.rl.cpe.overlap import log_ratios, surely_unsupported
from timeloom.rl.cpe.situations import read_split, situations
from timeloom.rl.cpe.transitions import Situations
from timeloom.rl.loading.bridge import read_row_groups
from timeloom.rl.loading.decoding import matrix, vector
from timeloom.rl.loading.parquet_files import ParquetFiles
from timeloom.rl.model import Model

Predictor = Callable[[Batch, Situations, Tensor], Tensor]
"""From raw rows, their situations and the ticks left until the horizon, to [rows, choices, outputs]."""

_NEVER = 0.05
"""An action counts as never taken if its fitted probability is below this share of an even one."""
_ORDER_COLUMNS = ("mdp_id", "unit", "sequence_number", "terminal", "truncated")


@dataclass(frozen=True)
class Page:
    """Every array is [rows, ...], in the order of `episodes`."""

    episodes: Episodes
    outcomes: Floats
    """[rows, outputs] The reward, then each metric."""
    at_logged: dict[str, Floats]
    under_policy: dict[str, Floats]
    """[rows, outputs] By predictor."""
    step_weights: Floats
    """Target over logger probability, the latter fitted if it was not logged."""


def read_episodes(dataset: Dataset, split: Split, clock: Clock) -> tuple[Ints, Episodes]:
    """The rows of a split that count, in episode order."""
    table = _read_columns(dataset, split, _ORDER_COLUMNS)
    terminal, truncated = vector(table, "terminal"), vector(table, "truncated")
    episode, unit = codes(table["mdp_id"]), codes(table["unit"])
    return arrange(episode, vector(table, "sequence_number"), unit, terminal, truncated, clock)


def score_split(
    dataset: Dataset,
    split: Split,
    model: Model,
    order: Ints,
    episodes: Episodes,
    predictors: Mapping[str, Predictor],
    behaviour: Ensemble | None,
) -> Page:
    """`order` and `episodes` come from `read_episodes`. Continuous actions have no `behaviour`."""
    manifest, total = dataset.manifest, dataset.manifest.splits[split].rows
    left = np.zeros(total)
    left[order] = episodes.clock.end - episodes.elapsed
    wanted = ["reward", "action_probability"] + ["metrics"] * bool(manifest.metrics)
    wanted += ["action_probabilities"] * manifest.has_distributions
    rarest = _rarest_probability(dataset, split)
    found: dict[str, Floats] = {}
    start = 0
    with progress("Scoring the logged steps", total) as advance:
        for batch, table, _ in read_split(dataset, split, model, wanted):
            rows = slice(start, start := start + len(batch))
            where = situations(model, batch.state, batch.action, batch.allowed, batch.candidates)
            columns = {"outcomes": _outcomes(table, len(manifest.metrics))}
            for name, predict in predictors.items():
                values = predict(batch, where, torch.from_numpy(left[rows]))
                columns[f"{name} at logged"] = where.at_logged(values).numpy()
                columns[f"{name} under policy"] = where.under_policy(values).numpy()
            if behaviour is not None:
                columns |= _probabilities(table, where, behaviour, rarest)
            for name, column in columns.items():
                if name not in found:
                    found[name] = np.empty((total, *column.shape[1:]))
                found[name][rows] = column
            advance(len(batch))
    for name in found:
        found[name] = found[name][order]
    log_ratio = found.get("log_ratio", np.zeros(episodes.rows))
    is_logged = behaviour is not None and rarest is not None
    return Page(
        replace(episodes, log_ratio=log_ratio if is_logged else None, unsupported=found.get("unsupported")),
        found["outcomes"],
        {name: found[f"{name} at logged"] for name in predictors},
        {name: found[f"{name} under policy"] for name in predictors},
        np.exp(log_ratio),
    )


def _read_columns(dataset: Dataset, split: Split, names: Sequence[str]) -> pa.Table:
    return pa.concat_tables(read_row_groups(ParquetFiles(dataset, split), names, lambda table, _: table))


def _rarest_probability(dataset: Dataset, split: Split) -> float | None:
    """The smallest that was logged. None if some are missing, or if they are placeholders."""
    checks = {problem.get("check") for problem in dataset.manifest.audit.get("problems", ())}
    if not dataset.manifest.has_probabilities or "placeholder_probabilities" in checks:
        return None
    return float(pc.min(_read_columns(dataset, split, ["action_probability"])[0]).as_py())


def _outcomes(table: pa.Table, metrics: int) -> Floats:
    return np.column_stack(
        [vector(table, "reward")] + ([matrix(table, "metrics", metrics)] if metrics else [])
    )


def _probabilities(
    table: pa.Table, where: Situations, behaviour: Ensemble, rarest: float | None
) -> dict[str, Floats]:
    """Each row's importance ratio, and the target's probability of actions that the logger does not take."""
    policy = where.policy.double().numpy()
    policy /= policy.sum(1, keepdims=True)
    fitted = logger_probabilities(behaviour, where).double().numpy()
    taken = np.arange(len(policy)), where.logged.numpy()
    least = _NEVER / where.allowed.sum(1).double().numpy()
    if rarest is None:
        logged, proven = np.maximum(fitted[taken], least), np.zeros(len(policy))
    else:
        logged = vector(table, "action_probability")
        proven = surely_unsupported(logged, policy[taken])
        least = np.minimum(least, rarest / 2)  # Actions as rare as logged ones are a matter for the weights.
    never = fitted < least[:, None]
    if "action_probabilities" in table.column_names:
        lists = table["action_probabilities"]
        complete = pc.equal(pc.list_value_length(lists), policy.shape[1])
        given = np.full_like(policy, np.nan)
        given[complete.to_numpy()] = matrix(table.filter(complete), "action_probabilities", policy.shape[1])
        never = np.where(np.isnan(given), never, given == 0)
    never[taken] = False
    unsupported = np.maximum((policy * never).sum(1), proven)
    return {"log_ratio": log_ratios(logged, policy[taken]), "unsupported": unsupported}
