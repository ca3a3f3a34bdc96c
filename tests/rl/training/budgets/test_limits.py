import pytest

from timeloom.pipeline import UsageError
from timeloom.rl.training.budgets.limits import Limit, Measured, Reading

REPORTED = Reading(Measured(3.1, 0.5), Measured(-0.9, 0.6), Measured(4, 0.4))
READING = Reading(Measured(3, 0.2), Measured(-1, 0.3), Measured(4, 0.1), REPORTED)


@pytest.mark.parametrize(
    ("rule", "limit", "excess", "nearest"),
    [
        ("at_most", 3.0, 0.6, 3.61),
        ("at_least", 3.0, 0.4, 2.59),
        ("max_rise", 0.0, -0.3, -0.299),
        ("max_fall", 1.0, 0.5, 1.51),
        ("max_rise", "5%", -0.3 - 0.05 * 3.6, "-6.81%"),
        ("max_rise", "-10%", -0.3 + 0.1 * 4.4, "-6.81%"),
        ("max_fall", "25%", 1.5 - 0.25 * 3.6, "41.7%"),
    ],
)
def test_each_rule_bounds_what_its_guardrail_does(rule, limit, excess, nearest):
    own = Limit("messages", rule, limit, 0, 1.0)
    assert own.excess(READING) == pytest.approx(excess)
    assert own.nearest(READING, 1e-4) == nearest
    assert Limit("messages", rule, nearest, 0, 1.0).excess(READING) < 0


def test_the_margin_can_be_the_estimates_own_or_less():
    assert Limit("messages", "at_most", 3.0, 0, 1.0, proves=False).excess(READING) == pytest.approx(0.2)
    assert Limit("messages", "at_most", 3.0, 0, 0.5).excess(READING) == pytest.approx(0.3)
    assert Limit("messages", "at_most", 3.0, 0, 0.0).excess(READING) == 0


def test_a_percentage_of_nothing_is_refused():
    with pytest.raises(UsageError, match="Give a number"):
        Limit("leaves", "max_rise", "5%", 0, 1.0).excess(Reading(*[Measured(0)] * 3))
