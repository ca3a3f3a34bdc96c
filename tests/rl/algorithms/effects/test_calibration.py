"""The running regression, on a logger that takes the first of two actions three times in four."""

import pytest
import torch

from timeloom.rl.algorithms.effects.calibration import Calibration

PROBABILITIES = torch.tensor([[0.75, 0.25]]).expand(8, 2)
CONTRAST = torch.eye(2)[[0, 0, 0, 1] * 2] - PROBABILITIES
SIGN = torch.tensor([1.0] * 4 + [-1.0] * 4)
EFFECTS = torch.stack([0 * SIGN, SIGN], 1)


def calibrated(gain, rows=8, updates=1):
    """The second action is estimated to gain `SIGN`, and gains `gain`."""
    calibration = Calibration()
    for _ in range(updates):
        calibration.add(CONTRAST[:, 1] * gain, CONTRAST, EFFECTS, PROBABILITIES, torch.ones(8), rows)
    return float(calibration.scale), float(calibration.credit)


def test_few_rows_move_it_part_of_the_way():
    # The contrast c has E c^2 = 3/16 and E c^4 = 21/256. A gain of -1 leaves -c (1 + SIGN) unexplained. The
    # noise is 2 E c^4 / E c^2 = 7/8, or 7/64 over 8 rows. The priors' precisions are 4 and 2.
    scale = 1 - (3 / 16) / (3 / 16 + 4 * 7 / 64)
    credit = (3 / 32) / (3 / 64 + 2 * 7 / 64)
    assert calibrated(-1) == pytest.approx((scale, credit))


def test_a_large_log_counts_only_for_the_rows_that_were_seen():
    assert calibrated(-1, rows=10**9) == calibrated(-1)
    doubt = 7 / 8 / (8 * 104 / 5)  # The hundredth batch has a weight of 5 in 104.
    expected = (1 - (3 / 16) / (3 / 16 + 4 * doubt), (3 / 32) / (3 / 64 + 2 * doubt))
    assert calibrated(-1, rows=10**9, updates=100) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("gain", "scale"), [(SIGN, 1), (-SIGN, 0)], ids=["right", "reversed"])
def test_right_effects_are_kept_and_reversed_ones_dropped(gain, scale):
    assert calibrated(gain, rows=10**9, updates=50) == pytest.approx((scale, 0), abs=1e-6)
