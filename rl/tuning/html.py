"""tuning.html: which trial was kept and why, what mattered, and every trial."""

import itertools

import numpy as np
from markupsafe import Markup

from timeloom.rl.report.charts import BLUE, DARK, ErrorBar, interval_chart, line_chart
from timeloom.rl.report.rendering import render
from timeloom.rl.tuning.records import DEFAULT, Findings, Importance

_MOST_SETTINGS = 10


def tuning_page(findings: Findings) -> bytes:
    ranked = sorted(findings.trials, key=lambda each: (each.standing, -each.number), reverse=True)

    def best_value(weighed: Importance) -> object:
        """In the best trial that has the setting."""
        own = (each.settings for each in ranked if weighed.algorithm in (None, each.algorithm))
        return next((each[weighed.setting] for each in own if weighed.setting in each), None)

    return render(
        "tuning",
        findings=findings,
        default=findings.trials[DEFAULT],
        ranked=ranked,
        mattered=[(each, best_value(each)) for each in findings.importance[:_MOST_SETTINGS]],
        charts=[*_finalists(findings), *_history(findings)],
    ).encode()


def _finalists(findings: Findings) -> list[Markup]:
    bars = [
        ErrorBar(f"{each.number}: {each.algorithm}", own.value, own.lower, own.upper, colour)
        for each in findings.trials
        for own, colour in [(each.difference, BLUE if each.number == findings.best else DARK)]
        if own
    ]
    bars.sort(key=lambda bar: -(bar.value or 0))
    return [interval_chart("The finalists' difference from the default", bars, 0.0)] if bars else []


def _history(findings: Findings) -> list[Markup]:
    scores = {each.number: each.score for each in findings.trials if each.state == "complete"}
    known = {number: score for number, score in scores.items() if score is not None}
    if len(known) < 2:
        return []
    numbers = np.array(list(known))
    series = {
        "best so far": (numbers, list(itertools.accumulate(known.values(), max))),
        "each complete trial": (numbers, list(known.values())),
    }
    return [line_chart("Scores as the search went on", series, "trial")]
