"""The production benchmark counts its cases and its runs as its page says."""

from importlib import import_module
from pathlib import Path

import pytest

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    figures = import_module("production_suite.figures")
    learning = import_module("production_suite.learning_figures")


def case(difference, bound, interval, verdict="inconclusive", family="fatigue"):
    ends = interval and dict(zip(("lower", "upper"), interval, strict=True))
    report = {"verdict": verdict, "difference": ends, "estimates": {"dm": {"sampled_difference": ends}}}
    truth = {"logged": 10.0, "difference": difference, "bound": bound}
    return truth | {"family": family, "hides_state": family == "hidden"} | figures.answers(report)


def test_each_figure_counts_its_own_cases():
    part = figures.summarise_part(
        [
            case(4, 1, (3, 5), "better"),
            case(-4, 1, None),
            case(-1, 1, (1, 7), "better"),
            case(1e-15, 2, (-6, -1), "worse"),
            case(0, 0, (0, 0)),
            case(1, 1, (-9, 9), family="hidden"),
        ]
    )
    assert part["methods"]["timeloom"] == {
        "wrong": [1, 6],
        "false_verdicts": [1, 2],
        "coverage": [3, 5],
        "median_width": (1.25 + 3) / 2,
        "within_twice": [2, 4],
        "large_decided": [1, 2],
        "no_interval": [1, 6],
    }
    assert part["methods"]["plain_fqe"] == part["methods"]["timeloom"]
    assert (part["methods"]["wdr"]["median_width"], part["methods"]["wdr"]["coverage"]) == ("inf", [0, 0])
    assert part["missed"] == [*figures.TARGETS, "coverage in fatigue"]


def log(best, value, published=False, family="fatigue", no_exploration=10.0, best_constant=9.0, **peers):
    """The logged value is 10. Without a `value`, Timeloom was not run."""
    runs = {name: {"value": own, "standard_error": 0.02, "cpu_seconds": 1} for name, own in peers.items()}
    if value is not None:
        ours = {"value": value, "standard_error": 0.01, "cpu_seconds": 3, "algorithm": "effect_trees"}
        runs["timeloom"] = ours | {"published": published}
    known = {"logged": 10.0, "best": best, "no_exploration": no_exploration, "best_constant": best_constant}
    return known | {"family": family, "runs": runs}


def test_each_figure_of_learning_counts_its_own_runs():
    part = learning.summarise_part(
        [
            log(14, 12, published=True, prototype=11),
            log(12, 11.5, best_constant=11.7, prototype=12),
            log(12, 9.5, no_exploration=9.55),
            log(10.5, 10.2, published=True, family="near_best", no_exploration=10.4),
            log(10 + 1e-14, 10 + 1e-14, published=True, family="no_effect"),
        ]
    )
    assert part["learners"]["timeloom"] == {
        "share": pytest.approx((0.5 + 0.75 - 0.25 + 0.4) / 4),
        "share_of_large": pytest.approx((0.5 + 0.75 - 0.25) / 3),
        "harmed": [2, 5],
        "published_of_large": [1, 2],
        "published_of_none": [1, 2],
        "published": [3, 5],
        "cpu_seconds": 3,
    }
    peer = part["learners"]["prototype"]
    assert (peer["share"], peer["harmed"], peer["published"]) == (pytest.approx(0.625), [0, 2], [0, 0])
    assert part["learners"]["d3rlpy_cql"]["share"] is None
    assert part["families"]["fatigue"]["attainable"] == pytest.approx(0.8 / 3)
    assert (part["algorithms"], part["simulation_error"]) == ({"effect_trees": 5}, 0.002)
    assert part["missed"] == list(learning.TARGETS)


def test_a_family_is_held_against_its_best_peer_on_the_logs_that_both_have_run():
    part = learning.summarise_part(
        [
            log(20, 18, True, prototype=20, reward_trees=17),
            log(20, 18, True, prototype=16.8, reward_trees=19),
            log(20, None, prototype=20),
            log(10.5, 10.4, family="near_best", prototype=10.1, d3rlpy_cql=10.43),
            log(20, 19, True, family="habit", prototype=12, d3rlpy_dqn=15),
            log(10, 10, family="no_effect"),
        ]
    )
    leads = {name: found["lead"] for name, found in part["families"].items()}
    assert leads == pytest.approx({"fatigue": -0.04, "near_best": -0.06, "habit": 0.4, "no_effect": None})
    assert part["missed"] == ["share in near_best"]


@pytest.mark.parametrize(("bad", "missed"), [(1, []), (2, ["harmed", "published_of_none"])])
def test_one_run_in_twenty_may_do_harm_or_be_published_without_a_gain(bad, missed):
    logs = [log(10.5, 9.8, published=True)] * bad + [log(10.5, 9.95)] * (20 - bad)
    assert learning.summarise_part(logs)["missed"] == missed


@pytest.mark.parametrize(("seconds", "times", "passed"), [(120, 4, True), (135, 4.5, False)])
def test_a_time_limit_is_checked(seconds, times, passed):
    timing = figures.time_figure(seconds, before=30, most=4)
    assert (timing["times"], timing["passed"]) == (times, passed)
