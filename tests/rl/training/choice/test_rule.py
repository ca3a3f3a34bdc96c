import numpy as np
import pytest

from timeloom.rl.cpe.inference.bootstrap import BootstrapEstimate
from timeloom.rl.cpe.selection import Selected
from timeloom.rl.training.choice.rule import Candidate, choose


def candidate(name, value, agreement, evidence=None, margin=0.3):
    """Two with the default margin differ clearly from hypot(0.3, 0.3) + 0.1 = 0.524 on."""
    logged = BootstrapEstimate(0.0, np.zeros(9), 50)
    estimate = None if value is None else BootstrapEstimate(value, np.full(9, value), 50, margin)
    return Candidate(name, Selected({}, logged, estimate, 0.1, agreement), evidence)


@pytest.mark.parametrize(
    ("candidates", "winner", "reason"),
    [
        ([("near", 0.0, 0.9), ("far", 0.53, 0.2)], "far", "clearly beaten"),
        ([("far", 0.52, 0.2), ("near", 0.0, 0.9)], "near", "nearest the logger"),
        ([("near", 0.0, 0.9), ("mid", 0.4, 0.5), ("far", 0.8, 0.2)], "mid", "nearest the logger"),
        ([("first", 0.0, 0.5), ("second", 0.1, 0.51)], "first", "nearest the logger"),
        ([("near", 0.5, 0.9), ("learned", 0.0, 0.2, "was checked")], "learned", "This one was checked"),
        ([("near", 0.53, 0.9), ("learned", 0.0, 0.2, "was checked")], "near", "clearly beaten"),
        ([("a", 0.0, 0.9, "was checked"), ("b", 0.6, 0.2, "too")], "b", "clearly beaten"),
        ([("near", 9.0, 0.9), ("unknown", None, 0.2, "was checked")], "unknown", "was checked"),
    ],
)
def test_the_choice(candidates, winner, reason):
    chosen, why = choose([candidate(*each) for each in candidates])
    assert (chosen.name, reason in why) == (winner, True)


def test_the_summary_gives_the_gain_or_says_that_it_is_unknown():
    known = {"gain": 1, "lower": 0.7, "upper": 1.3, "agreement": 0.5}
    assert candidate("", 1.0, 0.5).selected.summary() == pytest.approx(known)
    assert candidate("", None, 0.5).selected.summary() == dict.fromkeys(known) | {"agreement": 0.5}
