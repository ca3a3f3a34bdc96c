"""The realised value against sums by hand, and against what a report promised."""

import json

import numpy as np
import pytest
from scipy.stats import sem, t

from timeloom import rl
from timeloom.pipeline import DataError, UsageError


@pytest.fixture(scope="module")
def episodes(make_log, rule):
    """A log that the model served, with episodes of these `lengths`."""

    def build(lengths, reward, ends=True, gap=1, **more):
        episode = np.arange(len(lengths)).repeat(lengths)
        step = np.arange(len(episode)) - (np.cumsum(lengths) - lengths)[episode]
        is_last, ends = step == lengths[episode] - 1, np.broadcast_to(ends, len(lengths))[episode]
        features, columns = rule.draw(len(episode))
        columns |= {
            "mdp_id": episode,
            "sequence_number": step * gap,
            "terminal": is_last & ends,
            "truncated": is_last & ~ends,
            "reward": reward(episode, step),
        }
        columns |= {name: each(episode, step) for name, each in more.items() if callable(each)}
        facts = {name: each for name, each in more.items() if not callable(each)}
        if "names" in facts:
            facts["metrics"] = facts.pop("names")
        return make_log(features, columns, **facts)

    return build


@pytest.fixture
def promise(rule, tmp_path):
    """A report of the model, with a value of about `value`, and messages of about 1."""

    def write(value, gain=0.5, horizon=None, guardrail=None, **changes):
        def findings(value, gain):
            own, base, change = (
                {"value": x, "lower": x - 0.1, "upper": x + 0.1} for x in (value, value - gain, gain)
            )
            named = {"estimator": "drl"}
            return {"estimates": {}, "headline": own | named, "baseline": base | named, "difference": change}

        report = findings(value, gain) | {
            **{
                "model_id": rl.load_policy(rule.model).model_id,
                "gamma": 0.5,
                "horizon": horizon,
                "time_unit": None,
            },
            **{
                "episodes": 1,
                "rows": 1,
                "omitted": {},
                "diagnostics": {},
                "verdict": "better",
                "reasons": [],
            },
            "metrics": {"messages": findings(1, 0)},
            "guardrails": [
                {"metric": "messages", "rule": key, "limit": x} for key, x in (guardrail or {}).items()
            ],
            "config": {},
        }
        (file := tmp_path / "report.json").write_text(json.dumps(report | changes))
        return file

    return write


def kinds(result):
    return [each["kind"] for each in result["alerts"]]


def test_whole_episodes_give_the_mean_return_with_students_interval(episodes, rule):
    rewards = np.random.default_rng(0).normal(size=(150, 3))
    days = {"ds": lambda _, step: np.char.add("2026-03-0", (step + 1).astype(str))}
    found = rl.monitor(episodes(np.full(150, 3), lambda *at: rewards[at], **days), rule.model)["realised"]

    returns = rewards @ [1, 0.5, 0.25]
    assert (found["value"], found["horizon"], found["episodes"]) == (pytest.approx(returns.mean()), None, 150)
    assert (found["lower"], found["upper"]) == pytest.approx(
        t.interval(0.95, 149, returns.mean(), sem(returns))
    )
    assert [day["ds"] for day in found["by_day"]] == ["2026-03-01", "2026-03-02", "2026-03-03"]
    assert [day["reward"]["value"] for day in found["by_day"]] == pytest.approx(rewards.mean(0))


