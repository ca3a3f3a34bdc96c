import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import truncnorm

from timeloom.pipeline.exploration import TruncatedGaussian, draw_choices


def test_a_choice_of_chance_0_is_never_drawn():
    uniform = np.array([[0], [0.249], [0.25], [np.nextafter(1, 0)]])
    assert draw_choices(np.tile([0, 0.25, 0, 0.75, 0], (4, 1)), uniform).tolist() == [1, 1, 3, 3]


@given(st.floats(2, 10), st.floats(0.01, 5), st.floats(0.001, 0.999))
def test_one_row_and_many_follow_the_truncated_normal(centre, noise, uniform):
    scale = noise * 4
    wanted = truncnorm((2 - centre) / scale, (10 - centre) / scale, centre, scale)
    gaussian, centres = TruncatedGaussian([2, 5], [10, 5], noise), np.array([[centre, 5]])

    many = gaussian.draw(centres, np.full((1, 2), uniform))
    one = gaussian.draw_one([centre, 5], lambda: uniform)

    for action, density in (one, (many[0].tolist(), gaussian.density(many, centres)[0])):
        assert action == pytest.approx([wanted.ppf(uniform), 5])
        assert density == pytest.approx(wanted.pdf(action[0]))
