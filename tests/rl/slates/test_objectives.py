"""Seq2Slate's maths against numbers worked out by hand."""

from math import log, log2

import pytest
import torch
from torch import tensor

from timeloom.rl.slates import tours
from timeloom.rl.slates.objectives import attention_divergence, clamped_ratio, log_probability, swap_distance
from timeloom.rl.slates.ranking_metrics import ranking_metrics


def test_a_slates_probability_multiplies_the_shares_of_what_is_left():
    scores = tensor([[1.0, 2, 3, 50], [4, 1, 9, 50], [7, 7, 7, 50]]).log().expand(3, -1, -1)
    allowed = tensor([[True, True, True, False]]).expand(3, -1)
    found = log_probability(scores, allowed, tensor([[2, 0, 1], [1, 2, -1], [0, -1, -1]])).exp()
    assert found.tolist() == pytest.approx([3 / 6 * 4 / 5, 2 / 6 * 9 / 13, 1 / 6])


@pytest.mark.parametrize(
    ("clamp", "ratios", "gradients"),
    [("none", [0.5, 8], [0.5, 8]), ("universal", [0.5, 3], [0.5, 0]), ("aggressive", [0.5, 0], [0.5, 0])],
)
def test_clamps(clamp, ratios, gradients):
    log_ratio = tensor([log(0.5), log(8), 500], requires_grad=True)
    found = clamped_ratio(log_ratio, clamp, 3)
    found.sum().backward()
    assert found[:2].tolist() == pytest.approx(ratios)
    assert log_ratio.grad.tolist() == pytest.approx([*gradients, 0])
    assert found.isfinite().all()


def test_attention_is_compared_with_the_rewards_of_the_shown_items():
    scores = tensor([[1.0, 50, 3, 4]] * 3).log().requires_grad_()
    slates, rewards = (
        tensor([[2, 0, -1], [3, 0, 2], [0, 1, 2]]),
        tensor([[0.5, 0.5, 0], [2, 0, 0], [0, 0, 0]]),
    )
    found = attention_divergence(scores, slates, rewards)
    assert found.tolist() == pytest.approx([(log(0.5 / 0.75) + log(0.5 / 0.25)) / 2, 2 * log(2), 0])
    found.sum().backward()
    torch.testing.assert_close(scores.grad, tensor([[-0.25, 0, 0.25, 0], [0.25, 0, 0.75, -1], [0, 0, 0, 0]]))


def test_swap_distance_counts_the_swaps_of_neighbours_that_bring_a_slate_to_the_front():
    slates = tensor([[0, 1, 2, 3], [3, 2, 1, 0], [0, 1, 5, 2], [4, 1, -1, -1]])
    assert swap_distance(slates).tolist() == [0, 6, 3, 5]


def test_a_tour_closes_after_its_last_city():
    cities = tensor([[0.0, 0], [3, 0], [3, 4], [0, 4]]).expand(3, -1, -1)
    found = tours.reward(None, cities, tensor([[0, 1, 2, 3], [0, 2, 1, 3], [1, 2, 0, -1]]))
    assert found.tolist() == [-14, -18, -12]


def metrics(scores, gains, shown=None):
    scores = tensor(scores, dtype=torch.float32)
    shown = torch.ones_like(scores, dtype=torch.bool) if shown is None else tensor(shown)
    return {name: float(mean) for name, mean in ranking_metrics(scores, tensor(gains), shown).items()}


def test_ranking_metrics_ignore_the_padding():
    dcg = 1 + 3 / 2  # By score, the gains are 1, 0, 3, 0.
    assert metrics([[2, 4, 1, 3, 9]], [[3.0, 1, 0, 0, 5]], [[True] * 4 + [False]]) == pytest.approx(
        {"dcg": dcg, "ndcg": dcg / (3 + 1 / log2(3)), "map": (1 + 2 / 3) / 2, "auc": 3 / 4}
    )


def test_ties_earn_nothing_from_the_logged_order():
    shared = (1 + 1 / log2(3)) / 2
    expected = {"dcg": shared, "ndcg": shared, "map": 1 / 2, "auc": 3 / 4}
    for gains in ([1.0, 0, 0], [0.0, 1, 0]):
        assert metrics([[5, 5, 1]], [gains]) == pytest.approx(expected)


def test_rows_that_do_not_define_a_metric_are_left_out_of_it():
    second = 1 / log2(3)
    assert metrics([[2, 1]] * 3, [[0.0, 1], [0, 0], [1, 1]]) == pytest.approx(
        {"dcg": (1 + 2 * second) / 3, "ndcg": (second + 1) / 2, "map": 3 / 4, "auc": 0}
    )
    assert set(metrics([[2, 1]], [[0.0, 0]]).values()) == {0}