def test_the_episodes_of_one_user_are_one_draw_and_count_by_their_weight(episodes, rule):
    rewards, weights = np.random.default_rng(0).normal(size=40), np.arange(40) % 3 + 1.0
    users = {"unit": lambda episode, _: (episode // 10).astype(str)}
    log = [np.ones(400, int), lambda episode, _: rewards[episode // 10]]
    found = rl.monitor(episodes(*log, **users), rule.model)["realised"]
    weighted = episodes(
        *log, sample_weight=lambda episode, _: weights[episode // 10], has_sample_weights=True
    )

    assert (found["lower"], found["upper"]) == pytest.approx(
        t.interval(0.95, 39, rewards.mean(), sem(rewards))
    )
    assert rl.monitor(weighted, rule.model)["realised"]["value"] == pytest.approx(
        np.average(rewards, weights=weights)
    )


@pytest.mark.parametrize(("gap", "time_unit"), [(1, None), (86_400, 86_400)])
def test_episodes_that_are_followed_for_longer_stand_in_for_cut_off_ones(
    episodes, rule, promise, gap, time_unit
):
    # Half of the users leave after each step, and the log follows each kind for 1, 2 and 3 steps.
    life, follow_up = np.tile([1, 1, 1, 1, 2, 2, 3, 4], 30), np.repeat([1, 2, 3], 80)
    data = episodes(np.minimum(life, follow_up), lambda _, step: step + 1.0, life <= follow_up, gap)

    def realised(horizon):
        return rl.monitor(data, rule.model, report=promise(1.7, horizon=horizon, time_unit=time_unit))

    value = 1 + 2 * 0.5 / 2 + 3 * 0.25 / 4
    assert (realised(3)["realised"]["value"], realised(3)["realised"]["status"]) == (
        pytest.approx(value),
        "within",
    )
    assert realised(2)["realised"]["value"] == pytest.approx(1.5)
    longer = realised(10)
    assert (longer["realised"]["horizon"], longer["realised"]["status"], longer["alerts"]) == (3, None, [])
    assert longer["realised"]["value"] == pytest.approx(value)
    assert "evaluate again with --horizon 3" in longer["notes"][0]


def test_a_sample_of_whole_episodes_bounds_the_memory(episodes, rule):
    found = rl.monitor(episodes(np.full(1000, 4), lambda _, step: step * 1.0), rule.model, max_rows=1000)[
        "realised"
    ]
    assert (found["value"], found["sampled_share"]) == (pytest.approx(0.5 + 2 / 4 + 3 / 8), 0.25)
    assert found["rows"] == 4 * found["episodes"] == pytest.approx(1000, rel=0.2)


def noisy(mean):
    return lambda episode, _: mean(episode) + np.random.default_rng(0).normal(0, 0.3, len(episode))


def test_a_value_clearly_below_the_promise_is_an_alert(episodes, rule, promise):
    data = episodes(np.ones(400, int), noisy(np.ones_like))
    for value, status, alerts in ((1.1, "within", []), (0.5, "above", []), (1.3, "below", ["value"])):
        result = rl.monitor(data, rule.model, report=promise(value))
        assert (result["realised"]["status"], kinds(result)) == (status, alerts)


def test_a_few_rows_without_a_rare_reward_break_no_promise(episodes, rule, promise):
    found = rl.monitor(
        episodes(np.ones(50, int), lambda _, step: step * 0.0), rule.model, report=promise(0.13)
    )
    assert (found["alerts"], found["realised"]["upper"]) == ([], pytest.approx(3 / 50))


@pytest.mark.parametrize(
    ("served", "held_out", "alerts"),
    [
        (1, 0.5, []),
        (0.6, 0.1, []),
        (0.82, 0.44, ["value"]),
        (1, 0.9, ["holdout"]),
        (0.6, 0.9, ["holdout", "value"]),
    ],
)
def test_a_held_out_group_tells_a_bad_season_from_a_bad_policy(
    episodes, rule, promise, served, held_out, alerts
):
    reward = noisy(lambda episode: np.where(episode % 4, served, held_out))
    marks = {"metrics": lambda episode, _: (episode[:, None] % 4 == 0) * 1.0, "names": ["control"]}
    result = rl.monitor(
        episodes(np.ones(600, int), reward, **marks), rule.model, report=promise(1), holdout="control"
    )

    rewards, is_served = reward(np.arange(600), None), np.arange(600) % 4 > 0
    assert kinds(result) == alerts
    assert result["realised"]["value"] == pytest.approx(rewards[is_served].mean())
    gain = result["realised"]["holdout"]["difference"]["value"]
    assert gain == pytest.approx(rewards[is_served].mean() - rewards[~is_served].mean())


def test_a_metric_alerts_only_if_it_is_clearly_beyond_a_guardrail(episodes, rule, promise):
    messages = {"metrics": lambda *at: noisy(lambda episode: 1.5)(*at)[:, None], "names": ["messages"]}
    data = episodes(np.ones(400, int), noisy(np.ones_like), **messages)
    for rule_name, kept, broken in (
        ("at_most", 1.5, 1.4),
        ("at_least", 1.5, 1.6),
        ("max_rise", "45%", "20%"),
    ):
        for limit, alerts in ((kept, []), (broken, ["metric"])):
            result = rl.monitor(data, rule.model, report=promise(1, guardrail={rule_name: limit}))
            assert (kinds(result), result["realised"]["metrics"]["messages"]["status"]) == (alerts, "above")


def test_the_report_must_be_of_this_model_at_any_exploration(episodes, rule, promise):
    data = episodes(np.ones(50, int), noisy(np.ones_like))
    other = {
        "model_id": rl.load_policy(rule.model, epsilon=0.1).model_id,
        "config": {"policy": {"epsilon": 0.1}},
    }
    assert (
        "policy.epsilon=0.3, where the report has 0.1"
        in rl.monitor(data, rule.model, report=promise(1, **other))["notes"][0]
    )
    with pytest.raises(UsageError, match="is of the policy abc, and the model at"):
        rl.monitor(data, rule.model, report=promise(1, model_id="abc"))
    with pytest.raises(DataError, match="is not a report that this release"):
        rl.monitor(data, rule.model, report=rule.model / "manifest.json")


MARCH = ("2026-03-01", "2026-03-21")


def worth(steps):
    return (1 - 0.99**steps) / 0.01


@pytest.fixture(scope="module")
def days(episodes):
    """The days `first` to `last` of March, of episodes that begin on the days `start` and last for `life`."""

    def build(start, life, first, last, reward=lambda age: 1.0):
        start = start[(start + life > first) & (start <= last)]
        seen = start.clip(min=first)

        def age(episode, step):
            return (seen - start)[episode] + step

        return episodes(
            np.minimum(start + life, last + 1) - seen,
            lambda *at: noisy(lambda _: reward(age(*at)))(*at),
            start + life <= last + 1,
            ds=lambda episode, step: (np.datetime64("2026-02-28") + seen[episode] + step).astype(str),
            sequence_number=age,
            ds_range=(f"2026-03-{first:02}", f"2026-03-{last:02}"),
        )

    return build


# Of 21 days, 13 days' arrivals are under way on the first, with 1 to 13 steps left.
STEADY = (21 * worth(7) + worth(np.arange(1, 14).clip(max=7)).sum()) / 34


@pytest.mark.parametrize("first", [15, 22])
@pytest.mark.parametrize(("level", "alerts"), [(1, []), (0.85, ["value"])])
def test_a_week_of_a_steady_population_has_more_cut_starts_than_the_report(
    days, rule, promise, first, level, alerts
):
    data = days(np.arange(-12, 29).repeat(40), 14, first, 28, lambda _: level)
    for value, span in (
        (STEADY, MARCH),
        (STEADY, None),
        (worth(7), MARCH),
    ):  # The last began with the product.
        report = promise(value, gamma=0.99, horizon=7, ds_range=span)
        result = rl.monitor(data, rule.model, report=report, from_ds="2026-03-22")
        found = result["realised"]
        assert found["upper"] < value - 0.1
        assert (kinds(result), found["status"]) == (alerts, "below" if alerts else None)
        assert 0 < found["compared"]["upper"] - level * worth(7) < 0.35
        assert any("under way" in each for each in result["notes"]) != bool(alerts)


@pytest.mark.parametrize(("level", "alerts"), [(1, []), (0.85, ["value"])])
def test_a_few_rich_newcomers_do_not_hide_a_fall(days, rule, promise, level, alerts):
    data = days(np.arange(-80, 29).repeat(8), 100, 22, 28, lambda age: level * np.where(age < 7, 3, 1))
    ages = np.append(np.arange(1, 100), np.zeros(21))[:, None] + np.arange(7)
    value = (np.where(ages < 7, 3, ages < 100) @ 0.99 ** np.arange(7)).mean()
    report = promise(value, gamma=0.99, horizon=7, ds_range=MARCH)
    assert kinds(rl.monitor(data, rule.model, report=report)) == alerts


def test_a_cohort_is_compared_only_from_its_start(days, rule, promise):
    def monitored(first, level=1, horizon=None, **settings):
        report = promise(worth(horizon or 21), gamma=0.99, horizon=horizon, ds_range=MARCH, rows=21)
        data = days(np.ones(100, int), 21, first, horizon or 21, lambda _: level)
        result = rl.monitor(data, rule.model, report=report, **settings)
        return result["realised"]["status"], kinds(result), "only their last steps" in str(result["notes"])

    assert monitored(1) == ("within", [], False)
    assert monitored(1, 0.9) == monitored(1, 0.9, horizon=7) == ("below", ["value"], False)
    assert monitored(1, from_ds="2026-03-15") == monitored(15) == monitored(21) == (None, [], True)


@pytest.mark.parametrize("last", [22, 28])
def test_single_decisions_are_compared_over_any_days(days, rule, promise, last):
    data = days(np.arange(15, 29).repeat(200), 1, 15, last, lambda _: 0.8)
    result = rl.monitor(data, rule.model, report=promise(1, ds_range=MARCH), from_ds="2026-03-22")
    assert kinds(result) == ["value"]


@pytest.mark.parametrize(
    ("guardrail", "lowest", "note"),
    [
        ({"at_most": 1.5}, 0, None),
        ({"max_rise": "10%"}, -1, None),
        ({"at_most": 90}, 0, "hold so far, short of the horizon: messages must be at most 90."),
        ({"at_most": 1.5}, -1, "does not reach the report's horizon: messages must be at most 1.5."),
        ({"at_least": 95, "max_rise": 1}, 0, "messages must be at least 95; messages may rise by at most 1."),
    ],
)
def test_guardrails_on_a_short_log_alert_or_are_named(episodes, rule, promise, guardrail, lowest, note):
    def metrics(episode, _):
        return np.column_stack([np.where(episode, np.where(episode % 4, 50, 0.5), lowest), episode % 4 == 0])

    marks = {"metrics": metrics, "names": ["messages", "holdout"]}
    data = episodes(np.full(200, 3), lambda _, step: step * 1.0, False, **marks)
    result = rl.monitor(data, rule.model, report=promise(2, horizon=10, guardrail=guardrail))
    assert result["realised"]["metrics"]["messages"]["value"] == pytest.approx(87.5)
    assert kinds(result) == ([] if note else ["metric"])
    assert result["notes"][-1].endswith(note) if note else "guardrails" not in str(result["notes"])


def test_users_who_have_not_been_back_are_followed_to_the_last_day(episodes, rule, promise):
    # Each is back on half of the days, in every pattern alike, and earns 1 for a visit.
    visits = np.column_stack([np.ones(128), np.arange(128)[:, None] >> np.arange(6) & 1])
    day = np.nonzero(visits)[1]
    times = {"ds": lambda *_: (np.datetime64("2026-03-22") + day).astype(str)}
    times["sequence_number"] = lambda *_: day * 86_400
    data = episodes(visits.sum(1).astype(int), lambda _, step: np.ones(len(step)), False, **times)
    value = 1 + (worth(7) - 1) / 2
    found = rl.monitor(data, rule.model, report=promise(value, gamma=0.99, horizon=7, time_unit=86_400))
    assert (found["realised"]["value"], found["realised"]["status"]) == (pytest.approx(value), "within")
