"""Equal candidates are one action. A log gives either their summed probability, or one position's.

With p logged, and m positions equal to the chosen one, take T = [m > 1] / p. If p is the sum, the mean of T
is at most the number G of a row's groups of equal candidates. If p is one position's, that of T / m is G.
"""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from timeloom.pipeline.formats.dataset import SPLITS, Dataset
from timeloom.pipeline.thresholds import THRESHOLDS
from timeloom.rl.algorithms.candidates import same_action
from timeloom.rl.cpe.checks import FailedCheck
from timeloom.rl.cpe.data.discounting import Floats
from timeloom.rl.cpe.data.encoding import has_true_probabilities
from timeloom.rl.cpe.data.row_sets import RowSet
from timeloom.rl.loading.decoding import matrix, padded, vector

_SAMPLE_ROWS = 2**16


@dataclass(frozen=True)
class EqualCandidates:
    by_position: bool = False
    """The log gives one position's probability, which has to be multiplied by the number of equal ones."""
    remark: FailedCheck | None = None


def find_equal_candidates(dataset: Dataset) -> EqualCandidates:
    """How the log counts equal candidates, judged by a sample of its rows. It reads no reward."""
    manifest = dataset.manifest
    if manifest.actions.kind != "parametric" or not has_true_probabilities(dataset):
        return EqualCandidates()
    columns = ["action", "candidates", "action_probability", *["sample_weight"] * manifest.has_sample_weights]
    width, parts = len(manifest.actions.features), list[Floats]()
    with closing(RowSet(SPLITS).read(dataset, columns, lambda table: _counts(table, width))) as groups:
        for group in groups:
            parts.append(group)
            if sum(map(len, parts)) >= _SAMPLE_ROWS:
                break
    copies, groups_in_row, probability, mass = np.concatenate(parts).T
    if not (share := float(np.average(groups_in_row > 0, weights=mass))):
        return EqualCandidates()
    taken = (copies > 1) / probability
    summed, by_position = (_stderrs(mass * (each - groups_in_row)) for each in (taken, taken / copies))
    can_be_summed, can_be_by_position = (
        each <= THRESHOLDS.weight_stderrs for each in (summed, abs(by_position))
    )
    where = f"{share:.1%} of the rows list equal candidates, which are one action"
    if can_be_summed and not can_be_by_position:
        return EqualCandidates()
    if can_be_by_position and not can_be_summed:
        how = "The log gives the probability of one position, so it was multiplied by their number."
        return EqualCandidates(True, FailedCheck("equal_candidates", f"{where}. {how}"))
    doubt = (
        f"{where}, and the log does not show whether action_probability is their sum or one position's. "
        "Log the sum, or a feature that tells them apart. If it is the sum, set trust_probabilities=true."
    )
    matters = share > THRESHOLDS.max_equal_candidates_share
    return EqualCandidates(False, FailedCheck("equal_candidates", doubt, ("better", "worse") * matters))


def _counts(table: pa.Table, width: int) -> Floats:
    """[rows, 4] The copies of the logged action, the groups of equal candidates, p, and the sample weight."""
    table = table[:_SAMPLE_ROWS]
    vectors, inside = padded(table, "candidates", width)
    vectors, action = np.nan_to_num(vectors), np.nan_to_num(matrix(table, "action", width))
    copies = same_action(*map(torch.from_numpy, (action, inside, vectors))).sum(1).clamp(min=1).numpy()
    rows = np.nonzero(inside)[0]
    items = np.column_stack([rows.astype(np.float32), vectors[inside] + 0])  # Adding 0 turns -0 into 0.
    _, first, sizes = np.unique(items.view(f"V{items.strides[0]}"), return_index=True, return_counts=True)
    groups = np.bincount(rows[first[sizes > 1]], minlength=len(table))
    mass = vector(table, "sample_weight") if "sample_weight" in table.column_names else np.ones(len(table))
    return np.column_stack([copies, groups, vector(table, "action_probability"), mass])


def _stderrs(terms: Floats) -> float:
    """By how many standard errors the sum of `terms` is above 0. Rounded probabilities do not count."""
    return float(terms.sum() / max(np.linalg.norm(terms), 1.0))
