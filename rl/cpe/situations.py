"""A dataset's rows as the fitted networks see them, with what the model's own policy does in each state."""

from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from timeloom.pipeline.dataset import Dataset, Split
from timeloom.pipeline.exploration import TruncatedGaussian
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.clock import Clock
from timeloom.rl.cpe.episodes import codes
from timeloom.rl.cpe.transitions import Situations, Transitions
from timeloom.rl.loading.bridge import read_row_groups
from timeloom.rl.loading.decoding import Decoder, vector
from timeloom.rl.loading.parquet_files import ParquetFiles
from timeloom.rl.model import Model

_CHOICES_AT_ONCE = 2**15
_TRAINING_COLUMNS = (
    "unit",
    "sequence_number_ordinal",
    "time_since_first",
    "time_diff",
    "terminal",
    "has_next",
)
_COPIES = 3
"""Rows are in memory raw, joined and normalised."""


def read_split(
    dataset: Dataset, split: Split, model: Model, columns: Sequence[str]
) -> Generator[tuple[Batch, pa.Table, Tensor]]:
    """One pass, in pieces that a network can take at once: raw rows, `columns`, and who has a next action."""
    decoder = Decoder(dataset.manifest, model.task.features, gamma=1)

    def decode(table: pa.Table, _: int) -> tuple[Batch, pa.Table, Tensor]:
        return decoder.decode(table), table.select(columns), decoder.has_target(table, needs_next_action=True)

    wanted = list(dict.fromkeys([*decoder.columns, *columns]))
    with closing(read_row_groups(ParquetFiles(dataset, split), wanted, decode)) as groups:
        for batch, table, has_action in groups:
            size = _rows_at_once(model, batch.allowed)
            for start in range(0, len(batch), size):
                rows = slice(start, start + size)
                yield batch[rows], table[rows], has_action[rows]


def read_transitions(dataset: Dataset, model: Model, clock: Clock, memory_bytes: int) -> Transitions:
    """The train split, or as much of it as fits. It is shuffled, so its first rows are a fair sample."""
    pieces, size = [], 0
    with closing(read_split(dataset, "train", model, _TRAINING_COLUMNS)) as split:
        for piece in split:
            pieces.append(piece)
            size += piece[1].nbytes + sum(column.nbytes for column in piece[0].tensors())
            size += 8 * len(piece[0]) * (model.states.width + len(model.task.actions.names))
            if _COPIES * size > memory_bytes:
                break
    batches, tables, has_action = zip(*pieces, strict=True)
    batch, table = Batch.concatenate(batches), pa.concat_tables(tables)
    has_next = vector(table, "has_next")
    if clock.time_unit:
        elapsed, gap = vector(table, "time_since_first"), vector(table, "time_diff")
        gap = np.where(has_next, gap, gap[has_next].min() if has_next.any() else np.ceil(clock.time_unit))
    else:
        elapsed, gap = vector(table, "sequence_number_ordinal") - 1, np.ones(len(batch))
    return Transitions(
        now=situations(model, batch.state, batch.action, batch.allowed, batch.candidates),
        next=situations(
            model, batch.next_state, batch.next_action, batch.next_allowed, batch.next_candidates
        ),
        rewards=torch.column_stack([batch.reward] + ([] if batch.metrics is None else [batch.metrics])),
        elapsed=torch.tensor(elapsed, dtype=torch.float64),
        gap=torch.tensor(gap, dtype=torch.float64),
        terminal=torch.tensor(vector(table, "terminal")),
        has_next=torch.tensor(has_next),
        has_next_action=torch.tensor(has_next) & torch.cat(has_action),
        unit=torch.from_numpy(codes(table["unit"])),
    )


@torch.no_grad()
def situations(
    model: Model, state: Tensor, action: Tensor, allowed: Tensor | None, candidates: Tensor | None
) -> Situations:
    """From raw columns. A continuous row gets two choices: the policy's action, and the logged one."""
    pieces = torch.split(torch.arange(len(state)), _rows_at_once(model, allowed))
    if model.task.actions.kind == "continuous":
        chosen = torch.cat([model.actions(state[rows]) for rows in pieces])
        candidates = torch.stack([_explored(model, chosen), action], 1)
        logged = torch.ones(len(state), dtype=torch.int64)
        policy = one_hot(1 - logged, 2).float()
    else:
        inputs = ([None if each is None else each[rows] for each in (allowed, candidates)] for rows in pieces)
        policy = torch.cat(
            [model.probabilities(state[rows], *more) for rows, more in zip(pieces, inputs, strict=True)]
        )
        logged = action
        if candidates is not None and allowed is not None:
            # By its features. A candidate that is listed twice is one action, with both probabilities.
            same = (candidates == action[:, None]).all(-1) & allowed
            logged = same.int().argmax(1)
            policy = (policy * ~same).scatter_add(1, logged[:, None], (policy * same).sum(1, keepdim=True))
    return Situations(
        state=model.states.forward(state),
        candidates=None if candidates is None else model.action_vectors.forward(candidates),
        allowed=torch.ones_like(policy, dtype=torch.bool) if allowed is None else allowed,
        policy=policy,
        logged=logged,
    )


def _explored(model: Model, actions: Tensor) -> Tensor:
    """One draw of the policy's own noise."""
    if not (noise := model.settings.policy.noise):
        return actions
    low, high = zip(*((each.low, each.high) for each in model.task.actions.features), strict=True)
    uniform = torch.rand_like(actions, dtype=torch.float64).numpy()
    return torch.from_numpy(
        TruncatedGaussian(low, high, noise).draw(actions.double().numpy(), uniform)
    ).float()


def _rows_at_once(model: Model, allowed: Tensor | None) -> int:
    choices = len(model.task.actions.names) if allowed is None else allowed.shape[1]
    return max(16, _CHOICES_AT_ONCE // max(choices, 4))
