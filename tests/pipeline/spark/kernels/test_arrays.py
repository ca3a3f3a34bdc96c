import numpy as np
import pyarrow as pa
import pytest

from timeloom.pipeline.spark.kernels.arrays import choose, groups, in_pieces, is_true, joined, lengths, take

WIDE = [[float(10 * row + column) for column in range(9)] for row in range(4)]
LISTS = {
    "regular": WIDE,
    "null and empty": [WIDE[0], None, [], WIDE[3]],
    "ragged": [WIDE[0], WIDE[1] * 2, [], WIDE[3]],
    "a null number": [WIDE[0], [None, *WIDE[1][1:]], WIDE[2], WIDE[3]],
    "all null": [None] * 4,
}


@pytest.mark.parametrize("rows", [[], [3, 3, -1, 0, 1, 2], [-1, -1]])
@pytest.mark.parametrize("case", LISTS)
def test_take_gives_the_lists_and_structs_at_those_rows(case, rows):
    kind = pa.list_(pa.float64())
    records = [each and {"values": each, "other": 1} for each in [each or None for each in LISTS[case]]]
    for values, of in ((LISTS[case], kind), (records, pa.struct({"values": kind, "other": pa.int8()}))):
        taken = take(pa.array([values[0], *values], of)[1:], np.array(rows, np.int64))
        assert (taken.type, taken.to_pylist()) == (of, [None if row < 0 else values[row] for row in rows])


def test_a_row_that_no_condition_chooses_has_no_entries():
    lists = pa.array([[1], None, [2, 3]])
    assert lengths(choose([np.array([True, False, True])], [lists])).tolist() == [1, 0, 2]
    assert choose([np.array([True, True, False])], [lists]).to_pylist() == [[1], None, None]


@pytest.mark.parametrize("start", [0, 3, 9, 12])
def test_null_is_not_true_wherever_an_array_starts(start):
    for values in ([True, False, True] * 4, [True, None, False] * 4):
        assert is_true(pa.array(values)[start:]).tolist() == [each is True for each in values[start:]]


def test_groups_list_each_keys_rows():
    keys, places = groups(pa.array(["b", "a", "b", "c", "a"]))
    assert (keys, [each.tolist() for each in places]) == (["b", "a", "c"], [[0, 2], [1, 4], [3]])
    assert groups(pa.array([], pa.string())) == ([], [])


@pytest.mark.parametrize("size", [1, 4096, 4097, 50_000])
def test_pieces_join_to_the_same_bytes(size):
    content = np.random.default_rng(size).bytes(size)
    pieces = in_pieces(pa.py_buffer(content))
    assert joined([pieces[:1], pa.nulls(2, pa.binary()), pieces[1:]]).to_pybytes() == content
