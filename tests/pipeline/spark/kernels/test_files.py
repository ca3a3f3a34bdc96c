import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from timeloom.pipeline.spark.columns import FILE, ORDER, SPLIT
from timeloom.pipeline.spark.kernels.files import LINE_END, Encoder, parcels


def test_files_are_the_same_in_whatever_order_the_pieces_of_their_parcels_arrive():
    random, count = np.random.default_rng(0), 60_000
    order, places = random.permutation(count), np.arange(count, dtype=np.int32)
    rows = pa.table({"value": order / 7, SPLIT: places % 2, FILE: places % 3, ORDER: order})
    sent = pa.Table.from_batches([each for part in rows.to_batches(20_000) for each in parcels([part])])
    arrived = sent.take(random.permutation(len(sent))).to_batches(50)

    lines = pa.Table.from_batches(Encoder(rows.schema, 4000, 2**20)(arrived)).sort_by("number").to_pylist()
    for split, file in np.ndindex(2, 3):
        own = [
            each["line"] + LINE_END.encode() for each in lines if (each[SPLIT], each[FILE]) == (split, file)
        ]
        expected = np.sort(order[(places % 2 == split) & (places % 3 == file)]) / 7
        assert pq.read_table(pa.BufferReader(b"".join(own))).to_pydict() == {"value": expected.tolist()}
