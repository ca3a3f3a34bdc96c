import numpy as np
import pytest

from timeloom.pipeline.leakage.cells import cells_of

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 3e38]


@pytest.mark.parametrize("kind", ["normal", "counts", "offset"])
def test_many_values_fall_into_the_cells_that_they_do_in_double_precision(kind):
    random = np.random.default_rng(0)
    drawn = {
        "normal": random.normal(size=70_000),
        "counts": random.poisson(3, 70_000) - 2,
        "offset": 1000 + random.random(70_000).round(2),
    }
    values = np.concatenate([drawn[kind], SPECIAL]).astype(np.float32)
    single, double = (
        np.unique(cells_of(each), return_inverse=True)[1] for each in (values, values.astype(float))
    )
    assert single.max() > 10
    assert single.tolist() == double.tolist()
