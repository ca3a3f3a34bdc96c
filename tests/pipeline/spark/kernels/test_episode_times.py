from itertools import pairwise
from types import SimpleNamespace

import pyarrow as pa
import pytest

from timeloom.pipeline.spark.columns import COPIES
from timeloom.pipeline.spark.kernels.episode_times import EpisodeTimes

ROWS = [
    ("a", 1, -2.0, 1),
    ("a", 2, 3.0, 2),
    ("a", 7, float("nan"), 1),
    ("a", 8, 5.0, 1),
    (None, 3, 9.0, 1),
    ("b", None, 9.0, 1),
    ("b", 4, 0.5, 1),
    ("c", 0, 1.0, 1),
    ("c", 3, None, 1),
]


@pytest.mark.parametrize("cuts", [(), (2,), (1, 4, 6), range(1, 9)])
def test_episodes_have_the_same_times_wherever_the_chunks_are_cut(cuts):
    rows = pa.record_batch(
        [*map(list, zip(*ROWS, strict=True))], ["mdp_id", "sequence_number", "reward", COPIES]
    )
    spans = pairwise([0, *cuts, len(rows)])
    chunks = [SimpleNamespace(unlinked=rows[start:end], is_last=end == len(rows)) for start, end in spans]
    assert pa.Table.from_batches(EpisodeTimes("sequence_number", False)(chunks)).to_pydict() == {
        "first": [1, 4, 0],
        "last": [8, 4, 3],
        "gap": [5, 0, 3],
        "earlier_steps": [4, 0, 1],
        "last_reward": [5, 0.5, 0],
        "earlier_rewards": [8, 0, 1],
    }
