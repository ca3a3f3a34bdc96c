"""Experience from the training part of a dataset."""

import dataclasses
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from timeloom.pipeline.errors import DataError
from timeloom.pipeline.formats.dataset import Dataset, Split
from timeloom.pipeline.formats.problems import example_line
from timeloom.pipeline.formats.provenance import Provenance
from timeloom.pipeline.progress import log
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.data.row_sets import hash_shares
from timeloom.rl.loading.batches import NoRowsError, ShuffledBatches
from timeloom.rl.loading.bridge import read_row_groups
from timeloom.rl.loading.decoding import Decoder, step_discounts, vector
from timeloom.rl.loading.missing_shares import counted_features
from timeloom.rl.loading.parquet_files import ParquetFiles
from timeloom.rl.loading.sample_weights import draw_rows
from timeloom.rl.loading.sequences import read_sequences
from timeloom.rl.models.model import Model
from timeloom.rl.provenance.datasets import exposure_to
from timeloom.rl.settings import PolicyGradientSettings
from timeloom.rl.task import Task
from timeloom.rl.training.distributed import SINGLE_PROCESS, DistributedContext
from timeloom.rl.training.sources.returns import episode_returns

_EXAMPLES = 5
_TOLERATED_SHARE = 0.1
"""The share of a row group that may be dropped for lack of a next action before a warning is logged."""


class DatasetSource:
    """The `BatchSource` of offline training: shuffled batches from a dataset's train split."""

    def __init__(self, dataset: Dataset, context: DistributedContext = SINGLE_PROCESS) -> None:
        self._context, self.share = context, 1.0
        self.dataset, self._manifest = dataset, dataset.manifest
        self.id, self.description = dataset.manifest.dataset_id, f"the dataset at {dataset.folder}"
        self.largest_reward = max(-dataset.manifest.reward.low, dataset.manifest.reward.high)
        self._warned = threading.Lock()  # Taken for good by the reader thread that warns.

    def task(self) -> Task:
        return Task.of_dataset(self._manifest).model_copy(update={"features": counted_features(self.dataset)})

    def provenance(self, task: Task) -> Provenance:
        return (exposure_to(self.dataset, task.features),)

    def statistics(self) -> dict[str, float]:
        return {}

    def batches(self, model: Model, steps_done: int) -> Generator[Batch]:
        settings, algorithm = model.settings, model.algorithm
        files = ParquetFiles(self.dataset, "train")
        read, algorithm.rows = _reader(model), files.rows

        def read_kept(*source: Any, **options: Any) -> Generator[Batch]:
            with closing(read(*source, **options)) as groups:
                for group in groups:
                    kept = algorithm.training_mask(group)
                    yield group if kept is None else group[kept]

        batches = ShuffledBatches(
            files,
            *self._decoding(model, files),
            batch_size=settings.batch_size,
            seed=settings.seed,
            memory_bytes=settings.memory_mb * 2**20,
            threads=settings.reader_threads,
            device=model.device,
            finish=model.normalise,
            rows_done=steps_done * settings.accumulate * settings.batch_size,
            read=read_kept,
            can_shard=algorithm.sequences is None,
            rank=self._context.rank,
            ranks=self._context.size,
        )
        self.share = batches.share
        with closing(batches):
            try:
                yield from batches
            except NoRowsError:
                if algorithm.drop_reason:
                    raise self._all_dropped(files, algorithm.drop_reason) from None
                raise

    def one_pass(self, model: Model, split: Split) -> Generator[Batch]:
        """Every row of a split once, or by its sample weight; normalised, in batches of the model's size."""
        files, size = ParquetFiles(self.dataset, split), model.settings.batch_size
        random = np.random.default_rng(0)
        with closing(_reader(model)(files, *self._decoding(model, files))) as groups:
            for group in filter(len, groups):
                if group.sample_weight is not None:
                    group = group[torch.from_numpy(draw_rows(group, random))]
                for start in range(0, len(group), size):
                    yield model.normalise(group[start : start + size].map(lambda one: one.to(model.device)))

    def _decoding(
        self, model: Model, files: ParquetFiles
    ) -> tuple[list[str], Callable[[pa.Table, int], Batch]]:
        """The columns to read, and what makes a raw batch of them."""
        settings, algorithm, returns = model.settings, model.algorithm, None
        if isinstance(settings, PolicyGradientSettings):
            returns = _returns(files, model, settings)
        single = Decoder(
            self._manifest,
            model.task.features,
            settings.gamma,
            settings.time_unit,
            action_features=model.task.actions.features,
        )
        wants_windows = settings.use_multi_steps and returns is None and algorithm.is_policy
        windows = bool(self._manifest.multi_steps) and wants_windows
        decoder = dataclasses.replace(single, windows=windows)
        with_single = windows and model.learns_single_steps

        def decode(table: pa.Table, first_row: int) -> Batch:
            batch = decoder.decode(table)
            batch.one_step = single.decode(table) if with_single else None
            batch.returns = None if returns is None else returns[first_row : first_row + len(batch)]
            if algorithm.needs_probabilities:
                self._check_probabilities(batch, settings.algorithm)
            elif algorithm.weighs_evidence:
                units = hashed(table, "unit", settings.seed) >> 32
                batch.unit_hash = torch.from_numpy(units.astype(np.int64))
            else:
                batch.action_probability = None
            if not (algorithm.is_policy and (algorithm.bootstraps or settings.cpe_heads)):
                return batch
            usable = decoder.has_target(table, algorithm.needs_next_action)
            if usable.all():
                return batch
            self._warn_of_lost_rows(decoder.has_target(table) & ~usable, settings.algorithm)
            return batch[usable]

        unit = ["unit"] if algorithm.weighs_evidence else []
        return sorted({*decoder.columns, *(single.columns if with_single else ()), *unit}), decode

    def _all_dropped(self, files: ParquetFiles, reason: str) -> DataError:
        first = files.read(files.paths[0], 0, ["mdp_id", "sequence_number", "reward"])[:_EXAMPLES].to_pylist()
        lines = (example_line(row | {"detail": f"reward {row['reward']:g}"}) for row in first)
        head = f"all {files.rows:,} training rows of {self.description} have {reason}"
        return DataError("\n  ".join([head, *lines]))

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
                "Log them, or choose a method that needs none. Those below 1e-45 count as lacking."
            )


def hashed(table: pa.Table, column: str, seed: int) -> NDArray[np.uint64]:
    """A random number for each text in `column`, the same on every machine. Its lowest 11 bits are 0."""
    return (hash_shares(table[column], f"{seed % 2**64:016x}") * 2.0**64).astype(np.uint64)


def _reader(model: Model) -> Callable[..., Generator[Batch]]:
    if (sequences := model.algorithm.sequences) is None:
        return read_row_groups
    return partial(read_sequences, window=sequences.window, memory_bytes=model.settings.memory_mb * 2**20)


def _returns(files: ParquetFiles, model: Model, settings: PolicyGradientSettings) -> Tensor:
    """The discounted return of each row, in file order. Files are shuffled, so it reads all rows at once."""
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
