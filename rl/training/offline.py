"""Experience from the training part of a dataset."""

import dataclasses
import threading
from collections.abc import Generator
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from timeloom.pipeline.dataset import Dataset
from timeloom.pipeline.errors import DataError
from timeloom.pipeline.progress import log
from timeloom.rl.batch import Batch
from timeloom.rl.loading.batches import ShuffledBatches
from timeloom.rl.loading.bridge import read_row_groups
from timeloom.rl.loading.decoding import Decoder, step_discounts, vector
from timeloom.rl.loading.parquet_files import ParquetFiles
from timeloom.rl.model import Model
from timeloom.rl.settings import PolicyGradientSettings
from timeloom.rl.task import Task
from timeloom.rl.training.returns import episode_returns

_TOLERATED_SHARE = 0.1
"""Of a row group, that may be left out for want of a next action without a word."""


class DatasetFeed:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self._manifest = dataset, dataset.manifest
        self.source, self.description = dataset.manifest.dataset_id, f"the dataset at {dataset.folder}"
        self.largest_reward = max(-dataset.manifest.reward.low, dataset.manifest.reward.high)
        self._warned = threading.Lock()  # Taken for good by the reader thread that warns.

    def task(self) -> Task:
        return Task.of_dataset(self._manifest)

    def statistics(self) -> dict[str, float]:
        return {}

    def batches(self, model: Model, steps_done: int) -> Generator[Batch]:
        settings, algorithm = model.settings, model.algorithm
        files = ParquetFiles(self.dataset, "train")
        returns = None
        if isinstance(settings, PolicyGradientSettings):
            returns = _returns(files, model, settings)
        single = Decoder(self._manifest, model.task.features, settings.gamma, settings.time_unit)
        windows = bool(self._manifest.multi_steps) and settings.use_multi_steps and returns is None
        decoder = dataclasses.replace(single, windows=windows)
        with_single = windows and model.learns_single_steps

        def decode(table: pa.Table, first_row: int) -> Batch:
            batch = decoder.decode(table)
            batch.one_step = single.decode(table) if with_single else None
            batch.returns = None if returns is None else returns[first_row : first_row + len(batch)]
            if algorithm.needs_probabilities:
                self._check_probabilities(batch, settings.algorithm)
            else:
                batch.action_probability = None
            if not algorithm.bootstraps and not settings.cpe_heads:
                return batch
            usable = decoder.has_target(table, algorithm.needs_next_action)
            if usable.all():
                return batch
            self._warn_of_lost_rows(decoder.has_target(table) & ~usable, settings.algorithm)
            return batch[usable]

        batches = ShuffledBatches(
            files,
            sorted({*decoder.columns, *(single.columns if with_single else ())}),
            decode,
            batch_size=settings.batch_size,
            seed=settings.seed,
            memory_bytes=settings.memory_mb * 2**20,
            threads=settings.reader_threads,
            device=model.device,
            finish=model.normalise,
            rows_done=steps_done * settings.accumulate * settings.batch_size,
        )
        with closing(batches):
            yield from batches

    def _warn_of_lost_rows(self, lost: Tensor, algorithm: str) -> None:
        if lost.float().mean() > _TOLERATED_SHARE and self._warned.acquire(blocking=False):
            log.warning(
                "%s leaves out many rows of %s, which have a next state but no next action. "
                "To learn from them, set maxq=true.",
                algorithm,
                self.description,
            )

    def _check_probabilities(self, batch: Batch, algorithm: str) -> None:
        if batch.action_probability is None or not (batch.action_probability > 0).all():
            raise DataError(
                f"{algorithm} needs an action_probability in every row, and {self.description} lacks some. "
                "Log them, or choose a value method such as cql."
            )


def _returns(files: ParquetFiles, model: Model, settings: PolicyGradientSettings) -> Tensor:
    """For each row in file order. The files are shuffled, so these few columns are held for all rows."""
    columns = ["mdp_id", "sequence_number", "reward", "time_diff", "action"]
    table = pa.concat_tables(read_row_groups(files, columns, lambda group, _: group))
    episode = pc.rank(table["mdp_id"], tiebreaker="dense").to_numpy().astype(np.int64)
    order = np.lexsort((vector(table, "sequence_number"), episode))
    reward = vector(table, "reward") + model.boosts.cpu().numpy()[vector(table, "action")]
    discount = step_discounts(vector(table, "time_diff"), settings.gamma, settings.time_unit)
    returns = np.empty(len(order), np.float32)
    scale = model.algorithm.reward_scale
    returns[order] = episode_returns(episode[order], reward[order], discount[order], scale, settings)
    return torch.from_numpy(returns)
