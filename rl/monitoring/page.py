"""monitor.html: the values and charts that `templates/monitoring.html.jinja` lays out."""

from markupsafe import Markup

from timeloom.rl.monitoring.schema import Drift, Monitoring, Outcome, Realised
from timeloom.rl.report.charts import BLUE, DARK, GREY, ErrorBar, bar_chart, interval_chart
from timeloom.rl.report.rendering import render
from timeloom.rl.report.schema import Interval

_MOST_CHARTS, _MOST_DAYS = 6, 31


def monitoring_page(found: Monitoring) -> bytes:
    charted = sorted((each for each in found.drift if each.bins), key=lambda each: not each.alert)
    return render(
        "monitoring",
        found=found,
        drift_charts=[_drift_chart(each) for each in charted[:_MOST_CHARTS]],
        value_charts=_value_charts(found.realised) if found.realised else [],
    ).encode()


def _drift_chart(drift: Drift) -> Markup:
    shares = {"training": [each.before for each in drift.bins], "now": [each.now for each in drift.bins]}
    return bar_chart(drift.feature, [each.label for each in drift.bins], shares)


def _value_charts(realised: Realised) -> list[Markup]:
    charts, holdout = [], realised.holdout
    if realised.status or holdout:
        bars = _against_promise(realised) + ([_bar("held out", holdout.held_out, GREY)] if holdout else [])
        charts.append(interval_chart("Value, with 95% intervals", bars))
    if holdout:
        charts.append(interval_chart("Gain over the held-out group", _against_promise(holdout.difference), 0))
    if len(days := realised.by_day[-_MOST_DAYS:]) > 1:
        charts.append(
            interval_chart("Reward of a decision, by day", [_bar(day.ds, day.reward, BLUE) for day in days])
        )
    return charts


def _against_promise(outcome: Outcome) -> list[ErrorBar]:
    promised = [_bar("promised", outcome.promised, DARK)] if outcome.promised and outcome.status else []
    return [*promised, _bar("realised", outcome, BLUE)]


def _bar(label: str, interval: Interval, colour: str) -> ErrorBar:
    return ErrorBar(label, interval.value, interval.lower, interval.upper, colour)
