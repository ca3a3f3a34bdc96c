"""The evaluation data page: one pass over a split, which keeps a few numbers for each row."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from timeloom.pipeline.dataset import Dataset, Split
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.clock import Clock, Floats, Ints
from timeloom.rl.cpe.episodes import Episodes, arrange, codes
from timeloom.rl.cpe.propensities import Comparison, FittedLogger
from timeloom.rl.cpe.report import ActionShare
from timeloom.rl.cpe.shares import Tally
from timeloom.rl.cpe.simulation import MOST_WALKS
from timeloom.rl.cpe.situations import View, action_noise, raw_situation
from timeloom.rl.cpe.transitions import Situations
from timeloom.rl.loading.bridge import read_row_groups
from timeloom.rl.loading.decoding import matrix, vector
from timeloom.rl.loading.parquet_files import ParquetFiles
from timeloom.rl.model import Model

Predictor = Callable[[Batch, Situations, Tensor], Tensor]
"""From raw rows, their situations and the ticks left until the horizon, to [rows, choices, outputs]."""

_SMOOTHING = 0.5
"""Scott's rule for an action's spread of about this many half ranges."""


@dataclass(frozen=True)
class Page:
    """Every array is [rows, ...], in the order of `episodes`."""

    episodes: Episodes
    outcomes: Floats
    """[rows, outputs] The reward, then each metric."""
    at_logged: dict[str, Floats]
    under_policy: dict[str, Floats]
    """[rows, outputs] By predictor, in the networks' own float32."""
    completions: Floats
    """[episodes, outputs] What `completion` predicts for a cut-off episode's last row. Otherwise 0."""
    shares: list[ActionShare]


class HeldOut:
    """A split on which nothing is fitted."""

    def __init__(self, dataset: Dataset, split: Split, clock: Clock) -> None:
        self._dataset, self._split, self.rows = dataset, split, dataset.manifest.splits[split].rows
        episode = codes(self._read("mdp_id")[0])
        unit = codes(self._read("unit")[0])
        table = self._read("sequence_number", "terminal", "truncated")
        number, terminal, truncated = (vector(table, name) for name in table.column_names)
        del table
        pa.default_memory_pool().release_unused()
        self._order, self.episodes = arrange(episode, number, unit, terminal, truncated, clock)
        self._starts: dict[View, tuple[Batch, Ints]] = {}

    @cached_property
    def rarest_probability(self) -> float | None:
        """The smallest that was logged. None if some are missing, or if they are placeholders."""
        if not has_true_probabilities(self._dataset):
            return None
        return float(pc.min(self._read("action_probability")[0]).as_py())

    def starts(self, view: View) -> tuple[Batch, Ints]:
        """The first rows of as many episodes as are simulated, and those episodes. They are a fair sample."""
        if view not in self._starts:
            self._starts[view] = self._read_starts(view)
        return self._starts[view]

    def _read_starts(self, view: View) -> tuple[Batch, Ints]:
        places = self._order[self.episodes.first]
        episodes = np.argsort(places)[:MOST_WALKS]
        places, pieces, start = places[episodes], [], 0
        with closing(view.read(self._split, [])) as split:
            for batch, *_ in split:
                own = places[(start <= places) & (places < start + len(batch))]
                pieces.append(batch[torch.from_numpy(own - start)])
                if (start := start + len(batch)) > places[-1]:
                    break
        return Batch.concatenate(pieces), episodes

    def page(
        self,
        view: View,
        model: Model,
        predictors: Mapping[str, Predictor],
        logger: FittedLogger | None,
        completion: Predictor | None = None,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Page:
        manifest, episodes, actor = self._dataset.manifest, self.episodes, view.actor(model)
        place = np.full(self.rows, episodes.rows)  # Rows that do not count all go to a spare one.
        place[self._order] = np.arange(episodes.rows)
        wanted = ["reward", "action_probability"] + ["metrics"] * bool(manifest.metrics)
        wanted += ["action_probabilities"] * manifest.has_distributions
        comparison, tally = Comparison(logger, self.rarest_probability), Tally(view.actions)
        noise, noiseless = model.settings.policy.noise, view.actor(model, explores=False)
        smoothing = max(noise, _SMOOTHING * self.rows ** (-1 / (len(view.actions.features) + 4)))
        found: dict[str, Floats] = {}
        completions = np.zeros((len(episodes.first), 1 + len(manifest.metrics)), np.float32)
        is_cut, start = np.zeros(episodes.rows + 1, np.bool_), 0
        is_cut[episodes.last] = episodes.unseen_steps > 0
        for batch, table, _ in view.read(self._split, wanted):
            rows = place[start : (start := start + len(batch))]
            where = view.situations(*raw_situation(batch))
            if view.is_continuous:
                drawn = actor(batch.state, None, None)
                where = view.beside(where, drawn)
                centre = noiseless(batch.state, None, None) if noise else drawn
                density = action_noise(model, smoothing).density(
                    batch.action.double().numpy(), centre.double().numpy()
                )
                columns = comparison.of_densities(batch, table, where, drawn, density)
                tally.add(batch.action, torch.ones(len(batch), 1), drawn[:, None])
            else:
                where = view.following(actor, where, batch)
                columns = comparison.of_choices(table, batch, where)
                tally.add(batch.action, where.policy, batch.candidates)
            columns["outcomes"] = _outcomes(table, manifest.metrics)
            left = torch.from_numpy(episodes.clock.end - episodes.elapsed.take(rows, mode="clip"))
            for name, predict in predictors.items():
                values = predict(batch, where, left)
                columns[f"{name} at logged"] = where.at_logged(values).numpy()
                columns[f"{name} under policy"] = where.under_policy(values).numpy()
            if completion and len(cut := torch.from_numpy(np.flatnonzero(is_cut[rows]))):
                values = where[cut].at_logged(completion(batch[cut], where[cut], left[cut]))
                completions[np.searchsorted(episodes.last, rows[cut.numpy()])] = values.numpy()
            for name, column in columns.items():
                if name not in found:
                    found[name] = np.empty((episodes.rows + 1, *column.shape[1:]), column.dtype)
                found[name][rows] = column
            advance(len(batch))
        found = {name: column[:-1] for name, column in found.items()}
        compared = replace(
            episodes,
            log_ratio=found["log_ratio"],
            unsupported=np.maximum(found["proven"], comparison.credence * found["suspected"])
            if logger
            else None,
            is_fitted=self.rarest_probability is None,
            fitted_ratio=episodes.total(found["fitted_ratio"]) if "fitted_ratio" in found else None,
            smoothing=smoothing if view.is_continuous and smoothing > noise else None,
        )
        return Page(
            compared,
            found["outcomes"],
            {name: found[f"{name} at logged"] for name in predictors},
            {name: found[f"{name} under policy"] for name in predictors},
            completions.astype(np.float64),
            tally.shares(),
        )

    def _read(self, *names: str) -> pa.Table:
        files = ParquetFiles(self._dataset, self._split)
        return pa.concat_tables(read_row_groups(files, names, lambda table, _: table)).select(names)


def has_true_probabilities(dataset: Dataset) -> bool:
    checks = {problem.get("check") for problem in dataset.manifest.audit.get("problems", ())}
    return dataset.manifest.has_probabilities and "placeholder_probabilities" not in checks


def _outcomes(table: pa.Table, metrics: Sequence[str]) -> Floats:
    others = [matrix(table, "metrics", len(metrics))] if metrics else []
    return np.column_stack([vector(table, "reward"), *others])
